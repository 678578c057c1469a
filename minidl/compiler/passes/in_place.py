"""The two passes that only plain mode's graphs go through."""

from dataclasses import replace

import numpy as np

from minidl.core.elementwise import Elementwise
from minidl.core.fill import Fill
from minidl.ir import expr
from minidl.ir.graph import Graph, Node
from minidl.ir.scope import Scope


def numbers_as_data(graph: Graph) -> Graph:
    """Return the graph with a constant for each number, so that another count or rate needs no other kernel."""
    nodes, constants = [], dict(graph.constants)
    for node in graph.nodes:
        if isinstance(node.op, Fill) and not node.op.shape:
            constants[node.outputs[0]] = np.array(expr.constant_value(node.op.constant)).astype(node.op.dtype)
        else:
            nodes.append(node)
    return replace(graph, nodes=nodes, constants=constants)


def end_with_writes(graph: Graph) -> Graph:
    """Return the graph with a final node for each write, as `guard_writes` does, but with no status word to look at.

    Fusion runs those nodes last, and batches them. Each names the old value, so that no two count as equal.
    """
    nodes, writes = list(graph.nodes), {}
    for variable, value in graph.writes.items():
        if variable.size:
            take = Elementwise(expr.arg(1, variable.dtype), variable.dtype)
            nodes.append(Node.of(take, (graph.reads[variable], value), Scope()))
            writes[variable] = nodes[-1].outputs[0]
    return replace(graph, nodes=nodes, writes=writes)
