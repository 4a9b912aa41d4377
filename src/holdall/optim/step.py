"""One step of one parameter, as the optimizer hands it on."""

from typing import Any, NamedTuple

from torch import Tensor

from holdall.kernels.rules import Rule


class Step(NamedTuple):
    parameter: Tensor
    gradient: Tensor
    rule: Rule
    constants: list[float]  # the values of the traced rule's `constants`
    state: list[Tensor]  # its state variables, in order
    number: int  # counted from 1
    group: dict[str, Any]
