"""From a training file to an encoding and encoded rows, in two passes.

The first keeps a sample, to tell what each column holds. The second parses every cell to a number or a hash.
The file's text is never held whole.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from holdall.data.cells import Ids, as_ids, as_lists, as_numbers
from holdall.data.encoding import Encoding
from holdall.data.examples import Encoded, Examples
from holdall.data.features import MIN_COUNT, Feature, IdFeature, Kind, NumberFeature
from holdall.data.kinds import Guess, guess
from holdall.data.labels import LabelReader, require_both_classes
from holdall.data.source import Source
from holdall.errors import InputError

Progress = Callable[[str, float], None]  # told what is being done, and the share of it that is done

SAMPLE_ROWS = 100_000  # more find rarer spellings and weaker effects, and hold more text in memory
HELD_OUT_ROWS = (1_000, 100_000)  # a tenth of the rows, but: fewer judge poorly, and more only cost time
PARSERS: dict[Kind, Callable[[pa.Array], Any]] = {"number": as_numbers, "id": as_ids, "list": as_lists}


class Fit(NamedTuple):
    feature: Feature
    distinct: int  # values that its table may be asked for in training
    table_rows: int  # those of them that are common enough for a row


@dataclass(frozen=True)
class Decision:
    """What became of a column, and why. It is left out if it has no fits."""

    column: str
    fits: tuple[Fit, ...]
    reason: str


@dataclass(frozen=True)
class TrainingData:
    encoding: Encoding
    distinct: dict[str, int]  # of each table's `Fit`
    decisions: list[Decision]
    examples: Examples
    labels: NDArray[np.bool_]  # [rows]
    held_out: NDArray[np.bool_]  # [rows]; no knot or table row comes from these rows


class _Useless(Exception):
    """A column, seen whole, has nothing to teach. The message says why."""


def prepare(source: Source, label: str, *, drop: Sequence[str], seed: int, progress: Progress) -> TrainingData:
    source.require([label, *(name for name in drop if name not in source.names)])
    if label in drop:
        raise InputError(f"{label!r} is the label, so it cannot be dropped; take it out of --drop")
    names = [name for name in source.names if name != label and name not in drop]
    guesses, labels = _survey(source, names, label, progress)
    parsed = _parse(source, guesses, len(labels), progress)
    held_out = hold_out(labels, np.random.default_rng(seed))

    decisions, encoded = [], []
    for place, name in enumerate(names):
        progress("Encoding", place / len(names))
        fits, reason = [], guesses[name].reason
        try:
            for kind in guesses[name].kinds:
                fit, cells = _fit(name, kind, parsed.pop((name, kind)), ~held_out)
                fits.append(fit)
                encoded.append(cells)
        except _Useless as why:
            reason = reason if fits else str(why)
        if hint := guesses[name].hint:
            reason = f"{reason}; {hint}"
        decisions.append(Decision(name, tuple(fits), reason))
    if not encoded:
        reasons = "; ".join(f"{decision.column!r}: {decision.reason}" for decision in decisions[:5])
        raise InputError(f"{source.path} has no column to learn from ({reasons or 'only the label is left'})")

    # Tables are numbered because a column's name may hold anything, and a state_dict key may not.
    tables = {f"t{place}": fit for place, fit in enumerate(fit for each in decisions for fit in each.fits)}
    encoding = Encoding(label, {table: fit.feature for table, fit in tables.items()})
    distinct = {table: fit.distinct for table, fit in tables.items()}
    decisions += [Decision(name, (), "named in --drop") for name in dict.fromkeys(drop)]
    return TrainingData(encoding, distinct, decisions, Examples.join(encoded), labels, held_out)


def hold_out(labels: NDArray[np.bool_], random: np.random.Generator) -> NDArray[np.bool_]:
    """Mark the same share of each class at random: at least one row of it, and never all."""
    share = min(float(np.clip(len(labels) / 10, *HELD_OUT_ROWS)) / len(labels), 0.2)
    held_out = np.zeros(len(labels), np.bool_)
    for rows in (np.flatnonzero(labels), np.flatnonzero(~labels)):
        held_out[random.choice(rows, max(1, round(share * len(rows))), replace=False)] = True
    return held_out


def _survey(
    source: Source, names: list[str], label: str, progress: Progress
) -> tuple[dict[str, Guess], NDArray[np.bool_]]:
    """Each column's kinds, and every label. The sample is drawn from the whole file, whose top may mislead."""
    random = np.random.default_rng(0)  # what a column is should not depend on --seed
    read_labels, labels = LabelReader(), [np.zeros(0, np.bool_)]
    # Each row draws a ticket, and those below `bar` stay. The bar halves whenever too many have.
    kept, tickets, bar = [], np.zeros(0), 1.0
    for batch in source.batches([*names, label]):
        labels.append(batch.read(label, read_labels))
        drawn = random.random(len(batch))
        kept.append(batch.columns.filter(drawn < bar))
        tickets = np.concatenate([tickets, drawn[drawn < bar]])
        while len(tickets) > SAMPLE_ROWS:
            bar /= 2
            kept = pa.Table.from_batches(kept).filter(tickets < bar).to_batches()
            tickets = tickets[tickets < bar]
        progress("Surveying", batch.done)
    every_label = np.concatenate(labels)
    require_both_classes(source, label, every_label, at_least=2)  # one to learn from and one to hold out
    sample = pa.Table.from_batches(kept)
    sample_labels = read_labels(sample[label].combine_chunks())
    return {name: guess(name, sample[name].combine_chunks(), sample_labels) for name in names}, every_label


def _parse(
    source: Source, guesses: dict[str, Guess], rows: int, progress: Progress
) -> dict[tuple[str, Kind], list[Any]]:
    """Each column as each of its kinds, in pieces of a batch."""
    parsed: dict[tuple[str, Kind], list[Any]] = {(name, kind): [] for name in guesses for kind in guesses[name].kinds}
    if not parsed:
        return parsed
    done = 0
    for batch in source.batches([name for name in guesses if guesses[name].kinds]):
        for (name, kind), pieces in parsed.items():
            pieces.append(batch.read(name, PARSERS[kind]))
        done += len(batch)
        progress("Reading", done / rows)
    if done != rows:
        raise InputError(f"{source.path} changed while it was being read; train once it is complete")
    return parsed


def _fit(name: str, kind: Kind, pieces: list[Any], training: NDArray[np.bool_]) -> tuple[Fit, Encoded]:
    """Fit a feature to the training rows, and encode all rows with it."""
    if kind == "number":
        numbers = np.concatenate(pieces)
        number = NumberFeature.fit(name, numbers[training])
        if len(number.knots) == 0 or (numbers == numbers[0]).all():
            raise _Useless("the same in every row" if len(number.knots) else "hardly any values")
        if (numbers == numbers[0] + np.arange(len(numbers))).all():
            raise _Useless("counts the rows")
        return Fit(number, number.table_rows, number.table_rows), number.encode(numbers)

    ids = Ids(np.concatenate([ids.hashes for ids in pieces]), np.concatenate([ids.lengths for ids in pieces]))
    if (ids.hashes == ids.hashes[:1]).all() and (ids.lengths == ids.lengths[0]).all():
        raise _Useless("the same in every row")
    counts = np.unique_counts(ids.hashes[np.repeat(training, ids.lengths)]).counts
    if not (common := int((counts >= MIN_COUNT).sum())):
        raise _Useless("no value occurs twice")
    return Fit(feature := IdFeature(kind, name), len(counts), common), feature.encode(ids)
