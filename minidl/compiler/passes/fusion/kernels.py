"""From the roots to fused nodes, in an order in which they can run."""

import heapq
import math
from collections import defaultdict
from collections.abc import Collection, Hashable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from minidl.codegen.fused import Batch, Fused, Member
from minidl.codegen.nest import REDUCTIONS, flat_signature
from minidl.compiler.passes.fusion.dataflow import LAST, Dataflow
from minidl.compiler.passes.fusion.masks import separate_masks
from minidl.compiler.passes.fusion.storage import choose_stored, packs_as_bits
from minidl.compiler.passes.prune import prune, share
from minidl.core.device import Device
from minidl.ir.graph import Graph, Node, Value

MOST_ROOTS, MOST_REDUCTIONS, MOST_LOADS = 8, 4, 64  # of one kernel, which must fit a thread's registers
BATCH_POINTERS = 2000  # a kernel's arguments must fit in 32 KiB


class _Launch(NamedTuple):
    """A node, and what decides its place among those that are ready."""

    node: Node
    level: int
    position: int

    @property
    def priority(self) -> tuple[int, int]:
        """The traced order, which frees memory early. Among the writes the small ones, which others read, are last."""
        if self.level < LAST:
            return 0, self.position
        return 1, -max(value.spec.size for value in self.node.outputs)


def fuse(graph: Graph, device: Device) -> Graph:
    graph = share(separate_masks(graph))
    word = graph.status_word
    flow = Dataflow(graph, last={value for variable, value in graph.writes.items() if variable is not word})
    others = [n for n in range(len(flow.nodes)) if n not in flow.elements and n not in flow.reductions]
    required = [*graph.results, *(value for n in others for value in flow.nodes[n].inputs)]
    required += [x for node in flow.nodes for x in _needed_in_memory(node)]
    stored = choose_stored(flow, required)
    levels, exposed = flow.levels(stored), {flow.source(value) for value in required}
    bits = {
        value: Value(value.spec._replace(bits=True))
        for n in stored - exposed
        for value in flow.nodes[n].outputs
        if packs_as_bits(value.spec)
    }
    used = {*graph.results, *(value for node in flow.nodes for value in node.inputs)}
    kernels = [
        _Launch(_fused_node(flow, roots, stored, used, bits), level, roots[0])
        for (_, level), ready in flow.slots({*stored, *flow.reductions}, levels).items()
        for related in _related(flow, ready, stored)
        for roots in _fitting(flow, related, stored)
    ]
    views = [n for n in flow.views if flow.source(flow.nodes[n].outputs[0]) in exposed]
    kept = [_Launch(flow.nodes[n], 0, n) for n in (*others, *views)]
    return prune(replace(graph, nodes=_in_order([*kept, *_batched(kernels)])))


def _needed_in_memory(node: Node) -> list[Value]:
    specs = node.problem.inputs
    return [value for position, value in enumerate(node.inputs) if node.op.needs_in_memory(position, *specs)]


def _related(flow: Dataflow, roots: Sequence[int], stored: Collection[int]) -> list[list[int]]:
    """Roots grouped so that no two groups touch the same value of the loop's size."""
    size = math.prod(flow.shape(roots[0]))
    leader = {root: root for root in roots}
    first_to_touch: dict[Value, int] = {}

    def find(root: int) -> int:
        while leader[root] != root:
            leader[root] = root = leader[leader[root]]
        return root

    for root in roots:
        computed, loaded = flow.reach([root], stored)
        for value in (*loaded, *(value for n in computed for value in flow.nodes[n].outputs)):
            if value.spec.size >= size:
                leader[find(root)] = find(first_to_touch.setdefault(value, root))
    groups: dict[int, list[int]] = defaultdict(list)
    for root in roots:
        groups[find(root)].append(root)
    return list(groups.values())


