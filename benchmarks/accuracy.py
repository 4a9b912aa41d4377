"""What each format of tables and of dense layers costs in size and in AUC, as a Markdown table."""

import argparse
from collections import defaultdict
from pathlib import Path
from statistics import mean

import numpy as np

from holdall.app.fit import fit
from holdall.app.metrics import auc
from holdall.data import Examples, LabelReader, open_source, prepare
from holdall.graph.ops import Linear
from holdall.graph.tables import tables_of

DATA = Path(__file__).parents[1] / "../shared/data"
SETS = {"bank": ("y", ["duration"]), "movielens": ("liked", [])}  # the label, and the columns to drop
CALIBRATION_ROWS = 4096

VARIANTS = {
    "fp32": {},
    **{f"{format} tables": {"tables": format} for format in ("fp16", "fp8", "int8", "int4", "int2")},
    "fp16 layers": {"dense": "fp16"},
    "int8 layers": {"dense": "int8"},
    "int8 layers, calibrated": {"dense": "int8", "calibrated": True},
}


class Trial:
    """One training run, which every variant is made from."""

    def __init__(self, name, seed, data):
        label, drop = SETS[name]
        prepared = prepare(open_source(data / name / "train.csv"), label, drop=drop, seed=seed, progress=_quiet)
        self._network, _ = fit(prepared, seed=seed, progress=_quiet)
        rows = np.random.default_rng(seed).permutation(np.flatnonzero(~prepared.held_out))
        self._calibration = prepared.examples.take(rows[:CALIBRATION_ROWS])
        batches = [*open_source(data / name / "test.csv").batches([*prepared.encoding.columns, label])]
        self._examples = [Examples.join(prepared.encoding.encode(batch)) for batch in batches]
        self._labels = np.concatenate([batch.read(label, LabelReader()) for batch in batches])

    def measure(self, tables=None, dense="fp32", calibrated=False):
        """Test AUC, and the bytes of the tables and of the layers' matrices."""
        trained = self._network.compiled(tables, dense, [self._calibration] * calibrated)
        graph, logits = trained.model._graph, np.concatenate([*map(trained.logits, self._examples)])
        layers = [node.inputs[1 : 1 + node.op.arrays] for node in graph.nodes if isinstance(node.op, Linear)]
        layer_bytes = sum(tensor.op.array.nbytes for layer in layers for tensor in layer)
        return auc(logits, self._labels), sum(table.bytes for table in tables_of(graph)), layer_bytes


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.accuracy", description=__doc__)
    parser.add_argument("--data", type=Path, default=DATA, help="the folder with SET/train.csv and SET/test.csv")
    parser.add_argument("--sets", nargs="+", choices=SETS, default=[*SETS])
    parser.add_argument("--seeds", nargs="+", type=int, default=[0, 1, 2])
    arguments = parser.parse_args()

    print(f"| Data set | Format | Tables, kB | Layers, kB | Mean AUC | Mean change | Worst change |\n{'|---' * 7}|")
    for name in arguments.sets:
        results = defaultdict(list)
        for seed in arguments.seeds:
            trial = Trial(name, seed, arguments.data)
            for variant, options in VARIANTS.items():
                results[variant].append(trial.measure(**options))
        for variant, runs in results.items():
            score, tables, layers = map(mean, zip(*runs, strict=True))
            changes = [run[0] - base[0] for run, base in zip(runs, results["fp32"], strict=True)]
            sizes = f"{tables / 1000:.1f} | {layers / 1000:.1f}"
            print(f"| {name} | {variant} | {sizes} | {score:.4f} | {mean(changes):+z.5f} | {min(changes):+z.5f} |")


def _quiet(*_):
    pass


if __name__ == "__main__":
    main()
