"""The shapes of a sequence lookup's results depend on how many ids each key has, which the host must know."""

from itertools import accumulate

from holdall.errors import InputError
from holdall.jagged import KeyedJaggedTensor
from holdall.nn.gpu import watch
from holdall.nn.gpu.memory import NOT_WARM, is_capturing, on, upload, words

_MISCOUNTED = (
    "a batch's lengths are negative, or do not add up to its count of values or to its length_per_key. "
    "A sequence lookup in a CUDA graph needs the same count of ids for each key at every replay"
)


def ids_per_key(batch: KeyedJaggedTensor) -> list[int]:
    with on(device := batch.device()):
        if (counts := batch._counts_on_host()) is None:
            if is_capturing(device):
                raise InputError(NOT_WARM)
            return batch.length_per_key()
        places = [*accumulate(batch.stride_per_key(), initial=0)]
        first_bags, starts = upload(words([places, accumulate(counts, initial=0)]), device).view(2, -1)
        offsets = batch.offsets()
        wrong = (offsets.index_select(0, first_bags) != starts).any() | (offsets[1:] < offsets[:-1]).any()
        watch.of(device).report_if(wrong, _MISCOUNTED)
        return counts
