"""Removing work: nodes that nothing needs, and nodes that repeat an earlier one."""

from collections.abc import Callable, Hashable
from dataclasses import replace

import numpy as np

from minidl.codegen.fused import Joined
from minidl.core.movement import Reshape
from minidl.core.subgraph import Control
from minidl.ir.graph import Graph, Node, Value, needed_for

SMALL_CONSTANT = 2**16  # Elements.


def prune(graph: Graph) -> Graph:
    """Return the graph without what its results do not need."""
    live, needed = needed_for(graph.results, graph.nodes)
    constants = {value: constant for value, constant in graph.constants.items() if value in needed}
    reads = {variable: value for variable, value in graph.reads.items() if value in needed or variable in graph.writes}
    return Graph(live, graph.inputs, graph.outputs, constants, reads, graph.writes, graph.status_word)


def rewire(graph: Graph, equivalent: Callable[[Node], tuple[Value, ...] | None]) -> Graph:
    """Drop each node for which `equivalent` names earlier values, and use those in place of its outputs."""
    renamed: dict[Value, Value] = {}
    nodes = []
    for node in graph.nodes:
        node = node.reading(renamed)
        if (earlier := equivalent(node)) is None:
            nodes.append(node)
        else:
            renamed.update(zip(node.outputs, earlier, strict=True))
    return graph.with_nodes(nodes, renamed)


def deduplicate(graph: Graph) -> Graph:
    """Return the graph with each value computed once. Ops are pure, random ones too, so equal calls are equal."""
    seen: dict[Hashable, tuple[Value, ...]] = {}
    sources: dict[Value, Value] = {}  # What each reshaped value was before any reshape.
    # A node that writes into a concatenation's buffer cannot leave that to an equal one.
    parts = {part for node in graph.nodes if isinstance(node.op, Joined) for part in node.inputs}

    def equivalent(node: Node) -> tuple[Value, ...] | None:
        if parts and not parts.isdisjoint(node.outputs):
            return None
        if isinstance(node.op, Reshape):
            source = sources[node.outputs[0]] = sources.get(node.inputs[0], node.inputs[0])
            if node.inputs[0].spec.shape == node.op.shape:
                return node.inputs
            if source.spec == node.outputs[0].spec:
                return (source,)
        follows_settings = node.op.contraction or node.op.has_decomposition
        key = (node.op, node.inputs, (node.scope.settings, id(node.scope.log)) if follows_settings else None)
        earlier = seen.setdefault(key, node.outputs)
        return None if earlier is node.outputs else earlier

    return rewire(_with_equal_constants_merged(graph), equivalent)


def _with_equal_constants_merged(graph: Graph) -> Graph:
    """Return the graph with one of each small array, such as the positions that every layer of a model makes anew."""
    first: dict[Hashable, Value] = {}
    renamed = {
        value: first.setdefault((value.spec, constant.tobytes()), value)
        for value, constant in graph.constants.items()
        if isinstance(constant, np.ndarray) and constant.size <= SMALL_CONSTANT
    }
    return graph.with_nodes((node.reading(renamed) for node in graph.nodes), renamed) if renamed else graph


def trim_control(graph: Graph) -> Graph:
    """Return the graph with each op that holds subgraphs giving only the outputs that are used.

    A loop has further outputs for what backward might want. The work that only those need goes with them.
    """
    if not any(isinstance(node.op, Control) for node in graph.nodes):
        return graph
    needed, nodes = set(graph.results), []
    for node in reversed(graph.nodes):
        if not (used := [position for position, y in enumerate(node.outputs) if y in needed]):
            continue
        if isinstance(node.op, Control):
            op, inputs, outputs = node.op.trimmed(used)
            node = node._replace(
                op=op, inputs=tuple(node.inputs[n] for n in inputs), outputs=tuple(node.outputs[n] for n in outputs)
            )
        needed.update(node.inputs)
        nodes.append(node)
    return prune(replace(graph, nodes=nodes[::-1]))
