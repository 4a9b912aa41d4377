import random

import numpy as np
import pytest
import xxhash

from holdall import HoldallError
from holdall.kernels.cpu.hashing import xxh64


def test_it_is_standard_xxh64_at_every_length():
    texts = [random.Random(size).randbytes(size) for size in [*range(140), *(n * 7 % 16 for n in range(999))]]
    hashes = xxh64(np.cumsum([0, *map(len, texts)]), np.frombuffer(b"".join(texts), np.uint8))
    assert hashes.tolist() == [xxhash.xxh64_intdigest(text) for text in texts]


@pytest.mark.parametrize("offsets", [[], [0, 5], [-1, 2], [0, 3, 2], [0] * 4 + [-1] * 9])
def test_offsets_outside_the_data_are_refused(offsets):
    with pytest.raises(HoldallError, match="offsets"):
        xxh64(np.array(offsets, np.int64), np.zeros(4, np.uint8))
