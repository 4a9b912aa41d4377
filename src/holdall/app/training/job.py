"""The training job: data in, a saved model and its report out."""

from collections.abc import Callable
from contextlib import closing
from dataclasses import dataclass, replace
from functools import partial
from numbers import Integral
from pathlib import Path
from typing import TYPE_CHECKING

from holdall.app.report import render
from holdall.app.training.architecture import MODELS, Architecture
from holdall.app.training.checkpoint import Checkpoint
from holdall.app.training.crew import ALONE, Crew
from holdall.app.training.plan import Plan, Start, plan_for, start_of
from holdall.app.unfamiliar import Unfamiliar
from holdall.data.source import Progress
from holdall.data.training.preparation import Prepared, Request, prepare
from holdall.data.training.stream import Stream
from holdall.errors import InputError
from holdall.graph.stored.atomic import replacing, require_writable
from holdall.graph.stored.folder import Part, require_replaceable
from holdall.graph.stored.manifest import examining

if TYPE_CHECKING:
    from holdall.app.training.fit import Fitted

TABLE_FORMATS = ("int8", "int4", "int2", "fp8", "fp16")
REPORT = "report.html"


@dataclass(frozen=True, kw_only=True)
class Job:
    request: Request
    out: Path
    model: str | None = None
    init_from: Path | None = None
    epochs: int | None = None  # at most
    device: str = "cpu"
    quantize: str | None = None
    report: Path | None = None
    resume: bool = False
    checkpoint: Path | None = None
    checkpoint_every: float | None = None  # seconds

    def __post_init__(self) -> None:
        for name, given, known in (("model", self.model, MODELS), ("table format", self.quantize, TABLE_FORMATS)):
            if given is not None and given not in known:
                raise InputError(f"{given!r} is no {name}; choose one of {', '.join(known)}")
        if not isinstance(self.request.seed, Integral) or not 0 <= self.request.seed < 2**32:
            raise InputError(f"the seed is a whole number from 0 to 2**32 - 1, not {self.request.seed!r}")
        if self.epochs is not None and not (isinstance(self.epochs, Integral) and self.epochs > 0):
            raise InputError(f"the most epochs is a whole number from 1, not {self.epochs!r}")
        if self.checkpoint_every is not None and not self.checkpoint_every >= 0:
            raise InputError(f"checkpoints cannot be {self.checkpoint_every} seconds apart")
        if self.init_from and self.request.specs:
            raise InputError("with --init-from, columns are read as that model reads them; leave out their options")


@dataclass(frozen=True)
class Trained:
    """What a training run gave. The figures are those of the saved model on the held-out rows."""

    auc: float
    logloss: float
    base_logloss: float  # of always answering the share of positives
    epoch: float  # that the weights are from
    columns: dict[str, str]  # how each was read: "id", "number + id", "left out" and so on
    report: Path
    warnings: tuple[str, ...]


@dataclass(frozen=True)
class Listener:
    """Hears how a job goes. Only the crew's leader has anything to tell it."""

    progress: Progress = lambda *_: None
    prepared: Callable[[Prepared], None] = lambda _: None
    news: Callable[[str], None] = lambda _: None


class _Leader:
    """The part of a job that touches files, which one process does for the whole crew."""

    def __init__(self, job: Job, listener: Listener) -> None:
        self._job, self._listener = job, listener
        self.checkpoint = Checkpoint(job.checkpoint or _beside(job.out), job.checkpoint_every, listener.news)
        self.stream: Stream | None = None

    def read(self, ranks: int, progress: Progress) -> tuple[Plan, Part | None]:
        """The plan, and the weights to start from. The stream is then under way."""
        job = self._job
        self._require_places()
        start = _checked_start(job.init_from, job.model) if job.init_from else None
        self._data = data = prepare(replace(job.request, encoding=start.encoding if start else None), progress)
        if start:
            known = {table: start.ids_of(table) for table in start.encoding.features}
            data.source.parts[0].notes |= dict.fromkeys(Unfamiliar(start.encoding, known).add(data.sample).warnings())
        architecture = start.architecture if start else Architecture.usual(job.model or MODELS[0])
        self._plan = plan_for(data, architecture, start, seed=job.request.seed, epochs=job.epochs, ranks=ranks)
        self.checkpoint.open(self._plan.identity, resume=job.resume)
        self._listener.prepared(data)
        data.stream.start(data.source, self.checkpoint.nearest_folder)
        self.stream = data.stream
        return self._plan, start.weights if start else None

    def save(self, fitted: "Fitted | None", progress: Progress) -> Trained:
        """All that can fail for a reason of the model's comes before the first write."""
        from holdall.app.training.findings import report_of
        from holdall.app.training.network import Network

        assert fitted
        job, usual = self._job, self._job.out / REPORT
        progress("Compiling", 0.0)
        model = Network.from_stored(self._plan.encoding, fitted.weights).compiled(job.quantize)
        report = report_of(model, self._data, self._plan, fitted, progress)
        page = render(report).encode()
        model.save(job.out, None if job.quantize else fitted.weights)  # floats would undo what quantizing is for
        usual.unlink(missing_ok=True)  # that of the model which was replaced
        with replacing(job.report or usual) as file:
            file.write(page)
        self.checkpoint.remove()
        columns = {column.name: column.read_as for column in report.columns}
        figures = report.auc, report.logloss, report.base_logloss, report.best_epoch
        return Trained(*figures, columns, job.report or usual, (*report.warnings,))

    def close(self) -> None:
        if self.stream:
            self.stream.close()

    def _require_places(self) -> None:
        """Now, and not after hours of training."""
        out, checkpoint, report = self._job.out, self.checkpoint.path.resolve(), self._job.report
        require_replaceable(out)
        if checkpoint.is_relative_to(out.resolve()) or out.resolve().is_relative_to(checkpoint):
            raise InputError("the checkpoint and the model need folders apart; choose another --checkpoint")
        self.checkpoint.require_place()
        if report and (report.suffix.lower() not in (".html", ".htm") or report.is_dir()):
            raise InputError(f"the report is a web page, so {report} must be a file whose name ends in .html")
        require_writable(report or out)


def run(job: Job, listener: Listener, crew: Crew = ALONE) -> Trained:
    crew.require_device(job.device)
    with closing(_Leader(job, listener)) as leader:
        plan, first = crew.agree(crew.lead("reading the data", partial(leader.read, crew.size), listener.progress))
        listener.progress("Starting", 0.0)
        from holdall.app.training.fit import fit

        fitted = fit(plan, leader.stream, first, leader.checkpoint, job.device, crew, listener.progress)
        return crew.agree(crew.lead("saving the model", partial(leader.save, fitted), listener.progress))


def _checked_start(path: Path, model: str | None) -> Start:
    start = start_of(path, model)
    from holdall.app.training.network import Network

    with examining(path):
        Network.require_fit(start.encoding, start.architecture, start.weights[1])
    return start


def _beside(out: Path) -> Path:
    out = out if out.name not in ("", "..") else out.resolve()
    return out.parent / f"{out.name}.checkpoint"
