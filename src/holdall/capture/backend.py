"""`torch.compile(model, backend="holdall")`.

AOTAutograd turns Dynamo's graph into a functional one whose inputs include the parameters, and itself looks after
mutation, aliasing and gradients. In that graph, each run of operators that we can translate becomes one native call.
Views that leave a run stay with PyTorch, so they alias what they did. Every result has the strides of its trace.
"""

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import groupby
from typing import Any

import torch
from torch import Tensor, fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd.utils import make_boxed_func
from torch._subclasses.fake_tensor import FakeTensor
from torch.utils._python_dispatch import _disable_current_modes

from holdall.capture import decompositions
from holdall.capture.aten.site import stored_dtype
from holdall.capture.constants import Constants
from holdall.capture.guards import Guard
from holdall.capture.model import CompiledModel
from holdall.capture.sources import CaptureError
from holdall.capture.symbols import Symbols
from holdall.capture.translation import Translation, is_number, is_operator
from holdall.errors import InputError
from holdall.graph.ir import Graph, Input, TensorType
from holdall.graph.signature import Array, Fields, Items, Signature
from holdall.graph.sizing import UnmetCondition


def backend(module: fx.GraphModule, example_inputs: Sequence[Any], **settings: Any) -> Callable[..., Any]:
    if settings:
        raise InputError(f"the holdall backend has no settings, so it cannot honour {settings}")
    if torch.is_grad_enabled() and any(getattr(each, "requires_grad", False) for each in example_inputs):
        return module.forward
    compiler = aot_autograd(
        inference_compiler=lambda graph, _: make_boxed_func(_native_where_possible(graph)),
        fw_compiler=lambda graph, _: make_boxed_func(graph),  # the graph turns gradients on by itself
        decompositions=decompositions.for_autograd(),
        keep_inference_input_mutations=False,
    )
    return compiler(module, example_inputs)


def _native_where_possible(module: fx.GraphModule) -> Callable[..., Any]:
    """Dynamo's guards may let in sizes that our translation does not. The graph is functional, so it can rerun."""
    original = fx.GraphModule(module, copy.deepcopy(module.graph))
    native = _with_native_calls(module)

    def run(*args: Any) -> Any:
        try:
            return native.forward(*args)
        except UnmetCondition:
            return original(*args)

    return run


def _with_native_calls(module: fx.GraphModule) -> fx.GraphModule:
    graph = module.graph
    graph.eliminate_dead_code()
    for node in [*graph.nodes]:  # so that all that a run reads is there before it starts
        if node.op == "get_attr":
            next(each for each in graph.nodes if each.op != "placeholder").prepend(node)
        elif node.target is operator.getitem:
            node.all_input_nodes[0].append(node)
    symbols = [
        node
        for node in graph.find_nodes(op="placeholder")
        if isinstance(value := node.meta.get("val"), torch.SymInt) and value.node.expr.is_Symbol
    ]
    with _disable_current_modes():
        steps = [node for node in graph.nodes if is_operator(node)]
        runs = [[*run] for native, run in groupby(steps, lambda node: _translates(node, symbols)) if native]
        parts = [_Part([each for node in run for each in _with_results(node)], symbols) for run in runs]
        for part in reversed(parts):  # so that a part's inputs are still the nodes that it was made for
            part.take_over(graph)
    graph.eliminate_dead_code()
    module.recompile()
    return module


def _with_results(node: fx.Node) -> list[fx.Node]:
    return [node, *(user for user in node.users if user.target is operator.getitem)]


def _translates(node: fx.Node, symbols: list[fx.Node]) -> bool:
    tensors = torch.utils._pytree.tree_leaves([each.meta.get("val") for each in (node, *node.all_input_nodes)])
    if not all(
        type(each) is FakeTensor and each.is_cpu and each.layout == torch.strided
        for each in tensors
        if isinstance(each, Tensor)
    ):
        return False
    try:
        part = _Part(_with_results(node), symbols)
        part.translated([each for each in part.nodes if isinstance(each.meta.get("val"), Tensor)])
    except InputError:
        return False
    return True


