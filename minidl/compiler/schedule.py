"""A Schedule: a graph's launches in order, and the memory that they need. Making one allocates nothing."""

from __future__ import annotations

import math
from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.aliasing import homes_of, with_donated_buffers
from minidl.compiler.memory import Lifetime, lifetimes_of, plan_memory
from minidl.compiler.passes.derived import Derived
from minidl.compiler.passes.writes import order_writes
from minidl.compiler.placement import Placed, place
from minidl.core.device import Device
from minidl.core.tensor import Variable
from minidl.ir.graph import Graph, Node, Value
from minidl.support.sizes import aligned, round_up
from minidl.tuning.solver import Binding

BESIDE_FILTER = 3  # So many launches run beside a filter's gradient. More would hold its operands for longer.
UNTIL_THE_END = 2**31
GPU_BLOCK = 512  # A GPU's pool hands out multiples of so many bytes.


class PackedFilter(NamedTuple):
    """A filter in the order in which a solver reads it. Equal ones hold the same bytes."""

    source: Variable | Derived
    layout: Hashable
    nbytes: int


def _launches_beside(node: Node, device: Device) -> int:
    """Return how many later launches may overlap with a node whose result only the update needs.

    A sum over ranks mostly waits. A filter's gradient takes the multiprocessors that the others leave idle.
    """
    if not device.asynchronous:
        return 0
    return UNTIL_THE_END if node.op.collective else BESIDE_FILTER * (node.op.direction == "backward_filter")


class Schedule:
    """A graph's launches, how many later ones may run `beside` each, and the memory of a call, which is of three kinds.

    | Memory | Holds |
    |---|---|
    | `callers_bytes` | Variables, tensors that the function has from elsewhere, arguments and results |
    | `kept` | What lasts between calls, but can be made again: derived values, packed filters and arrays |
    | `arena_bytes` | Short-lived values and workspace, at the offsets of `memory` |

    `filling` is the schedule that computes the derived values. Packed filters are kept within `packing_bytes`, and
    any others are packed at each call.
    """

    def __init__(
        self,
        graph: Graph,
        device: Device,
        launches: list[Placed],
        beside: list[int],
        filling: Schedule | None,
        packing_bytes: float,
    ) -> None:
        self.graph, self.device, self.launches, self.beside, self.filling = graph, device, launches, beside, filling
        homes = homes_of(graph)
        self.starts = {value: home.start for value, home in homes.items()}
        roots = {value: home.root for value, home in homes.items()}
        self.roots = with_donated_buffers(graph, roots, device.overwrites_rows)
        # These values lie outside the arena, each in the buffer of its owner: a Variable, a Derived or itself.
        self.owners: dict[Value, Any] = {value: owner for owner, value in (*graph.reads.items(), *graph.writes.items())}
        self.owners |= {value: value for value in graph.constants}
        self.memory = plan_memory(self._lifetimes())
        self.arena_bytes: int = max(self.memory.nbytes, filling.arena_bytes if filling else 0)

        reads = (filling.graph.reads if filling else {}) | graph.reads
        self.variables = [owner for owner in reads if isinstance(owner, Variable)]
        self.arrays = {value: array for value, array in graph.constants.items() if isinstance(array, np.ndarray)}
        self.packed = self._packed_filters(packing_bytes)
        sizes: dict[Hashable, int] = {owner: x.spec.nbytes for owner, x in reads.items() if isinstance(owner, Derived)}
        sizes.update({value: value.spec.nbytes for value in self.arrays})
        sizes.update({packed: packed.nbytes for packed in self.packed.values()})
        self.kept = {owner: aligned(self.allocated(nbytes)) for owner, nbytes in sizes.items()}

        lasting = [*map(reads.__getitem__, self.variables), *(graph.constants.keys() - self.arrays.keys())]
        self.passing_bytes = sum(self.allocated(value.spec.nbytes) for value in (*graph.inputs, *graph.outputs))
        self.callers_bytes = self.passing_bytes + sum(self.allocated(value.spec.nbytes) for value in lasting)
        self.own_bytes = sum(self.kept.values()) + self.arena_bytes
        self.peak_bytes = self.callers_bytes + self.own_bytes

    @classmethod
    def of(cls, graph: Graph, device: Device, filling: Schedule | None, will_run: bool) -> Schedule:
        """Return the fastest schedule of a graph."""
        graph = order_writes(graph)
        launches = place(graph, device, will_run)
        return cls(graph, device, launches, [_launches_beside(node, device) for node, _ in launches], filling, math.inf)

    def packing_within(self, nbytes: int) -> Schedule:
        """Return the same launches, with only so many bytes of packed filters kept between calls."""
        return Schedule(self.graph, self.device, self.launches, self.beside, self.filling, nbytes)

    def root_of(self, value: Value) -> Value:
        """Return the value in whose buffer this one lies."""
        return self.roots.get(value, value)

    def allocated(self, nbytes: int) -> int:
        """Return the memory that the device takes for a buffer of this size."""
        return round_up(nbytes, GPU_BLOCK if self.device.asynchronous else 1)

    def _packed_filters(self, room: float) -> dict[int, PackedFilter]:
        """Return, by the number of its launch, each filter that a solver packs and that the graph does not change."""
        steady = {value: owner for owner, value in self.graph.reads.items() if owner not in self.graph.writes}
        found = {}
        for number, (node, choice) in enumerate(self.launches):
            binding = choice.binding
            nbytes = binding.packed_bytes(choice.problem) if isinstance(binding, Binding) else 0
            size = aligned(self.allocated(nbytes))
            if 0 < size <= room and (root := self.root_of(filter := node.inputs[1])) in steady:
                layout = self.starts.get(filter, 0), filter.spec, Binding.of(choice).packed_layout(choice.problem)
                found[number], room = PackedFilter(steady[root], layout, nbytes), room - size
        return found

    def _lifetimes(self) -> dict[Hashable, Lifetime]:
        lifetimes, end = lifetimes_of(self.launches, self.roots, self.owners), len(self.launches)
        for root in map(self.root_of, self.graph.outputs):
            if root not in self.owners:
                lifetimes[root] = Lifetime(lifetimes[root].first if root in lifetimes else -1, end, root.spec.nbytes)
        for time, ((node, _), beside) in enumerate(zip(self.launches, self.beside, strict=True)):
            if beside:  # Whatever took its memory would have to wait for it.
                for name in lifetimes.keys() & {time, *map(self.root_of, node.inputs)}:
                    last = max(lifetimes[name].last, min(time + beside, end))
                    lifetimes[name] = lifetimes[name]._replace(last=last)
        return lifetimes