def _fitting(flow: Dataflow, roots: Sequence[int], stored: Collection[int]) -> Iterator[list[int]]:
    """Runs of roots that fit one kernel. They stay in order, so a later kernel can load what an earlier one stores."""

    def fits(run: list[int]) -> bool:
        axes = [op.axes for n in run if isinstance(op := flow.nodes[n].op, REDUCTIONS)]
        few = len(run) <= MOST_ROOTS and len(axes) <= MOST_REDUCTIONS and len(set(axes)) <= 1
        return few and len(flow.reach(run, stored).loaded) <= MOST_LOADS

    run = [roots[0]]
    for root in roots[1:]:
        if not fits([*run, root]):
            yield run
            run = []
        run.append(root)
    yield run


def _fused_node(
    flow: Dataflow, roots: Sequence[int], stored: Collection[int], used: Collection[Value], bits: dict[Value, Value]
) -> Node:
    computed, loaded = flow.reach(roots, stored)
    nodes = [flow.nodes[n] for n in sorted(computed)]
    inputs = list(dict.fromkeys(value for node in nodes for value in node.inputs if value in loaded))
    outputs = [y for n in roots for y in flow.nodes[n].outputs if y in used or n in flow.reductions]
    numbers = {value: n for n, value in enumerate([*inputs, *(value for node in nodes for value in node.outputs)])}
    members = tuple(Member(node.op, tuple(numbers[value] for value in node.inputs)) for node in nodes)
    op = Fused(members, tuple(numbers[y] for y in outputs), frozenset(numbers[y] for y in outputs if y in bits))
    sources, results = (tuple(bits.get(value, value) for value in values) for values in (inputs, outputs))
    scopes = tuple(node.scope for node in nodes if node.inputs)
    return Node(op, sources, results, flow.nodes[roots[0]].scope, scopes)


def _batched(kernels: Sequence[_Launch]) -> Iterator[_Launch]:
    """Kernels that do the same to different tensors at the start or the end, such as an optimiser's, share a launch.

    One that loads what another of its level stores is left alone, so that the members of a batch are independent.
    """
    made_at = {value: kernel.level for kernel in kernels for value in kernel.node.outputs}
    alike: dict[Hashable, list[_Launch]] = defaultdict(list)
    for number, kernel in enumerate(kernels):
        independent = all(made_at.get(value) != kernel.level for value in kernel.node.inputs)
        signature = flat_signature(kernel.node.problem) if independent and not 1 < kernel.level < LAST else None
        alike[number if signature is None else (kernel.level, signature)].append(kernel)
    for group in alike.values():
        most = max(BATCH_POINTERS // (len(group[0].node.inputs) + len(group[0].node.outputs) + 2), 1)
        for start in range(0, len(group), most):
            nodes = [kernel.node for kernel in group[start : start + most]]
            inputs, outputs = (tuple(v for node in nodes for v in getattr(node, f)) for f in ("inputs", "outputs"))
            scopes = tuple(scope for node in nodes for scope in node.merged)
            batch = Node(Batch(tuple(node.problem for node in nodes)), inputs, outputs, nodes[0].scope, scopes)
            yield group[start]._replace(node=batch) if len(nodes) > 1 else group[start]


def _in_order(launches: Sequence[_Launch]) -> list[Node]:
    maker = {value: n for n, launch in enumerate(launches) for value in launch.node.outputs}
    waiting = [{maker[value] for value in launch.node.inputs if value in maker} for launch in launches]
    followers: dict[int, list[int]] = defaultdict(list)
    for n, earlier in enumerate(waiting):
        for other in earlier:
            followers[other].append(n)
    ready = sorted((launch.priority, n) for n, launch in enumerate(launches) if not waiting[n])
    ordered = []
    while ready:
        _, n = heapq.heappop(ready)
        ordered.append(launches[n].node)
        for follower in followers[n]:
            waiting[follower].remove(n)
            if not waiting[follower]:
                heapq.heappush(ready, (launches[follower].priority, follower))
    assert len(ordered) == len(launches), "fusion made a cycle"
    return ordered
