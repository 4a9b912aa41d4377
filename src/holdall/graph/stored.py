"""A compiled model in a folder."""
