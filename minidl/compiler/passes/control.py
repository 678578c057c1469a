"""Removing work from loops and branches: whatever only their unused outputs need, such as values kept for backward."""

from dataclasses import replace

from minidl.compiler.passes.prune import prune
from minidl.core.subgraph import Control
from minidl.ir.graph import Graph


def trim_control(graph: Graph) -> Graph:
    """Return the graph with each op that holds subgraphs giving only the outputs that are used."""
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
