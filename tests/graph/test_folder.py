import json
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

from holdall.errors import InputError
from holdall.graph.stored import folder
from holdall.graph.stored.atomic import draft_in, temporary_in
from holdall.graph.stored.folder import write_folder


def parts(n):
    return {"same": ({}, {"a": np.zeros(2)}), "part": ({"n": n}, {"a": np.full(3, n)})}


def read_folder(path, names, verify=True):
    return [*folder.read_folder(path, names, verify=verify).values()]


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
    ((document, arrays),) = read_folder(model, ["part", "absent"])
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
        ("part-*.safetensors", lambda content: b"", "safetensors has 0 bytes"),
        ("part-*.json", lambda content: content.replace(b"1", b"2"), "does not match its checksum"),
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
        (lambda manifest: manifest["parts"]["part"].pop("arrays"), "lacks a file of the part"),
        (lambda manifest: manifest["parts"]["part"]["arrays"].update(file="../other"), "not a plain name"),
        (lambda manifest: manifest["parts"]["part"]["arrays"].update(file="manifest.json"), "not a plain name"),
    ],
)
def test_a_manifest_that_cannot_be_followed_is_refused(model, change, cause):
    edit_manifest(model, change)
    with pytest.raises(InputError, match=cause):
        read_folder(model, ["part"])


def test_a_first_save_that_was_killed_does_not_block_the_next(model):
    (model / "manifest.json").rename(temporary_in(model))
    write_folder(model, parts(2))
    assert read_folder(model, ["part"])[0][0] == {"n": 2}


@pytest.mark.skipif(sys.platform == "win32", reason="with no locks, they may be those of a save that is under way")
def test_a_save_removes_what_killed_ones_left_and_nothing_of_anyone_else(model):
    left, theirs = [temporary_in(model), model / "part-0123456789ab.json"], model / "notes-0123456789ab.json"
    for file in (*left, theirs):
        file.write_text("{}")
    with draft_in(model) as draft:
        write_folder(model, parts(2))
        assert [file.exists() for file in (*left, theirs, Path(draft.name))] == [False, False, True, True]


def test_line_ends_may_change(model):
    for path in model.glob("*.json"):
        path.write_bytes(path.read_bytes().replace(b"\n", b"\r\n"))
    assert read_folder(model, ["part"])[0][0] == {"n": 1}


def test_arrays_are_mapped_on_cache_lines_and_the_safetensors_library_reads_them(tmp_path):
    dtypes = ["bool", "uint8", "int8", "int16", "int32", "int64", "float16", "float32", "float64"]
    shapes = [(), (0, 3), (7,), (4, 16), (3, 5)]
    random = np.random.default_rng(0)
    arrays = {f"é {dtype}{shape}": random.integers(0, 99, shape).astype(dtype) for dtype in dtypes for shape in shapes}
    arrays["turned"] = np.arange(6).reshape(2, 3).T
    write_folder(tmp_path, {"part": ({}, arrays)})
    ((_, ours),), theirs = read_folder(tmp_path, ["part"]), safetensors.numpy.load_file(*tmp_path.glob("*.safetensors"))
    assert ours.keys() == arrays.keys()
    for name, array in arrays.items():
        for found in (ours[name], theirs[name]):
            np.testing.assert_array_equal(found, array, strict=True)
        assert not ours[name].flags.writeable
        assert not array.size or ours[name].ctypes.data % 64 == 0


def test_neither_saving_nor_loading_copies_an_array(tmp_path):
    table = np.ones(2**22, np.float32)
    tracemalloc.start()
    write_folder(tmp_path, {"part": ({}, {"table": table})})
    read_folder(tmp_path, ["part"])
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < table.nbytes / 16


def test_a_model_can_be_saved_over_itself_while_it_is_mapped(tmp_path):
    write_folder(tmp_path, parts(1))
    before = sorted(tmp_path.iterdir())
    write_folder(tmp_path, folder.read_folder(tmp_path, parts(1), verify=True))
    assert sorted(tmp_path.iterdir()) == before


@pytest.mark.skipif(sys.platform == "win32", reason="writers take turns by locking the folder, which Windows cannot")
def test_readers_see_whole_models_while_writers_take_turns(model):
    def write_then_read(n):
        write_folder(model, parts(n % 3))
        for _ in range(5):
            ((document, arrays),) = read_folder(model, ["part"])
            assert arrays["a"].tolist() == [document["n"]] * 3

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(write_then_read, range(40)))
    assert len(contents(model)) == 5
