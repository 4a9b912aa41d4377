"""A program's weights, and whatever it computes from them alone."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import torch
from torch import fx
from torch.export import ExportedProgram

from holdall.capture.sources import CaptureError
from holdall.graph import ir


class Constants:
    """Torch evaluates a node once its value is asked for. The graph gets one copy of each tensor, tied or not."""

    def __init__(self, state: Mapping[fx.Node, tuple[str, torch.Tensor]]) -> None:
        self.nodes = {*state}
        self._values: dict[fx.Node, Any] = {node: tensor.detach() for node, (_, tensor) in state.items()}
        self._names = {_place(tensor): name for name, tensor in reversed([*state.values()])}
        self._copies: dict[Hashable, ir.Tensor] = {}

    @classmethod
    def of(cls, program: ExportedProgram) -> Self:
        held: dict[str, Any] = {**program.state_dict, **program.constants}
        nodes = {node.name: node for node in program.graph.find_nodes(op="placeholder")}
        specs = [(spec.arg.name, spec.target) for spec in program.graph_signature.input_specs if spec.target]
        for _, key in specs:
            if not held[key].is_cpu or held[key].layout != torch.strided:
                raise CaptureError(f"{key.removeprefix('model.')} must be a plain tensor on the CPU")
        return cls({nodes[name]: (key.removeprefix("model."), held[key]) for name, key in specs})

    def define(self, node: fx.Node, value: Any) -> None:
        self.nodes.add(node)
        self._values[node] = value

    def value(self, node: fx.Node) -> Any:
        if node not in self._values:
            args, kwargs = fx.map_arg((node.args, node.kwargs), self.value)
            with torch.autocast("cpu", enabled=False):
                self._values[node] = node.target(*args, **kwargs)  # type: ignore[operator]
        return self._values[node]

    def name(self, node: fx.Node) -> str:
        return self._names.get(_place(self.value(node)), node.name)

    def tensor(self, node: fx.Node) -> ir.Tensor:
        """To compute with. The graph has no bfloat16."""
        value = self.value(node)
        key = _place(value)
        if key not in self._copies:
            value = value.float() if value.dtype == torch.bfloat16 else value
            self._copies[key] = ir.constant(self.name(node), value.numpy(force=True))
        return self._copies[key]

    def table(self, node: fx.Node) -> ir.Tensor:
        """To look rows up in. Rows of bfloat16 become their bytes."""
        value = self.value(node)
        if value.dtype != torch.bfloat16:
            return self.tensor(node)
        key = _place(value), "bytes"
        if key not in self._copies:
            self._copies[key] = ir.constant(self.name(node), value.contiguous().view(torch.uint8).numpy())
        return self._copies[key]


def _place(tensor: torch.Tensor) -> Hashable:
    return tensor.data_ptr(), tensor.dtype, tensor.shape, tensor.stride()
