"""Checkpoints, and going on from a saved model."""

import shutil
import signal
import subprocess
import sys
import time

import numpy as np
import pytest

import holdall
from benchmarks.criteo import write_log
from holdall.app.clicks import LABEL, click_log
from holdall.app.training import fit
from holdall.app.training.plan import IDS, TABLES
from holdall.data.cells.ids import as_ids
from holdall.data.training import stream, survey
from holdall.errors import InputError
from holdall.graph.stored.folder import read_folder
from holdall.nn.on_demand import row_map
from tests.app.test_score import evaluate
from tests.app.training import Stop, run_job
from tests.data.test_cells import parsed
from tests.systems import needs_posix

LOG = click_log(4_000)[0]


@pytest.fixture
def _short_runs(monkeypatch, uncompiled):
    """Of 4 windows an epoch, with id maps too small to remember every first sighting."""
    for module, name, value in [
        *((survey, "CHUNK_ROWS", 256), (stream, "WINDOW_CHUNKS", (4, 4)), (row_map, "WAITING", (64, 64))),
        *((fit, "CHECK_STEPS", 2), (fit, "MIN_STEPS", 0), (fit, "MAX_EPOCHS", 3)),
    ]:
        monkeypatch.setattr(module, name, value)


def everything_in(model):
    return (model / "manifest.json").read_text(), (model / "report.html").read_bytes()  # it has every checksum


@pytest.mark.usefixtures("_short_runs")
@pytest.mark.parametrize("model", ["dlrm", pytest.param("deepfm", marks=pytest.mark.long)])
def test_a_run_that_is_stopped_again_and_again_ends_as_an_unbroken_one(tmp_path, model):
    out, news = tmp_path / "resumed", []
    run_job(LOG, tmp_path / "unbroken", model=model)
    for stop, every in [(Stop(1), None), (Stop(3, MemoryError), 0), (Stop(3), None), (Stop(7), None)]:
        with pytest.raises((KeyboardInterrupt, MemoryError)):
            run_job(LOG, out, model=model, progress=stop, resume=True, checkpoint_every=every, news=news.append)
        assert not out.exists()
    run_job(LOG, out, model=model, resume=True)
    assert everything_in(out) == everything_in(tmp_path / "unbroken")
    assert {path.name for path in tmp_path.iterdir()} == {"resumed", "unbroken"}
    assert [line.split()[0] for line in news[:3]] == ["There", "Stopped,", "Resuming"]
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


@pytest.mark.usefixtures("_short_runs")
def test_a_checkpoint_is_for_its_own_run_alone(tmp_path):
    out, news = tmp_path / "model", []
    with pytest.raises(KeyboardInterrupt):
        run_job(LOG, out, progress=Stop(1))
    swapped = LOG.take([1, 0, *range(2, len(LOG))])
    for what, data, options in [
        ("data", swapped, {}),
        ("--seed", LOG, {"seed": 1}),
        ("--model", LOG, {"model": "dcn"}),
    ]:
        with pytest.raises(InputError, match=f"its {what} was not the same"):
            run_job(data, out, resume=True, **options)
    next(out.with_name("model.checkpoint").glob("rank0-*.safetensors")).write_bytes(b"")
    with pytest.raises(InputError, match=r"model\.checkpoint.*has 0 bytes"):
        run_job(LOG, out, resume=True)
    run_job(LOG, out, news=news.append)
    assert "unfinished run" in news[0]
    with pytest.raises(InputError, match="is a model, not a checkpoint"):
        run_job(LOG, tmp_path / "other", checkpoint=out)


@pytest.mark.parametrize("stop", [Stop(3), Stop(3, MemoryError)])
def test_a_run_that_fails_keeps_the_old_model(clicks, tmp_path, stop):
    model = shutil.copytree(clicks / "model", tmp_path / "model")
    with pytest.raises((KeyboardInterrupt, MemoryError)):
        run_job(LOG, model, progress=stop)
    assert everything_in(model) == everything_in(clicks / "model")


