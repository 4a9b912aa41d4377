"""The kernels for NVIDIA GPUs, in Triton.

A program works on a *tile*: a few whole rows, padded to a power of two. One launch covers all tables, since a kernel
is compiled for the *kinds* of row among them and each program branches to the code for its own.
"""
