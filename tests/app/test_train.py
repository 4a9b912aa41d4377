import shutil
from pathlib import Path

import numpy as np
import pytest
import torch

from holdall.app.clicks import LABEL, click_log
from holdall.app.fit import ARCHITECTURE, calibration, fit
from holdall.app.metrics import Metrics, probabilities
from holdall.app.network import IDS, TABLES, Network
from holdall.app.saved import TrainedModel
from holdall.app.score import evaluate, predict
from holdall.app.train import train
from holdall.data import Encoding, Examples
from holdall.data.features import IdFeature
from holdall.errors import InputError
from holdall.graph.stored.folder import read_folder
from holdall.graph.tables import tables_of
from tests.data.files import prepared, write

SHARED = Path(__file__).parents[2] / "../shared/data"
needs_shared = pytest.mark.skipif(not SHARED.is_dir(), reason="the public data sets are not in ../shared/data")


def scores(model, data, tmp_path):
    predict(model, data, out=tmp_path / "scores.csv")
    return np.loadtxt(tmp_path / "scores.csv", skiprows=1)


def trained_on_half(tmp_path, columns):
    """Metrics on the second half of the rows."""
    half = len(columns["y"]) // 2
    first, second = ({name: cells[rows] for name, cells in columns.items()} for rows in np.s_[:half, half:])
    train(write(tmp_path / "train.csv", first), label="y", out=tmp_path / "model")
    return evaluate(tmp_path / "model", write(tmp_path / "test.csv", second))[0]


@pytest.fixture(
    scope="module", params=[("bank", "y", ["duration"], 0.305), ("movielens", "liked", [], 0.57)], ids=lambda p: p[0]
)
def public(request, tmp_path_factory):
    """A model of a public data set, the file to test it on, and the log loss that it must reach."""
    (name, label, drop, logloss), model = request.param, tmp_path_factory.mktemp("model")
    train(SHARED / name / "train.csv", label=label, drop=drop, out=model)
    return model, SHARED / name / "test.csv", logloss


@needs_shared
def test_public_data_sets(public):
    model, data, logloss = public
    metrics, _ = evaluate(model, data)
    assert metrics.auc >= 0.77
    assert metrics.logloss <= logloss


@needs_shared
def test_int8_tables_cost_at_most_a_thousandth_of_auc(public, tmp_path):
    model, data, _ = public
    weights = read_folder(model, ["weights"], verify=False)["weights"]
    small = Network.from_stored(TrainedModel.load(model).encoding, weights).compiled("int8")
    small.save(tmp_path, None)
    assert {table.format for table in tables_of(small.model._graph)} == {"int8"}
    assert evaluate(tmp_path, data)[0].auc >= evaluate(model, data)[0].auc - 0.001


def test_the_held_out_figures_are_those_of_the_saved_model(tmp_path):
    x, seen = np.random.default_rng(0).normal(size=200), []
    data = write(tmp_path / "a.csv", {"x": x, "y": x > 0})
    fitted = train(data, label="y", out=tmp_path / "model", quantize="int2", on_prepared=seen.append)
    rows = np.flatnonzero(seen[0].held_out)
    logits = TrainedModel.load(tmp_path / "model").logits(seen[0].examples.take(rows))
    assert fitted.verdict.held_out == Metrics.of(logits, seen[0].labels[rows])


@needs_shared
@pytest.mark.long
def test_rare_clicks_give_small_scores_and_no_gain(tmp_path):
    data = SHARED / "open-bandit/bts_men.csv.gz"
    assert train(data, label="click", out=tmp_path / "model").verdict.useless
    assert scores(tmp_path / "model", data, tmp_path).mean() == pytest.approx(69 / 10_000, rel=0.2)


def test_just_the_ids_that_occur_twice_in_the_training_rows_are_stored_with_a_row(tmp_path):
    data = prepared(write(tmp_path / "a.csv", click_log(400)[0]), label=LABEL)
    examples = data.examples.take(np.flatnonzero(~data.held_out))
    _, weights = fit(data, seed=0, progress=lambda *_: None)[0].to_stored()
    offsets = examples.offsets[:: len(examples)]
    for place, table in enumerate(["t0", "t1", "t2"]):
        ids, counts = np.unique(examples.values[offsets[place] : offsets[place + 1]], return_counts=True)
        assert table != "t0" or (counts == 1).any()
        np.testing.assert_array_equal(weights[f"{TABLES}.{table}.{IDS}"], ids := ids[counts > 1])
        assert len(weights[f"{TABLES}.{table}.weight"]) == data.decisions[place].fits[0].table_rows == len(ids)


