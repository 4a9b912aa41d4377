"""From the survey to an encoding: what becomes of each column, and why."""

from dataclasses import dataclass

import numpy as np
import pyarrow.compute as pc

from holdall.data.cells.text import Mask, blame_none, mask_of, without_missing
from holdall.data.cells.times import Times
from holdall.data.features import CycleFeature, Feature, Floats, IdFeature, NumberFeature, quantile_knots
from holdall.data.kinds import LIST_HINT, Guess, guess, numbers_of, time_format
from holdall.data.schema import Spec
from holdall.data.training.summaries import Sketch
from holdall.data.training.survey import Survey

STRAY_REPEATS = 1e-3  # a key of which so few values occur twice is still a key, in a log that has a few rows twice
SERIAL_ROWS = 20  # fewer whole numbers may all differ and lie close together by chance


@dataclass(frozen=True)
class Decision:
    """A column is left out if it has no features."""

    column: str
    features: tuple[Feature, ...]
    reason: str

    @property
    def read_as(self) -> str:
        return " + ".join(feature.kind for feature in self.features) or "left out"


def kind_of(survey: Survey, name: str, given: Spec | None) -> Guess:
    """With its separator or format settled."""
    tally, text = survey.tallies[name], survey.sample[name]
    if given is None:
        if tally.unreadable:
            return Guess(Spec("drop"), tally.why_misfit.split(";")[0])
        return guess(name, text, survey.sample_labels, stored_as_lists=tally.stored_as_lists)
    option = tally.separator if given.kind == "list" else given.option
    if given.kind == "time" and option is None:
        option = time_format(name, pc.unique(without_missing(text).drop_null()), certain=True)
    return Guess(Spec(given.kind, option), "as asked" + f", split at {option or '|'!r}" * (given.kind == "list"))


def sampled_numbers(name: str, spec: Spec, survey: Survey) -> Floats:
    text = survey.sample[name]
    return Times(spec.option or "")(text, blame_none) if spec.kind == "time" else numbers_of(text)


def decide(name: str, found: Guess, survey: Survey, training: Mask, *, asked: bool) -> Decision:
    """`training` marks the rows of the sample that may shape a feature."""
    kind, tally = found.spec.kind, survey.tallies[name]

    def left_out(reason: str) -> Decision:
        return Decision(name, (), reason)

    if kind == "drop":
        return left_out(found.reason)
    if tally.cells.distinct == 1:
        return left_out("the same in every row")
    if kind == "id" or kind == "list":
        sketch = sketch_of(feature := IdFeature(kind, name), survey)
        repeats = survey.repeats_in_sample(name) / len(training)
        if not sketch.most_repeated or (
            kind == "id" and max(repeats, sketch.repeated / sketch.distinct) < STRAY_REPEATS
        ):
            rows = "nearly every row" if sketch.repeated else "every row"
            return left_out(f"different in {rows}{LIST_HINT * found.reason.endswith(LIST_HINT)}")
        return Decision(name, (feature,), found.reason)

    numbers = sampled_numbers(name, found.spec, survey)
    if not len(knots := quantile_knots(numbers[training])):
        if not np.isnan(numbers[_filled(name, survey)]).any():
            return left_out("hardly any values")
        knots = np.zeros(1)  # none of its cells can be read, and the second pass will say where and why
    features: list[Feature] = [NumberFeature(kind, name, knots)]
    if kind == "time":
        cycles = CycleFeature("hour", name), CycleFeature("weekday", name)
        seen = [len(cycle.encode(numbers[training & ~np.isnan(numbers)]).unique()) for cycle in cycles]
        # With fewer than all days, the weekday only repeats the time, and others would have untrained rows.
        features += [cycle for cycle, count, least in zip(cycles, seen, (2, 7), strict=True) if count >= least]
    elif not asked and _counts_the_rows(numbers, survey):
        return left_out("counts the rows")
    return Decision(name, (*features, *[IdFeature("id", name)] * found.also_id), found.reason)


def _filled(name: str, survey: Survey) -> Mask:
    return mask_of(without_missing(survey.sample[name]).is_valid())


def sketch_of(feature: IdFeature, survey: Survey) -> Sketch:
    tally = survey.tallies[feature.column]
    return tally.items if feature.kind == "list" else tally.cells


def _counts_the_rows(numbers: Floats, survey: Survey) -> bool:
    """Whole numbers that all differ, and either rise from row to row or leave hardly a gap."""
    if not (np.isfinite(numbers).all() and (numbers % 1 == 0).all()) or len(np.unique(numbers)) < len(numbers):
        return False
    if (numbers - survey.sample_numbers == numbers[0] - survey.sample_numbers[0]).all():
        return True
    return len(numbers) >= SERIAL_ROWS and bool(np.ptp(numbers) < 2 * survey.rows)
