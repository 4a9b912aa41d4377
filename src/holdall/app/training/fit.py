"""The course of a run: steps, checks on the held-out rows, checkpoints, and when to stop.

Everything that a step does follows from the plan and the step's number, so a run can be taken up after any of them.
"""

import math
from collections.abc import Callable
from dataclasses import asdict, dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from holdall.app.metrics import Logits, Metrics
from holdall.app.report import Check
from holdall.app.training import weights
from holdall.app.training.calibration import calibration
from holdall.app.training.checkpoint import Checkpoint, Interruption
from holdall.app.training.crew import Crew
from holdall.app.training.learner import Learner
from holdall.app.training.plan import Plan
from holdall.data.encoding import LABEL, WEIGHT, Rows
from holdall.data.source import Progress
from holdall.data.training.stream import Stream
from holdall.errors import HoldallError
from holdall.graph.stored.folder import Part

CHECKS = (2, 4)  # in an epoch: of a small file, and of one with several windows
CHECK_STEPS = 20  # the fewest between two checks, unless the weights are trained already
SETTLINGS = 4  # from one check to the next; each is a pass over all the weights
PATIENCE = 5  # checks without a gain before stopping
GAIN = 2e-4  # the least fall in held-out loss, as a share of it, that is worth training on for
MAX_EPOCHS = 50  # a small file gets more, up to MIN_STEPS
MIN_STEPS = 1_000
FLAT = 0.1  # a model whose logits deviate less has yet to start, and is waited for until MIN_STEPS


@dataclass(frozen=True)
class Fitted:
    weights: Part
    checks: list[Check]
    best_epoch: float
    held_out: Rows


@dataclass
class History:
    step: int = 0
    checks: list[Check] = field(default_factory=list)
    best_step: int = 0
    best_loss: float | None = None
    stale: int = 0  # checks since the last real gain
    calibration: tuple[float, float] = (1.0, 0.0)  # of the best weights


class Share(NamedTuple):
    """Every `size`th of some rows, from number `rank`."""

    total: int
    rows: Rows


def fit(
    plan: Plan,
    stream: Stream | None,
    first: Part | None,
    checkpoint: Checkpoint,
    device: str,
    crew: Crew,
    progress: Progress,
) -> Fitted | None:
    """Only the leader has the stream, and gets a result. `first` has weights to start from."""
    run = Run(plan, stream, Learner(plan, first, device, crew), crew, progress)
    if crew.agree(checkpoint.found is not None):
        run.resume(crew.deal("handing out the checkpoint", lambda rank: _copy_of((checkpoint.found or [])[rank])))
        checkpoint.found = None
    elif first:
        run.weigh_start()
    with run.interruption.held():
        while not run.is_over:
            run.advance()
            if wish := crew.greatest(run.interruption.signal or (crew.leads and checkpoint.is_due)):
                states = crew.gather("gathering a checkpoint", run.state())
                crew.lead("saving a checkpoint", lambda _: checkpoint.save(states, last=wish > 1), progress)  # noqa: B023
                del states
                if wish > 1:
                    run.interruption.signal = wish
                    break
    return run.result()


