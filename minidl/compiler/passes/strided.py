"""The data gradient of a strided 1×1 convolution is mostly zeros, which fusion can supply without storing them."""

from dataclasses import replace

from minidl.core.movement import Unslice
from minidl.ir.graph import Graph, Node
from minidl.ops.convolution import ConvBackwardData, Geometry


def _without_stride(node: Node) -> list[Node]:
    op = node.op
    if not isinstance(op, ConvBackwardData) or max(node.inputs[1].spec.shape[2:]) > 1:
        return [node]
    plain = Geometry.plain(op.geometry.rank, op.geometry.groups)
    if op.geometry.stride == plain.stride or op.geometry.padding != plain.padding:
        return [node]
    ranges = tuple(range(0, size, step) for size, step in zip(op.input_shape, (1, 1, *op.geometry.stride), strict=True))
    dense = ConvBackwardData(plain, tuple(map(len, ranges)))
    product = Node.of(dense, node.inputs, node.scope)
    return [product, node._replace(op=Unslice(ranges, op.input_shape), inputs=product.outputs)]


def skip_strided_zeros(graph: Graph) -> Graph:
    """Return the graph with each such gradient as that of a dense convolution, spread out by an `Unslice`."""
    return replace(graph, nodes=[new for node in graph.nodes for new in _without_stride(node)])
