"""Rewrites that each replace one node, looking no further than the nodes that make its operands."""

from dataclasses import replace

import numpy as np

from minidl.core.elementwise import Elementwise
from minidl.core.fill import Fill
from minidl.core.movement import Reshape, Transpose, Unslice
from minidl.core.reductions import Reduce
from minidl.ir import expr
from minidl.ir.graph import Graph, Node
from minidl.ops.convolution import ConvBackwardData, Geometry


def cast_before_transposing(graph: Graph) -> Graph:
    """Return the graph with each cast of a transposed Variable turned into a view of the Variable's cast.

    That has the Variable's own shape, so the kernel that updates the Variable can write it too.
    """
    variables = set(graph.reads.values())
    transposes = {x.outputs: x for x in graph.nodes if isinstance(x.op, Transpose) and x.inputs[0] in variables}

    def rewritten(node: Node) -> list[Node] | None:
        transpose = transposes.get(node.inputs)
        if not transpose or node.op != Elementwise.copying(node.inputs[0].spec.dtype, node.outputs[0].spec.dtype):
            return None
        cast = Node.of(node.op, transpose.inputs, node.scope)
        return [cast, node._replace(op=transpose.op, inputs=cast.outputs)]

    return graph.rewritten(rewritten)


def skip_strided_zeros(graph: Graph) -> Graph:
    """Return the graph with each strided 1×1 convolution's data gradient as an unstrided one's, and an `Unslice`.

    Such a gradient is mostly zeros, which fusion can then supply without storing them.
    """

    def rewritten(node: Node) -> list[Node] | None:
        op = node.op
        if not isinstance(op, ConvBackwardData) or max(node.inputs[1].spec.shape[2:]) > 1:
            return None
        plain, steps = Geometry.plain(op.geometry.rank, op.geometry.groups), (1, 1, *op.geometry.stride)
        if op.geometry.stride == plain.stride or op.geometry.padding != plain.padding:
            return None
        ranges = tuple(range(0, size, step) for size, step in zip(op.input_shape, steps, strict=True))
        product = Node.of(ConvBackwardData(plain, tuple(map(len, ranges))), node.inputs, node.scope)
        return [product, node._replace(op=Unslice(ranges, op.input_shape), inputs=product.outputs)]

    return graph.rewritten(rewritten)


def sum_before_reshaping(graph: Graph) -> Graph:
    """Return the graph with each sum over the leading axes of a reshaped elementwise result taken of that result.

    A dense layer flattens its rows for the product. Its bias's gradient can now join the kernel that has its terms.
    """
    makers = graph.makers()

    def rewritten(node: Node) -> list[Node] | None:
        op = node.op
        if not isinstance(op, Reduce) or op.kind != "sum" or op.axes != tuple(range(len(op.axes))):
            return None
        source, kept = node.inputs[0], node.inputs[0].spec.shape[len(op.axes) :]
        while source in makers and isinstance(makers[source].op, Reshape):
            source = makers[source].inputs[0]
        summed = len(source.spec.shape) - len(kept)
        is_computed = source in makers and isinstance(makers[source].op, Elementwise)
        if source is node.inputs[0] or not is_computed or summed < 1 or source.spec.shape[summed:] != kept:
            return None
        total = Node.of(replace(op, axes=tuple(range(summed))), (source,), node.scope)
        return [total, node._replace(op=Reshape(node.outputs[0].spec.shape), inputs=total.outputs)]

    return graph.rewritten(rewritten)


def numbers_as_data(graph: Graph) -> Graph:
    """Return the graph with a constant for each number, so that another count or rate needs no other kernel."""
    numbers = {
        outputs[0]: np.array(expr.constant_value(op.constant)).astype(op.dtype)
        for op, _, outputs, *_ in graph.nodes
        if isinstance(op, Fill) and not op.shape
    }
    nodes = [node for node in graph.nodes if node.outputs[0] not in numbers]
    return replace(graph, nodes=nodes, constants=graph.constants | numbers) if numbers else graph
