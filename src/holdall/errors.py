"""The errors that holdall raises for bad input.

Each is a `HoldallError` and also the built-in error that the same mistake raises elsewhere in Python.
"""

CHANGED_OFFSETS = "the offsets of a lookup changed before its backward pass, and no longer fit its ids"


class HoldallError(Exception):
    """Something that holdall was given cannot be used. The message says what, where, and what to do."""


class InputError(HoldallError, ValueError):
    """An argument, tensor or file has the wrong form."""


class IdError(HoldallError, IndexError):
    """An id lies outside its table."""


class TableFullError(HoldallError, RuntimeError):
    """A table with an id map has no row for a new id."""


class RankError(HoldallError, RuntimeError):
    """Another process of a sharded job has failed, has gone silent, or is doing something else."""


class MissingKeyError(HoldallError, KeyError):
    """A feature was asked for by a name that is not there."""

    def __str__(self) -> str:
        return Exception.__str__(self)  # KeyError would put the sentence in quotes