@pytest.mark.parametrize("seen", [[9, -1, 9, 4, -1], [9, -1, 4]], ids=["some", "none"])
def test_stored_rows_stay_with_their_ids(seen):
    def examples(ids):
        return Examples(np.zeros((len(ids), 1), np.float32), np.array(ids), np.arange(len(ids) + 1))

    network = Network(encoding := Encoding("y", {"t0": IdFeature("id", "x")}), ARCHITECTURE, {"t0": 9})
    network.admit(examples(seen))
    asked, stored = examples([-1, 4, 4, 9]), Network.from_stored(encoding, network.to_stored())
    np.testing.assert_array_equal(stored.logits(asked), network.logits(asked))


def test_scores_are_calibrated(clicks, tmp_path):
    predicted = scores(clicks / "model", clicks / "test.csv", tmp_path)
    labels = np.loadtxt(clicks / "test.csv", delimiter=",", skiprows=1, usecols=-1)
    for rows in np.array_split(np.argsort(predicted), 4):
        assert predicted[rows].mean() == pytest.approx(labels[rows].mean(), abs=0.04)


def test_calibration_undoes_overconfidence():
    random = np.random.default_rng(0)
    true = random.normal(-1, 1, 50_000)
    labels = random.random(len(true)) < probabilities(true)
    assert calibration(2 * true + 1, labels) == pytest.approx((0.5, -0.5), abs=0.03)


def test_numbers_alone(tmp_path):
    random = np.random.default_rng(0)
    a, b = random.normal(size=(2, 6000))
    assert trained_on_half(tmp_path, {"a": 1e9 + a, "b": b * 1e-9, "y": a * b > 0}).auc > 0.97


def test_one_id_column_alone_with_ids_that_a_float_would_merge(tmp_path):
    ids = np.random.default_rng(0).integers(20, size=2000)
    assert trained_on_half(tmp_path, {"x": ids + 2**62, "y": ids % 2}).auc == 1


def test_a_hundred_rows_are_enough_for_a_plain_rule(tmp_path):
    x = np.random.default_rng(0).normal(size=200)
    assert trained_on_half(tmp_path, {"x": x, "y": x > 0}).auc > 0.95


def test_noise_is_not_memorised(tmp_path):
    random = np.random.default_rng(0)
    noise = {f"{n}_id": random.integers(200, size=2000) for n in range(5)} | {"x": random.normal(size=2000)}
    assert trained_on_half(tmp_path, noise | {"y": random.integers(2, size=2000)}).logloss < np.log(2) + 0.02


def test_the_smallest_file(tmp_path):
    data = write(tmp_path / "a.csv", "x,y\n1.5,no\n2,no\n8,yes\n9,yes\n")
    train(data, label="y", out=tmp_path / "model")
    assert (scores(tmp_path / "model", data, tmp_path) > 0.5).tolist() == [False, False, True, True]


def test_the_seed_decides_the_model_and_torch_s_generator_is_left_alone(clicks, tmp_path):
    state = torch.get_rng_state()
    for seed in (0, 1):
        train(clicks / "train.csv", label=LABEL, out=tmp_path / str(seed), seed=seed)
    first, again, other = (
        (model / "manifest.json").read_text() for model in (clicks / "model", tmp_path / "0", tmp_path / "1")
    )
    assert first == again != other  # a manifest holds every file's checksum
    assert torch.equal(torch.get_rng_state(), state)


def test_an_interrupted_run_keeps_the_old_model(clicks, tmp_path):
    def interrupt(doing, _):
        if doing.startswith("Epoch 2"):
            raise KeyboardInterrupt

    model = shutil.copytree(clicks / "model", tmp_path / "model")
    with pytest.raises(KeyboardInterrupt):
        train(clicks / "train.csv", label=LABEL, out=model, seed=1, progress=interrupt)
    assert evaluate(model, clicks / "test.csv") == evaluate(clicks / "model", clicks / "test.csv")


def test_too_many_columns_are_refused(tmp_path):
    columns = {f"x{n}": [0.5, 1, 7, 3] for n in range(501)} | {"y": [0, 0, 1, 1]}
    with pytest.raises(InputError, match="501 features and the limit is 500"):
        train(write(tmp_path / "a.csv", columns), label="y", out=tmp_path / "model")
