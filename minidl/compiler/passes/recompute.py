"""Trading a little time for memory: an activation is computed again in backward instead of being held until then."""

import itertools
from dataclasses import replace

from minidl.codegen.fused import Fused
from minidl.ir.graph import Graph, Node, Value

LARGE_STEP = 4 * 2**30  # bytes held at the peak; below this, memory is seldom what limits a user
TRAFFIC_BUDGET = 0.01  # of the bytes that the step moves


def _moved(node: Node) -> int:
    return sum(value.spec.nbytes for value in {*node.inputs, *node.outputs})


def recompute(graph: Graph) -> Graph:
    """It takes values that idle across the peak and whose operands outlive them anyway, the longest idle first."""
    uses: dict[Value, list[int]] = {value: [n] for n, node in enumerate(graph.nodes) for value in node.outputs}
    for n, node in enumerate(graph.nodes):
        for value in node.inputs:
            uses.get(value, []).append(n)
    change = [0] * (len(graph.nodes) + 1)
    for value, times in uses.items():
        change[times[0]] += value.spec.nbytes
        change[times[-1] + 1] -= value.spec.nbytes
    held = list(itertools.accumulate(change))
    peak = held.index(max(held))
    if held[peak] < LARGE_STEP:
        return graph

    budget, results = TRAFFIC_BUDGET * sum(map(_moved, graph.nodes)), set(graph.results)
    again: dict[int, list[Node]] = {}  # by the position of the first later user
    renamed: dict[Value, Value] = {}
    for node in graph.nodes[:peak]:
        value = node.outputs[0]
        later = [n for n in uses[value] if n > peak]
        if (
            not isinstance(node.op, Fused)
            or len(node.outputs) > 1
            or value in results
            or peak in uses[value]
            or not later
        ):
            continue
        alive = all(x not in renamed and (x not in uses or uses[x][-1] >= later[0]) for x in node.inputs)
        if alive and _moved(node) <= min(budget, 2.1 * value.spec.nbytes):  # one operand of its own size
            budget -= _moved(node)
            renamed[value] = Value(value.spec)
            again.setdefault(later[0], []).append(node._replace(outputs=(renamed[value],)))
    nodes = graph.nodes[: peak + 1]
    for n, node in enumerate(graph.nodes[peak + 1 :], peak + 1):
        nodes += [*again.get(n, ()), node._replace(inputs=tuple(renamed.get(x, x) for x in node.inputs))]
    return replace(graph, nodes=nodes)
