"""Keeping what is computed from Variables alone, such as bf16 weights and folded norms, from one call to the next."""

from collections.abc import Hashable
from dataclasses import replace
from enum import IntEnum
from weakref import WeakValueDictionary

from minidl.compiler.aliasing import storage_roots
from minidl.compiler.passes.prune import prune, rewire
from minidl.ir.graph import Graph, Node, Value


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


class Derived:
    """A value that is computed from Variables alone, and kept between calls. A graph has it in a Variable's place.

    The same ops on the same Variables give the very same object in every trace, so programs can share its buffer.
    """

    __slots__ = ("__weakref__",)


_known: WeakValueDictionary[Hashable, Derived] = WeakValueDictionary()


def _identities(graph: Graph) -> dict[Value, Derived]:
    """Return the Derived of each value of a graph that reads only Variables."""
    found = {value: _known.setdefault((variable._id, value.spec), Derived()) for variable, value in graph.reads.items()}
    for node in graph.nodes:
        call = node.op, *map(found.__getitem__, node.inputs)
        found |= {y: _known.setdefault((call, position), Derived()) for position, y in enumerate(node.outputs)}
    return found


def keep_derived(graph: Graph) -> tuple[Graph, Graph]:
    """Return the graph with its products' derived operands read as Variables are, and the graph that fills those.

    A graph that writes their sources refreshes them too, which fusion makes part of the same pass over the weights.
    """
    dependence, roots = dependences(graph), storage_roots(graph)
    computed = {node.outputs[0] for node in graph.nodes if len(node.outputs) == 1 and not node.is_view}
    operands = dict.fromkeys(roots.get(x, x) for node in graph.nodes if node.op.contraction for x in node.inputs)
    kept = [x for x in operands if x in computed and x.size and dependence.get(x) not in (None, Dependence.NOTHING)]
    identities = _identities(sources := prune(Graph(graph.nodes, outputs=kept, reads=graph.reads)))
    stores = {identities[value]: value for value in kept}
    reads = {derived: Value(value.spec) for derived, value in stores.items()}
    filling = prune(Graph(sources.nodes, reads=sources.reads | reads, writes=stores))
    loaded = {value: (reads[identities[value]],) for value in kept}
    graph = rewire(graph, lambda node: loaded.get(node.outputs[0]))

    newer = {graph.reads[variable]: value for variable, value in graph.writes.items()}
    refresh: list[Node] = []
    for node in filling.nodes:
        refresh.append(Node.of(node.op, node.reading(newer).inputs, node.scope))
        newer.update(zip(node.outputs, refresh[-1].outputs, strict=True))
    stale = {derived: newer[x] for derived, x in stores.items() if dependence[x] is Dependence.WRITTEN_VARIABLES}
    graph = replace(graph, nodes=graph.nodes + refresh, reads=graph.reads | reads, writes=graph.writes | stale)
    return prune(graph), filling
