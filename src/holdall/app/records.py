"""Score rows that come as Python objects, as a server's do."""

from collections.abc import Sequence

import numpy as np
from numpy.typing import NDArray

from holdall.app.metrics import probabilities
from holdall.app.saved import TrainedModel
from holdall.data.files.records import Record, batch_of, flat, keys_for


def score_records(model: TrainedModel, records: Sequence[Record]) -> tuple[NDArray[np.float32], dict[int, str]]:
    """A probability for each record, and what is wrong with each bad one. Its score means nothing."""
    flattened = [*map(flat, records)]
    keys = keys_for([*model.encoding.kinds], flattened)
    batch = batch_of(flattened, keys, lambda _: "")
    scores = probabilities(model.logits(model.encoding.encode(batch))).astype(np.float32)
    known = {key for spelled in keys.values() for key in spelled}
    strangers = [row for row, record in enumerate(flattened) if record and known.isdisjoint(record)]
    problems = {row: batch.problem(row) for row in np.flatnonzero(batch.bad()).tolist()}
    return scores, dict(
        sorted((problems | dict.fromkeys(strangers, "none of its keys is a column of the model")).items())
    )
