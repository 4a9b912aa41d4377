"""The training job: a file in, a saved model out."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from holdall.app.crew import ALONE, Crew
from holdall.app.saved import TrainedModel
from holdall.app.verdict import Verdict
from holdall.data import Progress, Source, TrainingData, open_source, prepare
from holdall.errors import InputError
from holdall.graph.stored.folder import require_replaceable

MAX_FEATURES = 500  # DLRM multiplies every pair; past this a step takes gigabytes


@dataclass(frozen=True)
class Fitted:
    model: TrainedModel
    best_epoch: float
    verdict: Verdict  # of the model as it is saved


def train(
    data: Path,
    *,
    label: str,
    out: Path,
    drop: Sequence[str] = (),
    seed: int = 0,
    quantize: str | None = None,
    device: str = "cpu",
    progress: Progress = lambda *_: None,
    on_prepared: Callable[[TrainingData], None] = lambda _: None,
    crew: Crew = ALONE,
) -> Fitted | None:
    """Train on `data` and save to `out`. `on_prepared` hears what became of each column before training starts.

    Only the crew's leader touches either path, calls `on_prepared` and gets a result.
    """

    def check(_: Progress) -> Source:
        source = open_source(data)
        require_replaceable(out)
        return source

    def read(progress: Progress) -> TrainingData:
        assert source
        prepared = prepare(source, label, drop=drop, seed=seed, progress=progress)
        if (features := len(prepared.encoding.features)) > MAX_FEATURES:
            raise InputError(f"{data} gives {features:,} features and the limit is {MAX_FEATURES}; --drop some columns")
        on_prepared(prepared)
        return prepared

    def save(progress: Progress) -> Fitted:
        assert network
        assert prepared
        progress("Compiling", 0.0)
        model = network.compiled(quantize)
        fitted = Fitted(model, best_epoch, Verdict.of(model.logits, prepared))
        model.save(out, None if quantize else network.to_stored())  # float weights would undo what quantizing is for
        return fitted

    source = crew.lead("opening the file", check, progress)
    crew.require_device(device)
    prepared = crew.lead("reading the file", read, progress)
    progress("Starting", 0.0)
    from holdall.app.fit import fit

    network, best_epoch = fit(prepared, seed=seed, progress=progress, device=device, crew=crew)
    return crew.lead("saving the model", save, progress)
