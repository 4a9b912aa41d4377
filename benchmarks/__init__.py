"""Races against FBGEMM, TorchRec and PyTorch. Run `python -m benchmarks --help`."""

import os

# The peers' best setting. torch reads it once, so it comes before torch is imported; it then holds for both sides.
os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")
