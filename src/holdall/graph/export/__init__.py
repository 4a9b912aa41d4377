"""A compiled model in forms that need no Python: `c` and `onnx`."""

from importlib.metadata import version

VERSION = version("holdall")
