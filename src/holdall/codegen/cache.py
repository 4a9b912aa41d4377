"""Object files kept on disk between processes.

An entry is machine code that will be run, so it is read only from a folder that nobody else can write, and only
if its checksum holds. Entries appear by rename, so processes need no lock. Every failure is just a miss.
"""

import os
import stat
import tempfile
from contextlib import suppress
from hashlib import sha256
from pathlib import Path

_CHECKSUM_SIZE = sha256().digest_size


def read(key: str) -> bytes | None:
    try:
        with open(_private_folder() / key, "rb") as file:
            _require_private(os.fstat(file.fileno()))
            entry = file.read()
    except (OSError, RuntimeError):  # RuntimeError: there is no home folder
        return None
    checksum, code = entry[:_CHECKSUM_SIZE], entry[_CHECKSUM_SIZE:]
    return code if checksum == _checksum(key, code) else None


def write(key: str, code: bytes) -> None:
    with suppress(OSError, RuntimeError):
        folder = _private_folder()
        descriptor, draft = tempfile.mkstemp(dir=folder, suffix=".part")
        try:
            with os.fdopen(descriptor, "wb") as file:
                file.write(_checksum(key, code) + code)
            os.replace(draft, folder / key)
        finally:
            Path(draft).unlink(missing_ok=True)


def _checksum(key: str, code: bytes) -> bytes:
    return sha256(key.encode() + code).digest()  # with the key in it, an entry under another's name is damaged too


def _private_folder() -> Path:
    if chosen := os.environ.get("HOLDALL_CACHE_DIR"):
        root = Path(chosen).expanduser()
    else:
        root = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "holdall"
    folder = root / "kernels"
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    _require_private(folder.stat())
    return folder


def _require_private(status: os.stat_result) -> None:
    if os.name == "posix" and (status.st_uid != os.geteuid() or status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)):
        raise PermissionError("another user can write here")
