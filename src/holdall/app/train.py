"""The training job: a file in, a saved model out."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from holdall.app.folder import require_replaceable
from holdall.data import Progress, TrainingData, open_source, prepare
from holdall.errors import InputError

if TYPE_CHECKING:
    from holdall.app.fit import Fitted

MAX_FEATURES = 500  # DLRM multiplies every pair; past this a step takes gigabytes


def train(
    data: Path,
    *,
    label: str,
    out: Path,
    drop: Sequence[str] = (),
    seed: int = 0,
    progress: Progress = lambda *_: None,
    on_prepared: Callable[[TrainingData], None] = lambda _: None,
) -> "Fitted":
    """Train on `data` and save to `out`. `on_prepared` hears what became of each column before training starts."""
    source = open_source(data)
    require_replaceable(out)
    prepared = prepare(source, label, drop=drop, seed=seed, progress=progress)
    if (features := len(prepared.encoding.features)) > MAX_FEATURES:
        raise InputError(f"{data} gives {features:,} features and the limit is {MAX_FEATURES}; --drop some columns")
    on_prepared(prepared)

    progress("Starting", 0.0)
    from holdall.app.fit import fit

    fitted = fit(prepared, seed=seed, progress=progress)
    fitted.model.save(out)
    return fitted
