"""From a graph to ONNX's, less the initializers."""

from onnx import GraphProto, ValueInfoProto, helper

from holdall.graph.export.onnx.net import Net, Wire, element_type
from holdall.graph.export.onnx.operators import Translation
from holdall.graph.export.onnx.solver import solve
from holdall.graph.export.ports import Port, distinct, inputs_of, outputs_of
from holdall.graph.ir import Graph
from holdall.graph.signature import Signature
from holdall.graph.sizing import Sizing


def translate(graph: Graph, signature: Signature) -> tuple[GraphProto, Net]:
    ports = inputs_of(graph, signature) + outputs_of(graph, signature)
    names = distinct(port.name for port in ports)
    ports = [port._replace(name=name) for port, name in zip(ports, names, strict=True)]
    inputs, outputs = ports[: len(graph.inputs)], ports[len(graph.inputs) :]

    net = Net(names)
    wires = [Wire(net, name, tensor.dtype) for name, tensor, _ in inputs]
    solve(net, Sizing(graph, signature), inputs, wires)
    translation = Translation(net, dict(zip(graph.inputs, wires, strict=True)))
    for node in graph.nodes[len(inputs) :]:
        translation.add(node)
    checked = sum(net.checks, net.literal(0))
    results = [helper.make_node("Identity", [translation[t].after(checked).name], [name]) for name, t, _ in outputs]
    return helper.make_graph(net.nodes + results, "model", [*map(_described, inputs)], [*map(_described, outputs)]), net


def _described(port: Port) -> ValueInfoProto:
    shape = [size if isinstance(size, int) else str(size) for size in port.tensor.shape]
    return helper.make_tensor_value_info(port.name, element_type(port.tensor.dtype), shape, port.note)
