"""The back end for GPUs: from tensors to launches, with no wait for the device in a step. See `devices.Backend`."""

from holdall.nn.gpu import sequences, watch
from holdall.nn.gpu.gradients import distinct_rows, keep_gradient, norms, prepare, row_squares
from holdall.nn.gpu.lookup import forward, sample_weight_gradient
from holdall.nn.gpu.memory import copy, empty
from holdall.nn.gpu.tables import fill_uniformly, quantize

__all__ = [
    "copy",
    "distinct_rows",
    "empty",
    "fill_uniformly",
    "forward",
    "keep_gradient",
    "norms",
    "prepare",
    "quantize",
    "row_squares",
    "sample_weight_gradient",
    "sequences",
    "watch",
]
