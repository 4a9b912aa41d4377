"""Torch optimizers that update tables in one fused kernel, and a model's other parameters as torch would."""

from holdall.optim.optimizers import (
    SGD,
    Adagrad,
    Adam,
    AdamW,
    Lamb,
    Lars,
    PartialRowWiseAdam,
    PartialRowWiseLamb,
    RowWiseAdagrad,
    clip_grad_norm_,
)

__all__ = [
    "SGD",
    "Adagrad",
    "Adam",
    "AdamW",
    "Lamb",
    "Lars",
    "PartialRowWiseAdam",
    "PartialRowWiseLamb",
    "RowWiseAdagrad",
    "clip_grad_norm_",
]
