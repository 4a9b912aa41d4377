"""The folder that a model is saved in: a manifest, and named parts of one JSON and one safetensors file each.

This module knows nothing of what the parts mean. A part's files are named after their content, so those of a new
model never overwrite the old one's, and replacing the manifest switches from one to the other in a single step.
"""

import hashlib
import json
import re
import shutil
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import safetensors.numpy
from numpy.typing import NDArray
from safetensors import SafetensorError

import holdall
from holdall.app.atomic import replacing, require_writable, temporary_beside
from holdall.errors import InputError

MANIFEST = "manifest.json"
FORMAT = "holdall-model"
VERSION = 1  # goes up only when an older reader would misread; one more part does not, as readers skip it

Part = tuple[Any, Mapping[str, NDArray[Any]]]  # a JSON document and its arrays


@dataclass(frozen=True)
class Entry:
    """One file, as the manifest lists it."""

    file: str
    size: int
    sha256: str


Listing = dict[str, dict[str, Entry]]  # part -> "document" or "arrays" -> file


def damaged(path: Path, cause: object) -> InputError:
    return InputError(f"{path} is not a usable model: {cause}; copy or train it again")


def require_replaceable(path: Path) -> Listing:
    """Raise unless `path` is free, an empty folder or a model. Returns what is saved there now."""
    listing: Listing = {}
    if path.exists() and not (path.is_dir() and not any(path.iterdir())):
        try:
            listing = _read_manifest(path)
        except InputError:
            raise InputError(
                f"{path} exists and is not a model that this holdall can replace; choose another --out, or remove it"
            ) from None
    require_writable(path)
    return listing


def write_folder(path: Path, parts: Mapping[str, Part]) -> None:
    """Save a model. If this fails or is killed, `path` holds what it did before. Files not ours are left alone."""
    if not path.exists():
        require_writable(path)
        staging = temporary_beside(path.resolve())
        try:
            staging.mkdir(parents=True)
            write_folder(staging, parts)
            staging.rename(path.resolve())
        finally:
            shutil.rmtree(staging, ignore_errors=True)
        return

    touched = _files(require_replaceable(path))
    try:
        listing: dict[str, dict[str, Any]] = {name: {} for name in parts}
        for name, (document, arrays) in parts.items():
            for role, suffix, content in (
                ("document", "json", _json_bytes(document)),
                ("arrays", "safetensors", safetensors.numpy.save(dict(arrays))),
            ):
                digest = hashlib.sha256(content).hexdigest()
                entry = Entry(f"{name}-{digest[:12]}.{suffix}", len(content), digest)
                listing[name][role] = asdict(entry)
                touched.add(entry.file)
                with replacing(path / entry.file) as file:
                    file.write(content)
        manifest = {"format": FORMAT, "version": VERSION, "written_by": holdall.__version__, "parts": listing}
        with replacing(path / MANIFEST) as file:
            file.write(_json_bytes(manifest))
    finally:
        # Whichever manifest is in place now, the other one's files go.
        live = _files(_read_manifest(path)) if (path / MANIFEST).exists() else set()
        for name in touched - live:
            (path / name).unlink(missing_ok=True)


def read_folder(path: Path, names: Sequence[str]) -> list[Part]:
    """These parts of a saved model, each checked against the manifest."""
    listing = _read_manifest(path)
    parts: list[Part] = []
    for name in names:
        if not {"document", "arrays"} <= listing.get(name, {}).keys():
            raise damaged(path, f"its manifest lists no {name} part")
        document, arrays = (_read_file(path, listing[name][role]) for role in ("document", "arrays"))
        try:
            parts.append((json.loads(document), safetensors.numpy.load(arrays)))
        except (ValueError, KeyError, RecursionError, SafetensorError) as error:
            raise damaged(path, f"its {name} part is malformed ({error})") from None
    return parts


def _read_manifest(path: Path) -> Listing:
    if not path.exists():
        raise InputError(f"{path} does not exist; give the folder that `holdall train --out` wrote")
    try:
        manifest = json.loads((path / MANIFEST).read_bytes()) if (path / MANIFEST).is_file() else None
    except (ValueError, RecursionError) as error:
        raise damaged(path, f"{MANIFEST} is not valid JSON ({error})") from None
    if not isinstance(manifest, dict) or manifest.get("format") != FORMAT:
        raise InputError(f"{path} has no holdall {MANIFEST}; give the folder that `holdall train --out` wrote")
    match manifest:
        case {"version": int(version)} if version > VERSION:
            raise InputError(f"{path} is in format version {version}, newer than {VERSION}; upgrade holdall to use it")
        case {"version": 1, "parts": dict(parts)} if all(isinstance(files, dict) for files in parts.values()):
            return {name: {role: _entry(path, files[role]) for role in files} for name, files in parts.items()}
    raise damaged(path, f"{MANIFEST} lacks its version or its parts")


def _entry(path: Path, listed: Any) -> Entry:
    match listed:
        # Only a plain name: these files are read, and deleted when the model is replaced.
        case {"file": str(file), "size": int(size), "sha256": str(digest)} if re.fullmatch(r"\w[\w.-]*", file):
            return Entry(file, size, digest)
    raise damaged(path, f"{MANIFEST} has the malformed entry {listed}")


def _read_file(path: Path, entry: Entry) -> bytes:
    if not (path / entry.file).is_file():
        raise damaged(path, f"{entry.file} is missing")
    content = (path / entry.file).read_bytes()
    if len(content) != entry.size:
        raise damaged(path, f"{entry.file} has {len(content):,} bytes, not {entry.size:,}")
    if hashlib.sha256(content).hexdigest() != entry.sha256:
        raise damaged(path, f"{entry.file} does not match its checksum")
    return content


def _files(listing: Listing) -> set[str]:
    return {entry.file for files in listing.values() for entry in files.values()}


def _json_bytes(document: Any) -> bytes:
    return json.dumps(document, indent=2, allow_nan=False).encode() + b"\n"
