"""Which roots share a kernel because they run over the same loop at the same time."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from minidl.codegen.fused import REDUCTIONS
from minidl.compiler.passes.fusion.dataflow import Dataflow
from minidl.ir.graph import Value

# One kernel's values must fit in a thread's registers.
MOST_ROOTS, MOST_REDUCTIONS, MOST_LOADS, MOST_MEMBERS = 8, 4, 64, 128


def related_roots(flow: Dataflow, stored: Collection[int], levels: Sequence[int]) -> Iterator[list[int]]:
    """Yield the sets of roots that have one shape and level, and are linked by values of that size that they share."""
    for roots in flow.slots({*stored, *flow.reductions}, levels).values():
        yield from _linked(flow, roots, stored) if len(roots) > 1 else [roots]


def _linked(flow: Dataflow, roots: Sequence[int], stored: Collection[int]) -> list[list[int]]:
    size = math.prod(flow.shape(roots[0]))
    leader = {root: root for root in roots}
    first_to_touch: dict[Value, int] = {}

    def find(root: int) -> int:
        while leader[root] != root:
            leader[root] = leader[leader[root]]
            root = leader[root]
        return root

    for root in roots:
        computed, loaded = flow.reach([root], stored)
        for value in (*map(flow.base, loaded), *[value for n in computed for value in flow.nodes[n].outputs]):
            if value.size >= size and (first := first_to_touch.setdefault(value, root)) != root:
                leader[find(root)] = find(first)
    groups: dict[int, list[int]] = defaultdict(list)
    for root in roots:
        groups[find(root)].append(root)
    return list(groups.values())


def partitioned(flow: Dataflow, roots: Sequence[int], stored: Collection[int], most_roots: int) -> list[list[int]]:
    """Return related roots divided into kernels, so ordered that a later one can load what an earlier one stores."""

    def fits(kernel: list[int]) -> bool:
        axes = [op.axes for n in kernel if isinstance(op := flow.nodes[n].op, REDUCTIONS)]
        few = len(kernel) <= most_roots and len(axes) <= MOST_REDUCTIONS and len(set(axes)) <= 1
        if not few:
            return False
        computed, loaded = flow.reach(kernel, stored)
        return len(loaded) <= MOST_LOADS and flow.code_size(computed) <= MOST_MEMBERS

    kernels, kernel_of = [[roots[0]]], {roots[0]: 0}
    for root in roots[1:]:
        # Sums along two sets of axes, such as a norm's gradients have, may alternate. So two kernels are kept open.
        needed = [kernel_of.get(flow.maker.get(value, -1), 0) for value in flow.reach([root], stored).loaded]
        still_open = range(max([len(kernels) - 2, 0, *needed]), len(kernels))
        kernel_of[root] = next((n for n in reversed(still_open) if fits([*kernels[n], root])), len(kernels))
        if kernel_of[root] == len(kernels):
            kernels.append([])
        kernels[kernel_of[root]].append(root)
    return kernels
