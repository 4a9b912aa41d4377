"""Where a run keeps its state, so that it can go on after an interruption as if there had been none."""

import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from holdall.errors import InputError
from holdall.graph.stored.folder import Part, read_folder, remove_folder, require_replaceable, write_folder
from holdall.graph.stored.manifest import MANIFEST, examining

VERSION = 1
SECONDS = 60.0  # between two checkpoints, by default
MOST_OF_THE_TIME = 0.05  # that saving them may take, by default


class Checkpoint:
    """A folder in a model's format, with the part `run` and one for each process. Only a crew's leader uses it."""

    def __init__(self, path: Path, every: float | None, news: Callable[[str], None]) -> None:
        self.path, self._every, self._news = path, every, news
        self._due_at = time.monotonic() + (SECONDS if every is None else every)
        self.found: list[Part] | None = None  # for each process, the state to resume from

    @property
    def nearest_folder(self) -> Path:
        return next(folder for folder in self.path.resolve().parents if folder.exists())

    @property
    def is_due(self) -> bool:
        return time.monotonic() >= self._due_at

    def require_place(self) -> None:
        try:
            if (listing := require_replaceable(self.path)) and "run" not in listing:
                raise InputError(f"{self.path} is a model, not a checkpoint; choose another place")
        except InputError as error:
            raise InputError(f"{error} (it is for checkpoints; --checkpoint names another)") from None

    def open(self, identity: Mapping[str, str], *, resume: bool) -> None:
        self._identity = identity
        if not (self.path / MANIFEST).exists():
            if resume:
                self._news(f"There is no checkpoint in {self.path}, so training starts from the beginning.")
        elif not resume:
            self._news(f"{self.path} has an unfinished run, which this one will replace; --resume would finish it.")
        else:
            self.found = self._read()

    def save(self, states: Sequence[Part], *, last: bool) -> None:
        start = time.monotonic()
        run: Part = {"version": VERSION, "identity": self._identity}, {}
        write_folder(self.path, {"run": run} | {f"rank{rank}": state for rank, state in enumerate(states)})
        spent = time.monotonic() - start
        self._due_at = start + spent + (max(SECONDS, spent / MOST_OF_THE_TIME) if self._every is None else self._every)
        if last:
            self._news(f"Stopped, with a checkpoint in {self.path}. To go on, repeat the command with --resume.")

    def remove(self) -> None:
        with suppress(OSError, InputError):
            remove_folder(self.path)

    def _read(self) -> list[Part]:
        names = [f"rank{rank}" for rank in range(int(self._identity["count of processes"]))]
        parts = read_folder(self.path, ["run", *names], verify=True)
        match parts["run"][0]:
            case {"version": version, "identity": dict(theirs)} if version == VERSION:
                if other := [what for what, ours in self._identity.items() if theirs.get(what) != ours]:
                    raise InputError(
                        f"the run in {self.path} cannot be resumed, since its {other[0]} was not the same; "
                        "repeat its command, or start afresh without --resume"
                    )
                with examining(self.path):
                    if missing := [name for name in names if name not in parts]:
                        raise ValueError(f"it lacks the part {missing[0]}")
                self._news(f"Resuming from {self.path}.")
                return [parts[name] for name in names]
        raise InputError(f"{self.path} is from a later holdall; resume it with that, or start afresh without --resume")


class Interruption:
    """Holds Ctrl-C and SIGTERM back until the state is whole. A second one is not held."""

    def __init__(self) -> None:
        self.signal = 0

    @contextmanager
    def held(self) -> Iterator[None]:
        usual = {signal.SIGINT: signal.default_int_handler, signal.SIGTERM: signal.SIG_DFL}
        main = threading.current_thread() is threading.main_thread()
        taken = [number for number, handler in usual.items() if main and signal.getsignal(number) == handler]
        for number in taken:
            signal.signal(number, self._note)
        try:
            yield
        finally:
            for number in taken:
                signal.signal(number, usual[number])  # type: ignore[arg-type]
        self.honour()

    def honour(self) -> None:
        if self.signal:
            raise KeyboardInterrupt if self.signal == signal.SIGINT else SystemExit(128 + self.signal)

    def _note(self, number: int, _: object) -> None:
        self.honour()
        self.signal = number
