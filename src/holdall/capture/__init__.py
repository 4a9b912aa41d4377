"""PyTorch models in, inference graphs out."""

from holdall.capture.compiler import compile

__all__ = ["compile"]
