"""A Schedule: a graph's launches in order, and the memory that they need. Making one allocates nothing."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from minidl.compiler.memory import Lifetime, plan_memory
from minidl.compiler.passes.commit import order_writes
from minidl.compiler.passes.donate import with_donated_buffers
from minidl.compiler.passes.place import Placed, place
from minidl.core.device import Device
from minidl.ir.graph import Graph, Node, Value
from minidl.support.sizes import round_up
from minidl.tuning.solver import Binding

BESIDE_FILTER = 3  # So many launches run beside a filter's gradient. More would hold its operands for longer.
UNTIL_THE_END = 2**31
GPU_BLOCK = 512  # A GPU's pool hands out multiples of so many bytes.


def _launches_beside(node: Node, device: Device) -> int:
    """Return how many later launches may overlap with a node whose result only the update needs.

    A sum over ranks mostly waits. A filter's gradient takes the multiprocessors that the others leave idle.
    """
    if not device.asynchronous:
        return 0
    return UNTIL_THE_END if node.op.collective else BESIDE_FILTER * (node.op.direction == "backward_filter")


class Schedule:
    """A graph's launches, how many later ones may run `beside` each, and its memory plan.

    `filling` computes the Variables in which the graph keeps what it derives from the user's.
    """

    def __init__(
        self, graph: Graph, device: Device, launches: list[Placed], beside: list[int], filling: Schedule | None
    ) -> None:
        self.graph, self.device, self.launches, self.beside, self.filling = graph, device, launches, beside, filling
        self.roots = with_donated_buffers(graph, device.overwrites_rows)
        self.fixed = {*graph.reads.values(), *graph.writes.values(), *graph.constants}  # These lie outside the arena.
        self.steady = {value: variable for variable, value in graph.reads.items() if variable not in graph.writes}
        self.packed_bytes: dict[int, int] = {}  # The launches whose filters never change keep them packed.
        for number, (node, choice) in enumerate(launches):
            nbytes = choice.binding.packed_bytes(choice.problem) if isinstance(choice.binding, Binding) else 0
            if nbytes and self.root_of(node.inputs[1]) in self.steady:
                self.packed_bytes[number] = nbytes
        self.memory = plan_memory(self._lifetimes())
        self.arena_bytes: int = max(self.memory.nbytes, filling.arena_bytes if filling else 0)

    @classmethod
    def of(cls, graph: Graph, device: Device, filling: Schedule | None, will_run: bool) -> Schedule:
        """Return the fastest schedule of a graph."""
        graph = order_writes(graph)
        launches = place(graph, device, will_run)
        return cls(graph, device, launches, [_launches_beside(node, device) for node, _ in launches], filling)

    def root_of(self, value: Value) -> Value:
        """Return the value in whose buffer this one lies."""
        return self.roots.get(value, value)

    @property
    def passing_bytes(self) -> int:
        """What a call's arguments and results take outside the arena, where the caller has them."""
        return self._allocated([*self.graph.inputs, *self.graph.outputs])

    @property
    def peak_bytes(self) -> int:
        """All the memory of a call: Variables, constants, packed filters, arguments, results and the arena."""
        graphs = [self.graph, *([self.filling.graph] if self.filling else [])]
        variables = {variable: value for graph in graphs for variable, value in graph.reads.items()}
        fixed = self._allocated([*variables.values(), *self.graph.constants])
        return fixed + sum(self.packed_bytes.values()) + self.passing_bytes + self.arena_bytes

    def _allocated(self, values: Sequence[Value]) -> int:
        """Return the memory of values that each have a buffer of their own."""
        return sum(round_up(value.spec.nbytes, GPU_BLOCK if self.device.asynchronous else 1) for value in values)

    def _lifetimes(self) -> dict[Hashable, Lifetime]:
        """Return each buffer's lifetime, by its value or, for a workspace, by the number of its launch."""
        lifetimes: dict[Hashable, Lifetime] = {}

        def use(values: Sequence[Value], time: int, born: int) -> None:
            for root in map(self.root_of, values):
                if root not in self.fixed:
                    first = lifetimes[root].first if root in lifetimes else born
                    lifetimes[root] = Lifetime(first, time, root.spec.nbytes)

        for time, (node, choice) in enumerate(self.launches):
            use(node.inputs, time, born=-1)
            use(node.outputs, time, born=time)
            lifetimes[time] = Lifetime(time, time, choice.workspace_bytes)
        use(self.graph.outputs, len(self.launches), born=-1)
        for time, ((node, _), beside) in enumerate(zip(self.launches, self.beside, strict=True)):
            if beside:  # Whatever took its memory would have to wait for it.
                for name in lifetimes.keys() & {time, *map(self.root_of, node.inputs)}:
                    last = max(lifetimes[name].last, min(time + beside, len(self.launches)))
                    lifetimes[name] = lifetimes[name]._replace(last=last)
        return lifetimes
