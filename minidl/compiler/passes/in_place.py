"""The passes that only plain mode's graphs go through."""

from dataclasses import replace

import numpy as np

from minidl.compiler.passes.layouts import choose_layouts
from minidl.core.elementwise import Elementwise
from minidl.core.fill import Arange, Fill
from minidl.core.movement import Broadcast, Reshape, Transpose
from minidl.core.reductions import Moments, Reduce
from minidl.ir import expr
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.operation import Operation
from minidl.ir.scope import Scope
from minidl.ops.products import Matmul

# These ask for no order of their own.
_FOLLOWING_OPERANDS = (Elementwise, Reshape, Transpose, Matmul, Reduce, Moments, Broadcast, Fill, Arange)


def numbers_as_data(graph: Graph) -> Graph:
    """Return the graph with a constant for each number, so that another count or rate needs no other kernel."""
    nodes, constants = [], dict(graph.constants)
    for node in graph.nodes:
        if isinstance(node.op, Fill) and not node.op.shape:
            constants[node.outputs[0]] = np.array(expr.constant_value(node.op.constant)).astype(node.op.dtype)
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes, constants=constants) if len(nodes) < len(graph.nodes) else graph


def _is_row_major(graph: Graph) -> bool:
    """Whether all values are row-major, apart from broadcasts and the transposed matrices of products."""
    given = [*graph.inputs, *graph.reads.values(), *graph.constants]
    if any(value.spec.layout != "native" for value in given):
        return False
    readers: dict[Value, tuple[type[Operation], ...]] = {}  # The ops that take each other value as it lies.
    for node in graph.nodes:
        op, result = node.op, node.outputs[0]
        if not isinstance(op, _FOLLOWING_OPERANDS):
            return False
        for value in node.inputs:
            if value in readers and not isinstance(op, readers[value]):
                return False
        if isinstance(op, Transpose | Broadcast | Matmul) and node.problem.outputs != (result.spec,):
            return False  # Since it was traced, a decomposition has given its operand another layout.
        if result.spec.layout == "native":
            continue
        if isinstance(op, Broadcast):
            readers[result] = (Elementwise,)
        elif isinstance(op, Transpose | Matmul) and len(result.spec.shape) == 2:
            readers[result] = (Transpose,) if isinstance(op, Matmul) else (Transpose, Matmul)
        else:
            return False
    return readers.keys().isdisjoint(graph.results)


def lay_out_in_place(graph: Graph) -> Graph:
    """Return the graph with its final layouts, and its inputs as they lie. Most often there is nothing to choose."""
    return graph if _is_row_major(graph) else choose_layouts(graph, moves_inputs=False)


def end_with_writes(graph: Graph) -> Graph:
    """Return the graph with a final node for each write, as `guard_writes` does, but with no status word to look at.

    Fusion runs those nodes last, and batches them. Each names the old value, so that no two count as equal.
    """
    if not graph.writes:
        return graph
    nodes, writes = list(graph.nodes), {}
    for variable, value in graph.writes.items():
        if variable.size:
            take = Elementwise(expr.arg(1, variable.dtype), variable.dtype)
            nodes.append(Node.of(take, (graph.reads[variable], value), Scope()))
            writes[variable] = nodes[-1].outputs[0]
    return replace(graph, nodes=nodes, writes=writes)
