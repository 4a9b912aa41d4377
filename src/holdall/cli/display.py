"""What the commands print. Results go to stdout and warnings to stderr."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    from holdall.app.metrics import Metrics
    from holdall.app.score import Scored
    from holdall.app.train import Fitted
    from holdall.data import TrainingData


def say(text: str, style: str | None = None) -> None:
    console().print(text, style=style, soft_wrap=True)


def warn(text: str) -> None:
    console(stderr=True).print(f"warning: {text}", style="yellow", soft_wrap=True)


def show_command(*arguments: object) -> None:
    say(f"\n$ holdall {shlex.join(map(str, arguments))}", style="bold")


def new_table(*headers: Column | str) -> Table:
    return Table(*headers, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)


def show_columns(data: TrainingData) -> None:
    headers = (Column("column", overflow="fold"), "read as", Column("table rows", justify="right"), "why")
    table = new_table(*headers)
    for decision in data.decisions:
        table.add_row(
            printable(decision.column),
            " + ".join(fit.feature.kind for fit in decision.fits) or "left out",
            " + ".join(f"{fit.table_rows:,}" for fit in decision.fits),
            printable(decision.reason),
            style=None if decision.fits else "dim",
        )
    console().print(table)
    say(
        f"{len(data.labels):,} rows, {data.labels.mean():.1%} of them positive in {data.encoding.label!r}; "
        f"{data.held_out.sum():,} held out to tell when to stop."
    )


def show_fitted(fitted: Fitted) -> None:
    verdict, metrics = fitted.verdict, fitted.verdict.held_out
    say(
        f"Kept the weights of epoch {fitted.best_epoch:.1f}. Held-out AUC {metrics.auc:.4f}, "
        f"log loss {metrics.logloss:.4f} ({verdict.base_logloss:.4f} without a model)."
    )
    if verdict.useless:
        warn(
            "on the held-out rows the model is no better, beyond chance, than always giving the base rate; "
            "it needs more rows, or columns that bear on the label"
        )
    elif verdict.telltales:
        for column in verdict.telltales:
            warn(f"column {column!r} alone gives the label away; unless it is known before the label is, --drop it")
    elif verdict.suspicious:
        warn("the held-out rows are told apart almost perfectly; if a column gives the label away, --drop it")


def show_metrics(metrics: Metrics) -> None:
    say(f"auc      {metrics.auc:.4f}\nlogloss  {metrics.logloss:.4f}\nrows     {metrics.rows:,}")


def warn_of_unfamiliar(scored: Scored) -> None:
    for column, share in scored.mostly_unseen.items():
        warn(f"{share:.0%} of the ids in column {column!r} are unknown to the model; are they spelled as in training?")
    for column, share in scored.mostly_missing.items():
        warn(f"{share:.0%} of the numbers in column {column!r} are missing; was it as empty in training?")
    for column, share in scored.mostly_outside.items():
        warn(
            f"{share:.0%} of the numbers in column {column!r} are outside the range seen in training, "
            "and count as its nearest end; are they in the same units?"
        )


def console(*, stderr: bool = False) -> Console:
    """With markup and emoji codes off, since a column may well be called [red] or :smile:."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def printable(text: str) -> str:
    return text if text.isprintable() else repr(text)
