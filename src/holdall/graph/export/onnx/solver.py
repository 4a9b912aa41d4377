"""`Sizing.solve` as ONNX nodes. A runtime checks an input's rank and fixed sizes, but not that named sizes agree."""

from collections.abc import Sequence

from holdall.graph.export.onnx.net import Net, Wire
from holdall.graph.export.ports import Port
from holdall.graph.signature import Derived
from holdall.graph.sizing import RELATIONS, Sizing, Solved


def solve(net: Net, sizing: Sizing, ports: Sequence[Port], inputs: Sequence[Wire]) -> None:
    """Give the net its symbols, and the checks that they rest on."""
    for rule in sizing.rules:
        if isinstance(rule, Solved):
            excess = inputs[rule.input].size(rule.axis) + net.scalar(0 - rule.rest)
            value = excess if rule.factor == 1 else _quotient(excess, rule.factor)
        else:
            value = _derive(net, rule, inputs)
        net.symbols[rule.name] = value
        net.check(value >= 0, f"the inputs give a negative size for {rule.name}")
    for (name, tensor, _), wire in zip(ports, inputs, strict=True):
        fits = wire.op("Shape", gives="int64") == net.vector(tensor.shape)
        net.check(fits, f"{name} must have the shape {[*tensor.shape]}")
    for condition in sizing.conditions:
        message = f"the model was compiled for {condition.size} {condition.relation} 0, because of {condition.source}"
        net.check(RELATIONS[condition.relation](net.scalar(condition.size), 0), message)


def _derive(net: Net, rule: Derived, inputs: Sequence[Wire]) -> Wire:
    """Negative for a call that must be refused."""
    a, b = net.scalar(rule.a), net.scalar(rule.b)
    if rule.offsets is None:
        return _quotient(a, b) if rule.kind == "quotient" else (a < b).where(a, b)
    start, stop = (inputs[rule.offsets].op("Gather", place).to("int64") for place in (a, b))
    return ((a >= 0) & (a <= b)).where(stop - start, -1)


def _quotient(a: Wire, b: Wire | int) -> Wire:
    return (a < 0).where(a, a / b)
