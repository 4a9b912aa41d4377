"""A compiled model in forms that need no Python: `c` and `onnx`."""
