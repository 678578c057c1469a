"""Keeping what is computed from Variables alone, such as bf16 weights and folded norms, from one call to the next."""

from dataclasses import replace
from enum import IntEnum

from minidl.compiler.passes.commit import storage_roots
from minidl.compiler.passes.prune import prune, rewire
from minidl.core.device import Device
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Transpose
from minidl.core.tensor import Variable
from minidl.ir.graph import Graph, Node, Value


class Origin(IntEnum):
    """What a value is computed from, if that is nothing but Variables. It is the greatest of its operands' origins."""

    NOTHING = 0
    UNWRITTEN_VARIABLES = 1
    WRITTEN_VARIABLES = 2  # The graph writes at least one of them.


def origins(graph: Graph) -> dict[Value, Origin]:
    """Return the origin of each value that depends on nothing but Variables. Products are left to each call."""
    found = {
        value: Origin.WRITTEN_VARIABLES if variable in graph.writes else Origin.UNWRITTEN_VARIABLES
        for variable, value in graph.reads.items()
    }
    for node in graph.nodes:
        if not (node.op.contraction or node.op.collective) and all(value in found for value in node.inputs):
            origin = max((found[value] for value in node.inputs), default=Origin.NOTHING)
            found.update(dict.fromkeys(node.outputs, origin))
    return found


def derived_values(graph: Graph) -> set[Value]:
    """Return the values that depend on Variables, and on nothing else."""
    return {value for value, origin in origins(graph).items() if origin is not Origin.NOTHING}


def constant_values(graph: Graph) -> set[Value]:
    """Return the values that depend on nothing but Variables that the graph does not write."""
    return {value for value, origin in origins(graph).items() if origin is not Origin.WRITTEN_VARIABLES}


def cast_before_transposing(graph: Graph) -> Graph:
    """Return the graph with each cast of a transposed Variable turned into a view of the Variable's cast.

    That has the Variable's own shape, so the kernel that updates the Variable can write it too.
    """
    variables, transposes, nodes = set(graph.reads.values()), dict[Value, Node](), []
    for node in graph.nodes:
        transpose = transposes.get(node.inputs[0]) if len(node.inputs) == 1 else None
        if transpose and node.op == Elementwise.copying(node.inputs[0].spec.dtype, node.outputs[0].spec.dtype):
            nodes.append(Node.of(node.op, transpose.inputs, node.scope))
            node = node._replace(op=transpose.op, inputs=nodes[-1].outputs)
        elif isinstance(node.op, Transpose) and node.inputs[0] in variables:
            transposes[node.outputs[0]] = node
        nodes.append(node)
    return replace(graph, nodes=nodes)


def keep_derived(graph: Graph, device: Device) -> tuple[Graph, Graph]:
    """The graph, reading its products' derived operands from Variables of its own; and the graph that fills those.

    A graph that writes their sources refreshes them too, which fusion makes part of the same pass over the weights.
    """
    origin = origins(graph)
    computed = {node.outputs[0] for node in graph.nodes if len(node.outputs) == 1 and not node.is_view}
    roots = storage_roots(graph)
    operands = dict.fromkeys(roots.get(x, x) for node in graph.nodes if node.op.contraction for x in node.inputs)
    kept = {
        value: Variable._zeros(value.spec, device)
        for value in operands
        if value in computed and origin.get(value, Origin.NOTHING) is not Origin.NOTHING and value.spec.size
    }
    filling = prune(Graph(graph.nodes, reads=graph.reads, writes={kept[value]: value for value in kept}))
    reads = {variable: Value(variable._spec) for variable in kept.values()}
    filling.reads |= {variable: Value(variable._spec) for variable in kept.values()}
    graph = rewire(graph, lambda node: (reads[kept[node.outputs[0]]],) if node.outputs[0] in kept else None)

    newer = {graph.reads[variable]: value for variable, value in graph.writes.items()}
    refresh: list[Node] = []
    for node in filling.nodes:
        refresh.append(Node.of(node.op, tuple(newer.get(value, value) for value in node.inputs), node.scope))
        newer.update(zip(node.outputs, refresh[-1].outputs, strict=True))
    stale = {kept[value]: newer[value] for value in kept if origin[value] is Origin.WRITTEN_VARIABLES}
    graph = replace(graph, nodes=graph.nodes + refresh, reads=graph.reads | reads, writes=graph.writes | stale)
    return prune(graph), filling
