"""Encoded rows on disk: one thread writes them chunk by chunk, while training reads those that are there."""

import os
import threading
from collections.abc import Callable, Generator
from pathlib import Path
from tempfile import TemporaryFile

import pyarrow as pa

from holdall.data.encoding import Rows
from holdall.errors import InputError

WAIT_SECONDS = 0.2  # between two calls of `waiting`


class Cache:
    """Its file has no name, so it goes with the process however that ends."""

    def __init__(self, chunks: Generator[Rows], folder: Path) -> None:
        self._folder, self._file = folder, TemporaryFile(dir=folder, prefix=".holdall-", buffering=0)  # noqa: SIM115
        self._ends = [0]  # of the chunks in the file
        self._changed, self._closing, self._finished = threading.Condition(), False, False
        self._error: BaseException | None = None
        self._writer = threading.Thread(target=self._write, args=[chunks], name="holdall-encoder", daemon=True)
        self._writer.start()

    def __len__(self) -> int:
        """The chunks so far."""
        return len(self._ends) - 1

    def check(self) -> None:
        """Raise what has stopped the writer, if anything has."""
        if self._error:
            raise self._error

    def wait(self, chunks: float, waiting: Callable[[], None]) -> None:
        """Until there are so many, or all that there will be."""
        while True:
            with self._changed:
                ready = self._changed.wait_for(lambda: self._finished or len(self) >= chunks, WAIT_SECONDS)
            self.check()
            if ready:
                return
            waiting()

    def read(self, number: int) -> Rows:
        start, end = self._ends[number : number + 2]
        with self._changed:
            self._file.seek(start)
            content = self._file.read(end - start)
        return pa.ipc.read_record_batch(pa.py_buffer(content), self._schema)

    def close(self) -> None:
        self._closing = True
        self._writer.join()
        self._file.close()

    def _write(self, chunks: Generator[Rows]) -> None:
        try:
            for chunk in chunks:
                if self._closing:
                    break
                self._schema = chunk.schema
                self._append(memoryview(chunk.serialize()))
        except BaseException as error:
            self._error = error
        finally:
            chunks.close()
            with self._changed:
                self._finished = True
                self._changed.notify_all()

    def _append(self, content: memoryview) -> None:
        with self._changed:
            self._file.seek(0, os.SEEK_END)
            try:
                while content:
                    content = content[self._file.write(content) :]
            except OSError as error:
                raise InputError(
                    f"cannot keep the encoded rows in {self._folder} ({error.strerror}); they take about as much room "
                    "as the data does in plain text, so free some, or choose another --out"
                ) from None
            self._ends.append(self._file.tell())
            self._changed.notify_all()
