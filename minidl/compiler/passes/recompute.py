"""Trading a little time for memory: an activation is computed again in backward instead of being held until then."""

import itertools
from dataclasses import replace

from minidl.codegen.fused import Fused
from minidl.ir.graph import Graph, Node, Value

LARGE_STEP = 4 * 2**30  # Bytes held at the peak. Below this, memory is seldom what limits a user.
TRAFFIC_BUDGET = 0.01  # A step may move this much more, as a fraction of its bytes.


def _moved(node: Node) -> int:
    return sum(value.spec.distinct_bytes for value in {*node.inputs, *node.outputs})


def recompute(graph: Graph) -> Graph:
    """Return the graph with some values computed again after the peak of memory, the longest idle first.

    Only a value whose operands outlive it anyway is taken.
    """
    users = graph.users()
    uses = {value: [n, *users[value]] for n, node in enumerate(graph.nodes) for value in node.outputs}
    change = [0] * (len(graph.nodes) + 1)
    for value, times in uses.items():
        change[times[0]] += value.spec.distinct_bytes
        change[times[-1] + 1] -= value.spec.distinct_bytes
    held = list(itertools.accumulate(change))
    peak = held.index(max(held))
    if held[peak] < LARGE_STEP:
        return graph

    budget, results = TRAFFIC_BUDGET * sum(map(_moved, graph.nodes)), set(graph.results)
    again: dict[int, list[Node]] = {}  # Keyed by the position of the first later user.
    renamed: dict[Value, Value] = {}
    for node in graph.nodes[:peak]:
        value = node.outputs[0]
        later = [n for n in uses[value] if n > peak]
        idles_across_peak = bool(later) and peak not in uses[value] and value not in results
        if not (idles_across_peak and isinstance(node.op, Fused) and len(node.outputs) == 1):
            continue
        alive = all(x not in renamed and (x not in uses or uses[x][-1] >= later[0]) for x in node.inputs)
        if alive and _moved(node) <= min(
            budget, 2.1 * value.spec.distinct_bytes
        ):  # That allows one operand of its own size.
            budget -= _moved(node)
            renamed[value] = Value(value.spec)
            again.setdefault(later[0], []).append(node._replace(outputs=(renamed[value],)))
    nodes = graph.nodes[: peak + 1]
    for n, node in enumerate(graph.nodes[peak + 1 :], peak + 1):
        nodes += [*again.get(n, ()), node.reading(renamed)]
    return replace(graph, nodes=nodes)
