"""Replacing each node that has a decomposition by that decomposition, unless a solver claims the node."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from minidl.compiler.passes.prune import prune
from minidl.core.device import Device
from minidl.core.dispatch import decomposed, is_claimed, untraced
from minidl.core.op import Op
from minidl.core.settings import in_scope
from minidl.core.tensor import Tensor
from minidl.core.trace import Trace, tracing
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope, Settings
from minidl.support.errors import TraceError


def trace_decomposition(problem: Problem, settings: Settings, device: Device) -> Graph:
    """Return the graph of an op's decomposition. Its nodes may have decompositions too."""
    op, specs, trace = problem.op, problem.outputs, Trace()
    assert isinstance(op, Op)
    graph = trace.graph
    graph.inputs = list(map(Value, problem.inputs))
    with untraced(), in_scope(Scope(settings)):
        tracing.set(trace)
        outputs = decomposed(op, [Tensor._traced(trace, value, device) for value in graph.inputs], specs)
        graph.outputs = list(map(trace.value_of, outputs))
    if graph.reads or trace.draws:
        raise TraceError(
            f"the decomposition of {op.name} uses a Variable, a check or random state that is not among its inputs. "
            "Do that in the function that applies the op, and pass the result in."
        )
    return prune(graph)


class _Inliner:
    """Collects a graph's nodes. Equal problems share one trace of their decomposition."""

    def __init__(self, graph: Graph, device: Device, stays_whole: Callable[[Node], bool]) -> None:
        self.device, self.stays_whole = device, stays_whole
        self.nodes: list[Node] = []
        self.constants = dict(graph.constants)
        self.bodies: dict[tuple[Problem, Settings], Graph] = {}

    def add(self, node: Node) -> Sequence[Value]:
        """Add a node or its decomposition, and return the values that stand for its outputs."""
        if not node.op.has_decomposition or self.stays_whole(node):
            self.nodes.append(node)
            return node.outputs
        key = node.problem, node.scope.settings
        if key not in self.bodies:
            self.bodies[key] = trace_decomposition(*key, self.device)
            self.constants |= self.bodies[key].constants
        body = self.bodies[key]
        renamed = dict(zip(body.inputs, node.inputs, strict=True))
        for inner in body.nodes:
            settings = inner.scope.settings
            scope = node.scope if settings == node.scope.settings else node.scope._replace(settings=settings)
            inputs = tuple(map(renamed.get, inner.inputs, inner.inputs))
            copy = Node(inner.op, inputs, tuple([Value(y.spec) for y in inner.outputs]), scope, inner.merged)
            renamed.update(zip(inner.outputs, self.add(copy), strict=True))
        return [renamed.get(value, value) for value in body.outputs]


def decompose(graph: Graph, device: Device, stays_whole: Callable[[Node], bool] | None = None) -> Graph:
    """Return the graph with no decomposable nodes left but those that a solver claims, or that `stays_whole` picks."""

    def claimed(node: Node) -> bool:
        return is_claimed(node.problem.as_taken(), device, node.scope, would_fuse=True)

    graph = prune(graph)
    if not any(node.op.has_decomposition for node in graph.nodes):
        return graph
    inliner, renamed = _Inliner(graph, device, stays_whole or claimed), dict[Value, Value]()
    for node in graph.nodes:
        if not node.op.has_decomposition:
            inliner.nodes.append(node.reading(renamed))
            continue
        with node.scope.locating_errors():
            renamed.update(zip(node.outputs, inliner.add(node.reading(renamed)), strict=True))
    return replace(graph.with_nodes(inliner.nodes, renamed), constants=inliner.constants)