class Run:
    def __init__(self, plan: Plan, stream: Stream | None, learner: Learner, crew: Crew, progress: Progress) -> None:
        self._plan, self._stream, self._learner, self._crew, self._progress = plan, stream, learner, crew, progress
        self._history, self.interruption = History(), Interruption()
        self._best: dict[str, NDArray[Any]] = {}
        self._window: tuple[int, Share] | None = None
        self._held_out: Share | None = None
        self._all_held_out: Rows | None = None

    @property
    def is_over(self) -> bool:
        """Every row gets its turn, however flat the start of a large file is."""
        step, epoch_steps = self._history.step, self._plan.epoch_steps
        if self._plan.epochs and step >= self._plan.epochs * epoch_steps:
            return True
        if step < epoch_steps or not self._is_due(1):
            return False
        return self._history.stale >= PATIENCE or (
            not self._plan.epochs and step >= max(MAX_EPOCHS * epoch_steps, MIN_STEPS)
        )

    def weigh_start(self) -> None:
        """The weights that a run goes on from are kept unless it does better."""
        self._learner.settle(0)
        self._check()

    def advance(self) -> None:
        plan, history, crew = self._plan, self._history, self._crew
        number, within = divmod(history.step, plan.window_steps)
        total, rows = self._window_of(number)
        start, stop = (total * each // plan.window_steps for each in (within, within + 1))
        own = rows[_rows_before(start, crew) : _rows_before(stop, crew)]
        self._learner.step(own, history.step, places=range((crew.rank - start) % crew.size, stop - start, crew.size))
        history.step += 1
        epoch, done = divmod(history.step / plan.epoch_steps, 1)
        so_far = "" if history.best_loss is None else f", log loss {history.best_loss:.4f}"
        self._progress(f"Epoch {epoch + 1:.0f}{so_far}", done)
        last = history.step == (plan.epochs or 0) * plan.epoch_steps
        if last or self._is_due(SETTLINGS):
            self._learner.settle(history.step)
        if last or self._is_due(1):
            self._check()

    def state(self) -> Part:
        document, arrays = self._learner.state()
        best = {f"best/{name}": array for name, array in self._best.items()}
        return {"history": asdict(self._history), "learner": document}, {**arrays, **best}

    def resume(self, state: Part) -> None:
        document, arrays = state
        self._learner.resume((document["learner"], arrays))
        self._history = History(
            **document["history"] | {"checks": [Check(**each) for each in document["history"]["checks"]]}
        )
        self._best = {name.removeprefix("best/"): array for name, array in arrays.items() if name.startswith("best/")}

    def result(self) -> Fitted | None:
        self._window, history = None, self._history
        self._fetch_held_out()
        shares = self._crew.gather("gathering the tables", self._best)
        if self._all_held_out is None:
            return None
        document = self._plan.architecture.to_stored() | {"calibration": [*history.calibration]}
        document["rows"] = self._plan.earlier_rows + self._plan.rows
        whole = weights.joined(shares, self._learner.network.model)
        return Fitted((document, whole), history.checks, history.best_step / self._plan.epoch_steps, self._all_held_out)

    def _is_due(self, times: int) -> bool:
        """Whether it is time for what is done so often from one check to the next. A long epoch ends in a check."""
        checks, fewest = CHECKS[self._plan.windows > 1], 1 if self._plan.earlier_calibration else CHECK_STEPS
        period, step = max(self._plan.epoch_steps, checks * fewest), self._history.step
        return step * checks * times // period > (step - 1) * checks * times // period

    def _check(self) -> None:
        history, crew = self._history, self._crew
        total, rows = self._fetch_held_out()
        training_loss = crew.gather("gathering losses", self._learner.take_loss())
        with self._learner.averaged() as network:
            shares = crew.gather("gathering held-out rows", network.logits(rows, math.ceil(total / crew.size)))
            metrics, fitted, flat = crew.agree(self._judged(shares, total) if crew.leads else None)
            if history.best_loss is None or metrics.logloss < history.best_loss:
                self._best = {}  # before the new ones take room
                self._best = self._learner.snapshot()
        if not math.isfinite(metrics.logloss):
            raise HoldallError(f"training diverged at step {history.step}, and nothing was saved; try another --seed")
        best = math.inf if history.best_loss is None else history.best_loss
        hopeful = metrics.logloss < best * (1 - GAIN) or (flat and history.step < MIN_STEPS)
        history.stale = 0 if hopeful else history.stale + 1
        if metrics.logloss < best:
            history.best_loss, history.best_step, history.calibration = metrics.logloss, history.step, fitted
        loss, weight = np.sum(training_loss or [[0.0, 0.0]], axis=0)
        epoch = history.step / self._plan.epoch_steps
        history.checks.append(Check(epoch, float(loss / weight) if weight else None, metrics.logloss, metrics.auc))

    def _judged(self, shares: list[Logits], total: int) -> tuple[Metrics, tuple[float, float], bool]:
        assert self._all_held_out
        logits = np.empty(total, np.float32)
        for rank, share in enumerate(shares):
            logits[rank :: len(shares)] = share
        if not np.isfinite(logits).all():
            return Metrics(math.nan, math.nan, total), (1.0, 0.0), False
        judged = logits, np.asarray(self._all_held_out[LABEL]), np.asarray(self._all_held_out[WEIGHT])
        return Metrics.of(*judged), calibration(*judged, self._plan.earlier_calibration), bool(logits.std() < FLAT)

    def _window_of(self, number: int) -> Share:
        if self._stream and self._crew.size == 1:
            self._stream.check()  # a crew hears of a fault at its next window
        if not self._window or self._window[0] != number:
            self._window = None
            epoch, within = divmod(number, self._plan.windows)
            rows = self._fetch(lambda stream, waiting: stream.window(epoch, within, self._plan.seed, waiting))
            self._window = number, self._dealt(rows)
        return self._window[1]

    def _fetch_held_out(self) -> Share:
        if not self._held_out:
            self._all_held_out = self._fetch(Stream.held_out)
            self._held_out = self._dealt(self._all_held_out)
        return self._held_out

    def _fetch(self, get: Callable[[Stream, Progress], Rows]) -> Rows | None:
        def work(progress: Progress) -> Rows:
            def waiting(doing: str, done: float) -> None:
                self.interruption.honour()  # the wait may be long, and a step or a check is half done
                progress(doing, done)

            assert self._stream
            return get(self._stream, waiting)

        return self._crew.lead("reading the data", work, self._progress)

    def _dealt(self, rows: Rows | None) -> Share:
        size = self._crew.size

        def share(rank: int) -> Share:
            assert rows is not None
            return Share(len(rows), rows if size == 1 else rows.take(np.arange(rank, len(rows), size)))

        return self._crew.deal("dealing the rows", share)


def _rows_before(number: int, crew: Crew) -> int:
    """How many of this process's."""
    return (number - crew.rank + crew.size - 1) // crew.size


def _copy_of(part: Part) -> Part:
    """Its files are mapped, and will be replaced."""
    return part[0], {name: array.copy() for name, array in part[1].items()}
