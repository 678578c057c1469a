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
from minidl.ir.spec import Spec


class Dependence(IntEnum):
    """Which Variables a value is computed from, if from nothing else. It is the greatest of its operands'."""

    NOTHING = 0
    UNWRITTEN_VARIABLES = 1
    WRITTEN_VARIABLES = 2  # The graph writes at least one of them.


def dependences(graph: Graph) -> dict[Value, Dependence]:
    """Return the Dependence of each value that is computed from Variables alone. Products are left to each call."""
    found = {
        value: Dependence.WRITTEN_VARIABLES if variable in graph.writes else Dependence.UNWRITTEN_VARIABLES
        for variable, value in graph.reads.items()
    }
    for node in graph.nodes:
        if not (node.op.contraction or node.op.collective) and all(value in found for value in node.inputs):
            dependence = max((found[value] for value in node.inputs), default=Dependence.NOTHING)
            found.update(dict.fromkeys(node.outputs, dependence))
    return found


def constant_values(graph: Graph) -> set[Value]:
    """Return the values that depend on nothing but Variables that the graph does not write."""
    return {value for value, dependence in dependences(graph).items() if dependence is not Dependence.WRITTEN_VARIABLES}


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


def _without_buffer(spec: Spec, device: Device) -> Variable:
    """Return a Variable that gets its memory only when a Program is made."""
    variable = Variable._zeros(Spec((0,), spec.dtype), device)
    variable._spec, variable._buffer = spec, None
    return variable


def keep_derived(graph: Graph, device: Device) -> tuple[Graph, Graph]:
    """Return the graph with its products' derived operands read from new Variables, and the graph that fills those.

    A graph that writes their sources refreshes them too, which fusion makes part of the same pass over the weights.
    """
    dependence = dependences(graph)
    computed = {node.outputs[0] for node in graph.nodes if len(node.outputs) == 1 and not node.is_view}
    roots = storage_roots(graph)
    operands = dict.fromkeys(roots.get(x, x) for node in graph.nodes if node.op.contraction for x in node.inputs)
    stores = {
        value: _without_buffer(value.spec, device)
        for value in operands
        if value in computed and dependence.get(value, Dependence.NOTHING) is not Dependence.NOTHING and value.spec.size
    }
    filling = prune(Graph(graph.nodes, reads=graph.reads, writes={stores[value]: value for value in stores}))
    reads = {variable: Value(variable._spec) for variable in stores.values()}
    filling.reads |= {variable: Value(variable._spec) for variable in stores.values()}
    graph = rewire(graph, lambda node: (reads[stores[node.outputs[0]]],) if node.outputs[0] in stores else None)

    newer = {graph.reads[variable]: value for variable, value in graph.writes.items()}
    refresh: list[Node] = []
    for node in filling.nodes:
        refresh.append(Node.of(node.op, tuple(newer.get(value, value) for value in node.inputs), node.scope))
        newer.update(zip(node.outputs, refresh[-1].outputs, strict=True))
    stale = {stores[value]: newer[value] for value in stores if dependence[value] is Dependence.WRITTEN_VARIABLES}
    graph = replace(graph, nodes=graph.nodes + refresh, reads=graph.reads | reads, writes=graph.writes | stale)
    return prune(graph), filling
