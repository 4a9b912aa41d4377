"""The commands and their arguments. Each imports its job when it runs, so that --help is quick."""

import csv
import json
from contextlib import nullcontext
from dataclasses import asdict
from enum import StrEnum, auto
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Annotated

import typer

import holdall
from holdall.cli import display
from holdall.cli.progress import ProgressBar
from holdall.errors import InputError

DEMO_ROWS = (100_000, 20_000)  # to train on and to test on

app = typer.Typer(
    help="Train recommendation models on a table of clicks, and score new rows.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
)

Data = Annotated[Path, typer.Argument(metavar="DATA", help="A CSV, TSV or Parquet file with named columns.")]
Trained = Annotated[Path, typer.Argument(metavar="MODEL", help="A folder that `holdall train` wrote.")]
Saved = Annotated[Path, typer.Argument(metavar="MODEL", help="A folder that `holdall train` or `save` wrote.")]


class TableFormat(StrEnum):
    INT8 = auto()
    INT4 = auto()
    INT2 = auto()
    FP8 = auto()
    FP16 = auto()


class ExportFormat(StrEnum):
    C = auto()
    ONNX = auto()


def _print_version(wanted: bool) -> None:
    if wanted:
        print(f"holdall {holdall.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_print_version, is_eager=True, help="Print the version and exit.")
    ] = False,
) -> None:
    pass


@app.command()
def train(
    data: Data,
    label: Annotated[str, typer.Option(metavar="COLUMN", help="What to predict: 0/1, -1/1, yes/no or true/false.")],
    out: Annotated[Path, typer.Option(metavar="MODEL", help="The folder to save the model in.")],
    drop: Annotated[list[str] | None, typer.Option(metavar="A,B", help="Columns to leave out.")] = None,
    seed: Annotated[int, typer.Option(min=0, max=2**32 - 1, metavar="N", help="The same seed repeats a run.")] = 0,
    quantize: Annotated[TableFormat | None, typer.Option(help="Save the tables so, and no float weights.")] = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="Where to train: cpu, cuda or cuda:N.")] = "cpu",
) -> None:
    """Train a model to predict one column from the others."""
    from holdall.app.crew import assemble
    from holdall.app.train import train

    dropped = [name.strip() for names in csv.reader(drop or []) for name in names if name.strip()]
    crew = assemble()
    with ProgressBar(quiet=not crew.leads) as bar:
        fitted = train(
            data,
            label=label.strip(),
            out=out,
            drop=dropped,
            seed=seed,
            quantize=quantize.value if quantize else None,
            device=device,
            progress=bar,
            on_prepared=bar.above(display.show_columns),
            crew=crew,
        )
    if fitted:
        display.show_fitted(fitted)
        display.say(f"Saved the model in {out}")


@app.command()
def evaluate(
    model: Trained,
    data: Data,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object and nothing else.")] = False,
) -> None:
    """Print a model's AUC and log loss on a file that has the label."""
    from holdall.app.score import evaluate

    with ProgressBar() as bar:
        metrics, scored = evaluate(model, data, progress=bar)
    display.warn_of_unfamiliar(scored)
    if as_json:
        print(json.dumps(asdict(metrics)))
    else:
        display.show_metrics(metrics)


@app.command()
def predict(
    model: Trained,
    data: Data,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The CSV file to write, with one column: score.")],
) -> None:
    """Write one probability for each row of a file, in order."""
    from holdall.app.score import predict

    with ProgressBar() as bar:
        scored = predict(model, data, out=out, progress=bar)
    display.warn_of_unfamiliar(scored)
    display.say(f"Wrote {scored.rows:,} scores to {out}")


@app.command()
def inspect(
    model: Saved,
    batch: Annotated[
        int | None, typer.Option(min=1, max=2**20, metavar="N", help="The batch size to time; 64 by default.")
    ] = None,
) -> None:
    """Show a model's tables, sizes and graph, and the time that each node takes."""
    from holdall.app.inspect import inspect
    from holdall.cli.inspection import show_inspection

    show_inspection(inspect(model, batch))


@app.command()
def warm(model: Saved) -> None:
    """Compile a model's kernels into the cache, so that a deployment starts at once."""
    from holdall.app.warm import warm

    display.say(f"The kernels of {model} for this CPU are in {warm(model)}")


@app.command()
def export(
    model: Saved,
    format: Annotated[ExportFormat, typer.Option(help="An object file, a header and the weights; or an ONNX graph.")],
    out: Annotated[Path, typer.Option(metavar="PATH", help="The folder to write for c, or the file for onnx.")],
    cpu: Annotated[str | None, typer.Option(metavar="NAME", help="For c: a CPU, such as x86-64-v3.")] = None,
    name: Annotated[str | None, typer.Option(metavar="PREFIX", help="For c: what its names start with.")] = None,
) -> None:
    """Write a model for a program that has no Python."""
    from holdall.app.saved import open_model

    given = {option: value for option, value in {"cpu": cpu, "name": name}.items() if value is not None}
    if given and format is not ExportFormat.C:
        raise typer.BadParameter(f"it is for --format c, and means nothing to {format}", param_hint=f"--{min(given)}")
    compiled, encoding = open_model(model)
    if format is ExportFormat.C:
        from holdall.graph.export.c import export_c

        written = export_c(compiled, out, **given)
    else:
        from holdall.graph.export.onnx import export_onnx

        written = export_onnx(compiled, out)
    for path in written:
        display.say(f"Wrote {path}")
    if encoding:
        display.warn("the export takes encoded rows and gives logits; the encoding of columns is not part of it")


@app.command()
def demo(
    out: Annotated[Path | None, typer.Option(metavar="FOLDER", help="Keep the files, in this new folder.")] = None,
) -> None:
    """Generate a synthetic click log, then train, evaluate and predict on it."""
    import pyarrow.csv as arrow_csv

    from holdall.app.clicks import LABEL, click_log
    from holdall.app.crew import is_one_of_several
    from holdall.app.metrics import auc

    if is_one_of_several():
        raise InputError("the demo is for one process; run it without torchrun")
    if out and out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out} exists and is not an empty folder; choose another --out")
    with nullcontext(out) if out else TemporaryDirectory(prefix="holdall-demo-") as name:
        folder, split = Path(name), DEMO_ROWS[0]
        folder.mkdir(parents=True, exist_ok=True)
        train_file, test_file, model, scores = (folder / n for n in ("train.csv", "test.csv", "model", "scores.csv"))
        log, true_logits = click_log(sum(DEMO_ROWS))
        arrow_csv.write_csv(log[:split], train_file)
        arrow_csv.write_csv(log[split:], test_file)
        display.say(f"This click log is synthetic: {len(log):,} made-up rows, with no real people in them.")

        display.show_command("train", train_file, "--label", LABEL, "--out", model)
        train(train_file, LABEL, model)
        display.show_command("evaluate", model, test_file)
        evaluate(model, test_file)
        ceiling = auc(true_logits[split:], log[LABEL].to_numpy()[split:] == 1)
        display.say(f"The true click rates behind these rows would score an AUC of {ceiling:.4f}.")
        display.show_command("predict", model, test_file, "--out", scores)
        predict(model, test_file, scores)
        display.say("The first few: " + ", ".join(scores.read_text().split()[1:5]))
    if not out:
        display.say("\nThe demo's files are removed. To keep them: holdall demo --out FOLDER")
