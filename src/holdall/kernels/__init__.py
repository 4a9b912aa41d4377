"""Kernels, and the formulas they are generated from. Nothing here imports torch."""