def _is_view(node: fx.Node) -> bool:
    return getattr((node.all_input_nodes[0] if node.target is operator.getitem else node).target, "is_view", False)


class _Part:
    """Operators that follow one another. A call takes an empty [size, 0] for each symbol, and then the tensors."""

    def __init__(self, nodes: list[fx.Node], symbols: list[fx.Node]) -> None:
        self.nodes, self._symbols, self._inside = nodes, symbols, {*nodes}
        read = dict.fromkeys(each for node in nodes for each in node.all_input_nodes if each not in self._inside)
        self._numbers = [node for node in read if is_number(node)]
        self._inputs = [node for node in read if not is_number(node)]

    def translated(self, outputs: Sequence[fx.Node]) -> tuple[Graph, Signature]:
        values = [node.meta["val"].node for node in self._symbols]
        names = {value.expr: str(value.expr) for value in values}
        symbols = Symbols(names, {str(value.expr): value.hint for value in values})
        symbols.unify(Guard(guard.expr, "") for value in values[:1] for guard in value.shape_env.guards)
        types = [TensorType("uint8", (symbols.size(value.expr), 0)) for value in values]
        for node in self._inputs:
            if not isinstance(tensor := node.meta.get("val"), Tensor):
                raise CaptureError(f"{node} is not a tensor")
            types.append(TensorType(stored_dtype(tensor.dtype, node.name), tuple(map(symbols.size, tensor.shape))))
        inputs = {
            node: Input(node.name, type)() for node, type in zip(self._symbols + self._inputs, types, strict=True)
        }
        translation = Translation(symbols, {node: inputs[node] for node in self._inputs}, Constants({}))
        translation.run(self._numbers + self.nodes)
        graph = Graph((*inputs.values(),), tuple(translation.output(node, node.name) for node in outputs))
        parameters = Fields(tuple((node.name, Array(number)) for number, node in enumerate(inputs)))
        result = Items("list", tuple(map(Array, range(len(outputs)))))
        return graph, Signature(parameters, result, tuple(symbols.derived), tuple(symbols.conditions))

    def take_over(self, graph: fx.Graph) -> None:
        """Have all that follows read this part's results from a native call."""
        if not (outputs := [node for node in self.nodes if not _is_view(node) and any(self._readers(node))]):
            return
        model, count = CompiledModel._optimized(*self.translated(outputs)), len(self._symbols)
        orders = [None if (like := node.meta["val"]).is_contiguous() else _axes_by_stride(like) for node in outputs]

        def holdall_call(*args: Any) -> list[Tensor]:
            results = model(
                *(torch.empty(size, 0, dtype=torch.uint8, device="cpu") for size in args[:count]), *args[count:]
            )
            return [_laid_out(result, order) for result, order in zip(results, orders, strict=True)]

        with graph.inserting_before(self.nodes[0]):
            call = graph.call_function(holdall_call, (*self._symbols, *self._inputs))
            for number, node in enumerate(outputs):
                node.replace_all_uses_with(graph.call_function(operator.getitem, (call, number)))

    def _readers(self, node: fx.Node) -> Iterator[fx.Node]:
        """The nodes outside that read this one, or a view of it."""
        for user in node.users:
            if user not in self._inside:
                yield user
            elif _is_view(user):
                yield from self._readers(user)


def _axes_by_stride(tensor: Tensor) -> list[int]:
    strides = [getattr(getattr(stride, "node", None), "hint", stride) for stride in tensor.stride()]
    return sorted(range(tensor.dim()), key=lambda axis: -strides[axis])


def _laid_out(tensor: Tensor, order: list[int] | None) -> Tensor:
    if order is None:
        return tensor
    return torch.empty_permuted(tensor.shape, order, dtype=tensor.dtype, device="cpu").copy_(tensor)
