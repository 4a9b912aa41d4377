"""Work out from a column's name and a sample of its cells whether it holds numbers, ids or lists.

The rules see each cell's one spelling, never the file's types, so CSV and Parquet get the same answers.
"""

import re
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from holdall.data.cells import LIST_SEPARATOR, NO_NUMBER, NUMBER, as_numbers, as_text, is_list, is_scalar
from holdall.data.features import Kind, quantile_knots
from holdall.data.source import BadCell, quote

ID_WORDS = {"id", "ids", "uid", "uuid", "guid", "key", "code", "hash", "sku", "isbn", "zip", "zipcode", "postcode"}
ENTITIES = {"user", "item", "movie", "product", "customer", "account", "session", "device", "ad", "site", "app"}

INDEX_NAME = r"__index_level_\d+__|Unnamed: \d+|column 1"  # how a data frame's index is saved
TIME = r"^(\d{4}[-/]\d\d?[-/]\d\d?|\d\d?[-/.]\d\d?[-/.]\d{4})([T ]\d\d?:\d\d.*)?$|^\d\d:\d\d:\d\d(\.\d+)?$"
WHOLE = r"^[-+]?\d+$"
FRACTION = r"^[-+]?\d*[.,]\d+$"
# Such as 1,5 or $1,200.50 or (12%). They count as numbers, to be refused as such, not to be learned as ids.
DRESSED_NUMBER = (
    r"^['(]?[-+−]?\p{Sc}?\pZ?[-−]?(\d{1,3}([,.'’\pZ]\d{3})+|\d+)([.,]\d+)?([eE][-+]?\d+)?\pZ?[%\p{Sc}]?[)-]?$"
)
BRACKETED_LIST = r"(?s)^[\[({].*[,;\s].*[\])}]$"  # how Python, JSON, NumPy and SQL print a list

LIST_SHARE = 0.05  # of the filled cells; less takes stray separators in text for lists, more misses short lists
MOSTLY = 0.8  # with this share of numbers among the distinct values, the rest are taken for mistakes
FEW_VALUES = 20  # so few whole numbers lose nothing as ids, which lets "1", "2", "3+" be read
SURPRISE = 6.0  # standard deviations; chance alone should not pass it in any of a thousand columns


@dataclass(frozen=True)
class Guess:
    kinds: tuple[Kind, ...]  # none leaves the column out
    reason: str
    hint: str = ""  # shown after the reason, even if the column is later left out for another


def guess(name: str, cells: pa.Array, labels: NDArray[np.bool_]) -> Guess:
    """The first rule that fits."""
    if is_list(cells.type) and pa.types.is_floating(cells.type.value_type) and not _named_as_id(name):
        return Guess((), "lists of fractions are not used")
    if is_list(cells.type) and is_scalar(cells.type.value_type):
        return Guess(("list",), "stored as lists")
    if not is_scalar(cells.type):
        return Guess((), f"values of type {cells.type} are not used")
    try:
        text = as_text(cells)
    except BadCell:
        return Guess((), "bytes that are not text are not used")
    distinct = pc.unique(text)
    if re.fullmatch(INDEX_NAME, name) and len(distinct) == len(cells) and _share(distinct, WHOLE) == 1:
        return Guess((), "counts the rows")
    filled = text.filter(pc.invert(pc.is_in(text, pa.array(NO_NUMBER))))
    values = pc.unique(filled)
    if len(values) == 0:
        return Guess(("id",), "hardly any values")
    joined = pc.match_substring(filled, LIST_SEPARATOR).true_count / len(filled)
    if joined >= LIST_SHARE:
        return Guess(("list",), f"values joined by {LIST_SEPARATOR}")
    if _share(values, TIME) >= MOSTLY:
        return Guess((), "dates and times are not used")
    if reason := _why_ids(name, values):
        if _share(filled, BRACKETED_LIST) >= LIST_SHARE:
            return Guess(("id",), reason, f"each cell is one id: lists are written with {LIST_SEPARATOR}")
        return Guess(("id",), reason, f"too few cells hold {LIST_SEPARATOR} for a list" if joined else "")
    if _share(values, WHOLE) == 1 and _values_matter_singly(as_numbers(cells), labels):
        return Guess(("number", "id"), "each value has its own effect")
    return Guess(("number",), "numbers")


def _why_ids(name: str, values: pa.Array) -> str | None:
    """Why these distinct values are ids, or None if they are numbers."""
    fractions = _share(values, FRACTION)
    if _named_as_id(name) and fractions < 0.5:
        return "named like an id"
    width = pc.min_max(pc.binary_length(values)).as_py()
    if width["min"] == width["max"] >= 6 and _share(values, "^[0-9a-fA-F]+$") == 1 and _share(values, WHOLE) < 1:
        return "hexadecimal codes"
    numeric = pc.match_substring_regex(values, f"{DRESSED_NUMBER}|{NUMBER}")
    share = numeric.true_count / len(values)
    if share < MOSTLY or (share < 1 and not fractions and len(values) <= FEW_VALUES):
        return f"text, such as {quote(values.filter(pc.invert(numeric))[0].as_py(), limit=20)}"
    if _share(values, r"^0\d+$") and not fractions:
        return "digits with leading zeros"
    if _share(values, r"^-?\d{16,}$") and not fractions:
        return "too many digits for a quantity"
    return None


def _named_as_id(name: str) -> bool:
    """True for userId, USER_ID, userid, id_user and user, but not for paid, bid or user_age."""
    words = [word.lower() for word in re.findall(r"[A-Z]+s?(?![a-z])|[A-Z]?[a-z]+", name)] or [""]
    return words[-1] in ID_WORDS or words[0] == "id" or "".join(words).removesuffix("id") in ENTITIES


def _values_matter_singly(numbers: NDArray[np.float64], labels: NDArray[np.bool_]) -> bool:
    """Whether the label tells apart values that lie close together, as it does for codes and not for amounts.

    This is a chi-squared test of each value's positives against the rate of its quantile bin.
    """
    present = ~np.isnan(numbers)
    values, groups, counts = np.unique(numbers[present], return_inverse=True, return_counts=True)
    positives = np.bincount(groups, labels[present])
    bins = np.searchsorted(quantile_knots(numbers), values)
    rate = np.bincount(bins, positives)[bins] / np.bincount(bins, counts)[bins]
    variance = counts * rate * (1 - rate)
    telling = variance >= 0.5  # below this, one stray positive looks like a large effect
    freedom = telling.sum() - len(np.unique(bins[telling]))
    excess = ((positives - counts * rate)[telling] ** 2 / variance[telling]).sum() - freedom
    # The second bound keeps a large sample from finding the slope within a bin.
    return bool(freedom > 0 and excess > max(SURPRISE * np.sqrt(2 * freedom), 0.01 * len(groups)))


def _share(values: pa.Array, pattern: str) -> float:
    return float(pc.match_substring_regex(values, pattern).true_count / len(values))
