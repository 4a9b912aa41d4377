"""Kernels for the dense side of a training step: layers, the dot interaction, and the optimizer."""
