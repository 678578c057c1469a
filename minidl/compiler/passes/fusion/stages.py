"""Staged kernels: a reduction, together with the roots that use its result along the same rows.

Each root starts as a group of its own. In running order, a root joins the groups whose reductions it reads, wherever
the merged subgraph can run row by row. A group then takes in the roots that feed it or share its operands.
"""

from __future__ import annotations

import math
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from minidl.codegen.fused import REDUCTIONS
from minidl.codegen.stages import staging_among
from minidl.compiler.passes.fusion.dataflow import Dataflow
from minidl.compiler.passes.fusion.grouping import MOST_LOADS, related_roots
from minidl.compiler.passes.ordering import Pending, in_running_order
from minidl.compiler.passes.prune import prune
from minidl.ir.graph import Node, Value

MOST_ROOTS, MOST_REDUCTIONS, MOST_MEMBERS = 16, 8, 192  # A staged kernel holds its values for a whole row.
LARGE_LOOP = 2**24  # Elements.
MOST_READERS = 256  # Each merge looks at them all, and one launch less hardly matters among so many.

# One task or block works alone on a staged row, so a long one pays only where there are many to keep the others busy.
LONG_ROW, LONGEST_ROW, MANY_ROWS = 2**16, 2**19, 128  # These are for rows that are one run of memory.
SHORT_ROW, LONGEST_STRIDED_ROW = 2**10, 2**11  # On an H100, strided rows of 4,096 are quicker in separate launches.


def with_staged_kernels(flow: Dataflow, stored: set[int], large_first: bool) -> tuple[Dataflow, set[int]]:
    """Return the graph with a fused node for each staged kernel, and the nodes that are still to be materialised.

    A small kernel may take work from both before and after a large one, as a loss's count and its mean do. The large
    one then has to stay two launches. `large_first` forms the large kernels first, which suits a device that lets such
    a kernel write over its operand: elsewhere it would hold its operand and its result at the same time.
    """
    for smallest in (LARGE_LOOP, 0) if large_first else (0,):
        reductions = {n for n in flow.reductions if math.prod(flow.shape(n)) >= smallest and _stages_pay(flow, n)}
        flow, stored = _with_stages_of(flow, stored, reductions)
    return flow, stored


def _with_stages_of(flow: Dataflow, stored: set[int], reductions: set[int]) -> tuple[Dataflow, set[int]]:
    kernels = _Groups(flow, stored, reductions).staged_kernels() if reductions else {}
    if not kernels:
        return flow, stored
    replaced = {n for roots in kernels for n in roots}
    pending = [Pending(node, n) for n, node in enumerate(flow.nodes) if n not in replaced]
    pending += [Pending(node, min(roots)) for roots, node in kernels.items()]
    staged = Dataflow(prune(replace(flow.graph, nodes=in_running_order(pending))))
    values = (flow.nodes[n].outputs[0] for n in stored - replaced)
    return staged, {staged.maker[value] for value in values if value in staged.maker}


def _stages_pay(flow: Dataflow, reduction: int) -> bool:
    """Return whether a reduction's rows are short enough, for their number, not to be split among tasks."""
    node = flow.nodes[reduction]
    rows = node.outputs[0].spec.size
    length = node.inputs[0].spec.size // rows
    assert isinstance(node.op, REDUCTIONS)
    is_reduced = [axis in node.op.axes for axis in flow.loop(reduction)[1]]  # The innermost axis comes last.
    if length == 1:
        return False
    if is_reduced == sorted(is_reduced):
        return length <= (LONGEST_ROW if rows >= MANY_ROWS else LONG_ROW)
    # Where neighbours in memory are in different rows, a task takes several rows, and so there are fewer tasks.
    has_enough_tasks = is_reduced[-1] or rows >= length
    return length <= (LONGEST_STRIDED_ROW if has_enough_tasks else SHORT_ROW)


@dataclass(eq=False)
class _Group:
    """Nodes that run as one launch. Its `time` is after that of every group that it reads, so there is no cycle."""

    roots: list[int]
    time: float
    loaded: set[Value]
    readers: list[int] = field(default_factory=list)  # The roots and unfused nodes, so far, that load its values.


