"""Computing a product inside the fused kernel that first reads it, where memory and not arithmetic is its limit."""

from dataclasses import replace

from minidl.codegen.fused import Fused, ProductNest
from minidl.codegen.nest import nest_of
from minidl.core.device import Device, offered_choice
from minidl.ir.graph import Graph, Node
from minidl.ops.convolution import ConvBackwardData, ConvForward
from minidl.ops.products import Matmul

_CORES = (Matmul, ConvForward, ConvBackwardData)


def _with_product(kernel: Node, product: Node, stored: bool) -> Node:
    """Return the kernel with a product in it. The products' scopes come first among those that it stands for."""
    op = kernel.op if isinstance(kernel.op, ProductNest) else ProductNest(Fused.of(kernel.problem))
    (a, b), slot, count = product.inputs, kernel.inputs.index(product.outputs[0]), len(op.cores)
    return kernel._replace(
        op=op.computing(slot, product.op, kernel.problem.inputs, stored),
        inputs=(*kernel.inputs[:slot], a, *kernel.inputs[slot + 1 :], b),
        outputs=kernel.outputs + product.outputs * stored,
        merged=(*kernel.scopes[:count], product.scope, *kernel.scopes[count:]),
    )


def _is_offered(kernel: Node, device: Device) -> bool:
    """Whether the device has a solver for a ProductNest, within the workspace limit of each of its products."""
    assert isinstance(kernel.op, ProductNest)
    if (choice := offered_choice(device, kernel.problem, kernel.scope)) is None:
        return False
    limits = (scope.settings.limit for scope in kernel.scopes[: len(kernel.op.cores)])
    return all(limit is None or choice.workspace_bytes <= limit for limit in limits)


def absorb_products(graph: Graph, device: Device) -> Graph:
    """Return the fused graph with a ProductNest wherever the device offers one."""
    if not device.supports(ProductNest):
        return graph
    nodes, users, results = dict(enumerate(graph.nodes)), graph.users(), set(graph.results)
    products = [n for n, node in nodes.items() if isinstance(node.op, _CORES) and not node.scope.engine]
    for position in sorted(products, key=lambda n: nodes[n].problem.operations):
        (result,) = nodes[position].outputs
        first, *others = users[result] or [position]
        reader, stored = graph.nodes[first], bool(others) or result in results
        if not isinstance(reader.op, Fused) or (stored and nest_of(reader.problem).shape != result.spec.shape):
            continue
        kernel = _with_product(nodes[first], nodes[position], stored)
        if _is_offered(kernel, device):
            nodes[first] = kernel
            del nodes[position]
    return replace(graph, nodes=list(nodes.values()))
