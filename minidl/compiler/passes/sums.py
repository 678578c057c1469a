"""Summing a tensor's rows in its own shape rather than in a reshaped one, so that its kernel can sum them too.

A dense layer flattens its rows for the product, and its bias's gradient is then a sum of the flattened gradient.
"""

from dataclasses import replace

from minidl.core.elementwise import Elementwise
from minidl.core.movement import Reshape
from minidl.core.reductions import Reduce
from minidl.ir.graph import Graph, Node, Value


def _before_reshaping(node: Node, makers: dict[Value, Node]) -> list[Node]:
    op = node.op
    if not isinstance(op, Reduce) or op.kind != "sum" or op.axes != tuple(range(len(op.axes))):
        return [node]
    source, kept = node.inputs[0], node.inputs[0].spec.shape[len(op.axes) :]
    while source in makers and isinstance(makers[source].op, Reshape):
        source = makers[source].inputs[0]
    summed = len(source.spec.shape) - len(kept)
    is_computed = source in makers and isinstance(makers[source].op, Elementwise)
    if source is node.inputs[0] or not is_computed or summed < 1 or source.spec.shape[summed:] != kept:
        return [node]
    total = Node.of(replace(op, axes=tuple(range(summed))), (source,), node.scope)
    return [total, node._replace(op=Reshape(node.outputs[0].spec.shape), inputs=total.outputs)]


def sum_before_reshaping(graph: Graph) -> Graph:
    """Return the graph with each sum over the leading axes of a reshaped elementwise result taken of that result."""
    makers = graph.makers()
    return replace(graph, nodes=[new for node in graph.nodes for new in _before_reshaping(node, makers)])