@pytest.mark.usefixtures("_short_runs")
def test_a_model_goes_on_with_new_ids_and_keeps_what_it_knew(clicks, tmp_path):
    later = click_log(25_000)[0][20_000:]
    later = later.set_column(0, "User ID", [np.asarray(later["user_id"]) + 5000 * (np.arange(5000) % 2)])
    trained = holdall.train(later, init_from=clicks / "model", out=tmp_path / "on")
    assert trained.auc > holdall.train(later, label=LABEL, out=tmp_path / "afresh").auc + 0.02
    before, after = (
        read_folder(each, ["weights"], verify=False)["weights"][1] for each in (clicks / "model", tmp_path / "on")
    )
    ids, weight = f"{TABLES}.t0.{IDS}", f"{TABLES}.t0.weight"
    assert {*before[ids]} < {*after[ids]}
    absent = ~np.isin(before[ids], parsed(as_ids, later["User ID"].combine_chunks()))
    assert absent.sum() > 50
    np.testing.assert_array_equal(
        after[weight][np.searchsorted(after[ids], before[ids][absent])], before[weight][absent]
    )


@pytest.mark.filterwarnings("ignore:.*the base rate")
def test_a_few_new_rows_do_not_spoil_a_model(clicks, tmp_path):
    holdall.train(click_log(20_300)[0][20_000:], init_from=clicks / "model", out=tmp_path / "on")
    before, after = (evaluate(model, clicks / "test.csv") for model in (clicks / "model", tmp_path / "on"))
    assert after.auc > before.auc - 0.003
    assert after.logloss < before.logloss * 1.01


def test_a_model_follows_a_change_in_the_new_rows(tmp_path, uncompiled):
    def day(rows, liked):
        random = np.random.default_rng(rows)
        shop = random.integers(10, size=rows)
        return {"shop_id": shop, "y": random.random(rows) < np.where(np.isin(shop, liked), 0.7, 0.1)}

    holdall.train(day(10_000, [0, 1, 2]), label="y", epochs=5, out=tmp_path / "first")
    assert holdall.train(day(5_000, [2, 3, 4]), init_from=tmp_path / "first", out=tmp_path / "on").auc > 0.78


def test_what_cannot_be_gone_on_from(clicks, tmp_path):
    with pytest.raises(InputError, match="is a dlrm, and cannot go on as a dcn"):
        holdall.train(LOG, init_from=clicks / "model", model="dcn", out=tmp_path / "model")
    with pytest.raises(InputError, match="leave --positive out"):
        holdall.train(LOG, init_from=clicks / "model", positive=0, out=tmp_path / "model")
    with pytest.raises(InputError, match="no column 'price'"):
        holdall.train(LOG.drop_columns("price"), init_from=clicks / "model", out=tmp_path / "model")


@pytest.mark.long
@needs_posix
def test_kills_at_random_moments_change_nothing(tmp_path):
    write_log(tmp_path / "log", 30_000)
    command = [sys.executable, "-m", "holdall", "train", tmp_path / "log", "--label", "0", "--epochs", "4", "--out"]
    subprocess.run([*command, tmp_path / "unbroken"], check=True)
    resuming, random = [*command, tmp_path / "killed", "--resume", "--checkpoint-every", "0"], np.random.default_rng(0)
    manifest = tmp_path / "killed.checkpoint/manifest.json"
    for number in [signal.SIGKILL, signal.SIGTERM, signal.SIGKILL, signal.SIGINT, signal.SIGKILL]:
        before = manifest.exists() and manifest.read_text()
        with subprocess.Popen(resuming) as process:
            while process.poll() is None and (manifest.exists() and manifest.read_text()) == before:
                time.sleep(0.01)
            time.sleep(random.random())
            process.send_signal(number)
        assert process.returncode == (-number if number == signal.SIGKILL else 128 + number)
    subprocess.run(resuming[:-2], check=True)
    assert everything_in(tmp_path / "killed") == everything_in(tmp_path / "unbroken")