class _Groups:
    """The groups of one graph, as they are merged."""

    def __init__(self, flow: Dataflow, stored: set[int], reductions: set[int]) -> None:
        self.flow, self.stored, self.reductions = flow, stored, reductions
        self.levels, self.writes = flow.levels(stored), set(flow.graph.writes.values())
        self.group_of: dict[int, _Group] = {}
        self.loads: dict[int, set[Value]] = {}

    def staged_kernels(self) -> dict[tuple[int, ...], Node]:
        """Return the fused node of each staged kernel, by its roots."""
        flow = self.flow
        for n in sorted({*self.stored, *flow.reductions, *flow.unfused}):
            self._add(n)
        related = {n: roots for roots in related_roots(flow, self.stored, self.levels) for n in roots}
        for n in sorted(self.reductions):
            if self._is_staged(self.group_of[n]):
                self._take_in_neighbours(n, related[n])
        groups = dict.fromkeys(self.group_of[n] for n in sorted(self.reductions))
        worthwhile = [group for group in groups if self._is_staged(group) and self._gains(group, related)]
        results = set(map(flow.base, flow.graph.results))
        kernels = {}
        for group in worthwhile:
            outside = (n for n in set(group.readers) if self.group_of[n] is not group)
            wanted = {value for n in outside for value in self.loads[n]}
            wanted.update(value for n in group.roots for value in flow.nodes[n].outputs if value in results)
            kernels[tuple(group.roots)] = flow.fused_node(group.roots, self.stored, wanted, whole_reductions=False)
        return kernels

    def _add(self, n: int) -> None:
        """Give a node a group, and merge that with the groups of reductions that it reads, the latest first."""
        flow, fusable = self.flow, n in self.stored or n in self.flow.reductions
        loaded = flow.reach([n], self.stored).loaded if fusable else flow.nodes[n].inputs
        self.loads[n] = {value for value in map(flow.base, loaded) if value in flow.maker}
        producers = self._producers(self.loads[n])
        self.group_of[n] = _Group([n], 1 + max((group.time for group in producers), default=0), self.loads[n])
        for group in producers:
            group.readers.append(n)
        if self._may_join(n):
            for group in sorted(producers, key=lambda group: (-group.time, group.roots[0])):
                if not self.reductions.isdisjoint(group.roots):
                    self._merge(self.group_of[n], group)

    def _producers(self, loaded: Iterable[Value]) -> set[_Group]:
        return {self.group_of[self.flow.maker[value]] for value in loaded}

    def _may_join(self, n: int) -> bool:
        """Return whether a node may be staged. A write to a Variable may not, as it could then not be in place."""
        is_write = not self.writes.isdisjoint(self.flow.nodes[n].outputs)
        return (n in self.stored or n in self.reductions) and not is_write

    def _take_in_neighbours(self, reduction: int, related: list[int]) -> None:
        """Merge into a reduction's group the roots that share its operands, and those that make its operands."""
        size = math.prod(self.flow.shape(reduction))
        makers = [self.flow.maker[value] for value in self.loads[reduction] if value.spec.size == size]
        near = related if len(related) <= 4 * MOST_ROOTS else []
        for n in sorted({*near, *makers}, reverse=True):
            if self._may_join(n) and self.group_of[n] is not self.group_of[reduction]:
                self._merge(self.group_of[reduction], self.group_of[n])

    def _merge(self, a: _Group, b: _Group) -> None:
        """Make two groups one, unless that is too large, could make a cycle, or cannot run row by row."""
        flow, roots = self.flow, sorted({*a.roots, *b.roots})
        if len(roots) > MOST_ROOTS or len(self.reductions.intersection(roots)) > MOST_REDUCTIONS:
            return
        if len(a.readers) + len(b.readers) > MOST_READERS:
            return
        loaded = {value for value in a.loaded | b.loaded if flow.maker[value] not in roots}
        readers = [n for n in {*a.readers, *b.readers} if n not in roots]
        after = max((group.time for group in self._producers(loaded)), default=0)
        before = min((self.group_of[n].time for n in readers), default=math.inf)
        time = min(after + 1, (after + before) / 2)
        if not after < time < before:
            return
        computed, operands = flow.reach(roots, self.stored)
        if len(operands) > MOST_LOADS or flow.code_size(computed) > MOST_MEMBERS:
            return
        members = [flow.nodes[n][:3] for n in sorted(computed)]
        made = [value for _, _, outputs in members for value in outputs]
        shapes = {value: value.spec.shape for value in (*operands, *made)}
        if staging_among(members, shapes, [value for n in roots for value in flow.nodes[n].outputs]) is not None:
            self.group_of.update(dict.fromkeys(roots, _Group(roots, time, loaded, readers)))

    def _is_staged(self, group: _Group) -> bool:
        totals = {value for n in group.roots if n in self.reductions for value in self.flow.nodes[n].outputs}
        return any(not totals.isdisjoint(self.loads[n]) for n in group.roots)

    def _gains(self, group: _Group, related: dict[int, list[int]]) -> bool:
        """Return whether a group saves a pass over its rows or, like a mean, a launch without parting related roots."""
        flow, reductions = self.flow, self.reductions.intersection(group.roots)
        size = math.prod(flow.shape(min(reductions)))
        passes = {self.levels[n] for n in group.roots if math.prod(flow.shape(n)) == size}
        return len(passes) > 1 or all(self.group_of[other] is group for n in reductions for other in related[n])
