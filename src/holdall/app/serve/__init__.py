"""The serving job: JSON rows in over HTTP, scores out.

Three threads share the work. The event loop moves bytes and nothing else, so it always has time for a health check.
One thread parses and scores whatever has queued, and another watches the model's folder.
"""
