"""Keeps the last good model that a folder has held."""

import gc
import logging
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from holdall.app.serve.served import ServedModel
from holdall.errors import HoldallError
from holdall.graph.stored.manifest import MANIFEST, files_in, read_manifest

POLL_SECONDS = 0.5  # polled, since notices of changes miss symlinks above the folder and network file systems

log = logging.getLogger(__name__)

_Stamp = dict[str, tuple[int, ...]]


class Watcher:
    """Other threads read `model` once for a batch. It is replaced, never changed."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.refused: str | None = None  # why the folder's present content is not being served
        self.swaps = self.refusals = 0
        self._has_garbage = False
        while True:
            self._seen = self._tried = _stamp(path)
            if model := self._load():
                self.model = model
                return

    @contextmanager
    def watching(self) -> Iterator[None]:
        stop = threading.Event()

        def watch() -> None:
            while not stop.wait(POLL_SECONDS):
                self.poll()

        thread = threading.Thread(target=watch, name="holdall-watcher", daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()  # a load under way has a copy to remove

    def poll(self) -> None:
        """Try the folder if it has changed, and has then stood still since the last poll."""
        if self._has_garbage:
            self._has_garbage = False
            gc.collect()  # the collector counts objects, and would not hurry for a few that map gigabytes
        before, self._seen = self._seen, _stamp(self._path)
        if self._seen != before or self._seen == self._tried:
            return
        self._tried, self._has_garbage = self._seen, True
        try:
            if model := self._load():
                self._accept(model)
        except (HoldallError, OSError) as error:
            self._refuse(str(error))
        except Exception as error:
            self._refuse(f"loading {self._path} raised {error!r}")

    def _load(self) -> ServedModel | None:
        """None if a writer got in the way, which is no fault of the model's."""
        try:
            return ServedModel.load(self._path)
        except (HoldallError, OSError):
            if _stamp(self._path) == self._tried:
                raise
        self._tried = {"": ()}  # like no folder, since a symlink may yet be pointed back
        return None

    def _accept(self, model: ServedModel) -> None:
        old, self.refused = self.model, None
        if model.digest == old.digest:
            return
        self.model = model
        self.swaps += 1
        log.info("serving model %s in place of %s", model.digest, old.digest)
        if changed := {name for name, _ in model.kinds.items() ^ old.kinds.items()}:
            log.warning("model %s differs from the last in the columns %s", model.digest, sorted(changed))

    def _refuse(self, reason: str) -> None:
        self.refused = " ".join(reason.splitlines())
        self.refusals += 1
        log.error("refused the new model, and still serving %s: %s", self.model.digest, self.refused)


def _stamp(path: Path) -> _Stamp:
    """Changes whenever one of the model's files does. Drafts and a user's own files do not count."""
    names, stamp = {MANIFEST}, _Stamp()
    with suppress(Exception):  # loading will say what is wrong
        names |= files_in(read_manifest(path))
    for name in names:
        with suppress(OSError):
            status = (path / name).stat()
            stamp[name] = status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
    return stamp
