"""Starting each sum over ranks as soon as its operands exist, so that it overlaps with the rest of backward."""

from dataclasses import replace

from minidl.ir.graph import Graph, Value


def hoist_collectives(graph: Graph) -> Graph:
    """Return the graph with each collective as early as can be, with the light work that prepares its operands."""
    if not any(node.op.collective for node in graph.nodes):
        return graph
    moving, users = set[int](), graph.users()
    for n, node in reversed(list(enumerate(graph.nodes))):
        followers = {user for value in node.outputs for user in users[value]}
        if node.op.collective or (not node.op.contraction and followers and followers <= moving):
            moving.add(n)
    ready, places = dict[Value, int](), []
    for n, node in enumerate(graph.nodes):
        places.append(max((ready.get(value, 0) for value in node.inputs), default=0) if n in moving else n)
        ready.update(dict.fromkeys(node.outputs, places[-1]))
    return replace(graph, nodes=[graph.nodes[n] for n in sorted(range(len(places)), key=places.__getitem__)])
