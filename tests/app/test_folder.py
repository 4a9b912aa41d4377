import json
from pathlib import Path

import numpy as np
import pytest

from holdall.app.folder import read_folder, write_folder
from holdall.errors import InputError


def parts(n):
    return {"same": ({}, {"a": np.zeros(2)}), "part": ({"n": n}, {"a": np.full(3, n)})}


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def edit_manifest(folder, change):
    manifest = json.loads((folder / "manifest.json").read_text())
    change(manifest)
    (folder / "manifest.json").write_text(json.dumps(manifest))


@pytest.fixture
def model(tmp_path):
    write_folder(tmp_path / "new" / "model", parts(1))
    return tmp_path / "new" / "model"


def test_a_reader_takes_the_parts_it_knows(model):
    ((document, arrays),) = read_folder(model, ["part"])
    assert (document, arrays["a"].tolist()) == ({"n": 1}, [1, 1, 1])
    assert {path.suffix for path in model.iterdir()} == {".json", ".safetensors"}


def test_replacing_a_model_removes_its_files_and_no_others(model, tmp_path):
    (model / "notes.txt").write_text("mine")
    write_folder(model, parts(2))
    write_folder(tmp_path / "fresh", parts(2))
    assert contents(model) == contents(tmp_path / "fresh") | {Path("notes.txt"): b"mine"}


@pytest.mark.parametrize("name", ["model", "another"])
@pytest.mark.parametrize("failing_rename", range(5))
def test_a_failed_save_changes_nothing(model, monkeypatch, name, failing_rename):
    before, replace, calls = contents(model.parent), Path.replace, iter(range(99))

    def failing(source, target):
        if name == "model":
            assert read_folder(model, ["same", "part"])[1][0] == {"n": 1}  # so a kill at this point is safe too
        if next(calls) == failing_rename:
            raise OSError("No space left on device")
        return replace(source, target)

    monkeypatch.setattr(Path, "replace", failing)
    with pytest.raises(OSError, match="No space"):
        write_folder(model.with_name(name), parts(2))
    assert contents(model.parent) == before
    assert list(model.parent.iterdir()) == [model]


@pytest.mark.parametrize(("file", "out"), [("notes.txt", "."), ("manifest.json", "."), ("notes.txt", "notes.txt")])
def test_what_is_not_a_model_is_never_replaced(tmp_path, file, out):
    (tmp_path / file).write_text("{}")
    with pytest.raises(InputError, match="not a model"):
        write_folder(tmp_path / out, parts(1))
    assert contents(tmp_path) == {Path(file): b"{}"}


@pytest.mark.parametrize(
    ("pattern", "damage", "cause"),
    [
        ("part-*.safetensors", lambda content: content[:-1], r"safetensors has \d+ bytes, not"),
        ("part-*.safetensors", lambda content: content[:-1] + b"\1", "does not match its checksum"),
        ("part-*.json", None, "json is missing"),
        ("manifest.json", lambda content: content[:40], "not valid JSON"),
        ("manifest.json", lambda content: b"[]", "no holdall manifest"),
        ("manifest.json", None, "no holdall manifest"),
    ],
)
def test_a_damaged_file_is_refused_with_its_cause(model, pattern, damage, cause):
    (path,) = model.glob(pattern)
    if damage:
        path.write_bytes(damage(path.read_bytes()))
    else:
        path.unlink()
    with pytest.raises(InputError, match=cause):
        read_folder(model, ["part"])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda manifest: manifest.update(version=2), "format version 2, newer than 1; upgrade"),
        (lambda manifest: manifest.update(version="1"), "lacks its version"),
        (lambda manifest: manifest["parts"].pop("part"), "lists no part"),
        (lambda manifest: manifest["parts"]["part"]["arrays"].update(file="../other"), "malformed entry"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(model, change, cause):
    edit_manifest(model, change)
    with pytest.raises(InputError, match=cause):
        read_folder(model, ["part"])
