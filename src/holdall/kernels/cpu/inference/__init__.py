"""The kernels of a compiled graph. Each is one step: it takes a `Worker`, and its operands as `View`s."""
