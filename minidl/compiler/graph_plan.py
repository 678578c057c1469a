"""The Plan of a lowered graph. It runs on the buffers of each call, where a Program has its own."""

import functools
import itertools
from collections.abc import Callable, Sequence

from minidl.compiler.aliasing import homes_of
from minidl.compiler.memory import lifetimes_of, plan_memory
from minidl.compiler.passes.writes import order_writes
from minidl.compiler.placement import Placed, leaner, place
from minidl.core import conversion, sharing
from minidl.core.device import Buffer, Device, Launch, Routine, in_order
from minidl.core.plan import Output, Plan
from minidl.core.subgraph import Control
from minidl.core.tensor import Tensor, Variable, upload
from minidl.ir.dtypes import Array
from minidl.ir.graph import Graph, Value
from minidl.ir.operation import Choice
from minidl.ir.spec import Spec


def stand_in_variable(spec: Spec, device: Device) -> Variable:
    """Return a Variable without a buffer, which a trace can read and assign to."""
    variable = Variable.__new__(Variable)
    Tensor.__init__(variable, spec, device)
    variable._version = 0
    return variable


def plan_of_graph(graph: Graph, device: Device) -> Plan:
    """Return the plan from a graph's inputs, and then the Variables that it reads, to its outputs.

    It writes those Variables in place. Each output gets a new buffer, unless it is a view of an input. All other values
    and the workspaces share the scratch buffer.
    """
    graph = order_writes(graph) if graph.writes else graph
    return _plan_of_launches(graph, device, place(graph, device, will_run=True))


def _plan_of_launches(graph: Graph, device: Device, launches: list[Placed]) -> Plan:
    memory, choices = _Memory(graph, launches), [choice for _, choice in launches]

    def bind(times: Sequence[int], buffers: Sequence[Buffer]) -> Launch:
        bound = []
        for time in times:
            node, choice = launches[time]
            inputs, outputs = ([memory.locate(x, buffers) for x in each] for each in (node.inputs, node.outputs))
            workspace = buffers[-1].part(memory.offsets[time], choice.workspace_bytes)
            bound.append(device.bind(choice, inputs, outputs, workspace))
        return in_order(bound)

    def with_less_workspace() -> Plan | None:
        found = leaner(launches, device)
        return None if found is None else _plan_of_launches(graph, device, found)

    constants = [_buffer_of(constant, value, device) for value, constant in graph.constants.items()]
    inputs, outputs = len(graph.inputs) + len(graph.reads), [*map(memory.output, graph.outputs)]
    routine = _routine(device, choices, [*memory.sizes, memory.scratch_bytes], bind)
    new, scratch_bytes = memory.sizes[inputs + len(constants) :], memory.scratch_bytes
    fallback = with_less_workspace if any(choice.workspace_bytes for choice in choices) else None  # It holds the graph.
    return Plan(device, inputs, outputs, new, routine, scratch_bytes, choices, constants, fallback)


class _Memory:
    """Where each value lies: in a buffer that is given, in a new one for an output, or in the scratch buffer."""

    def __init__(self, graph: Graph, launches: Sequence[Placed]) -> None:
        self._homes = homes_of(graph)
        given = [*graph.inputs, *graph.reads.values(), *graph.constants]
        self._slots = {value: slot for slot, value in enumerate(given)}
        self._slots |= {value: self._slots[graph.reads[variable]] for variable, value in graph.writes.items()}
        new = [root for root in dict.fromkeys(self._home(y)[0] for y in graph.outputs) if root not in self._slots]
        self._slots |= {root: slot for slot, root in enumerate(new, len(given))}
        self.sizes = [value.spec.nbytes for value in (*given, *new)]

        lifetimes = lifetimes_of(launches, {value: home.root for value, home in self._homes.items()}, self._slots)
        self.offsets = plan_memory(lifetimes).offsets
        self.scratch_bytes = max((self.offsets[name] + life.nbytes for name, life in lifetimes.items()), default=0)

    def _home(self, value: Value) -> tuple[Value, int]:
        """Return the value in whose memory this one lies, and how many bytes into that it starts."""
        return self._homes.get(value, (value, 0))

    def locate(self, value: Value, buffers: Sequence[Buffer]) -> Buffer:
        root, start = self._home(value)
        if root in self._slots:
            return buffers[self._slots[root]].part(start, value.spec.nbytes)
        return buffers[-1].part(self.offsets[root] + start, value.spec.nbytes)

    def output(self, value: Value) -> Output:
        root, start = self._home(value)
        return Output(value.spec, self._slots[root], start)


def _buffer_of(constant: Tensor | Array, value: Value, device: Device) -> Buffer:
    if isinstance(constant, Tensor):
        sharing.detach(constant)
        return constant._storage
    if not constant.shape:
        return conversion.scalar(constant.item(), constant.dtype, device)._storage
    return upload(constant, device, value.spec.order)._storage


def _routine(
    device: Device,
    choices: Sequence[Choice],
    sizes: Sequence[int],
    bind: Callable[[Sequence[int], Sequence[Buffer]], Launch],
) -> Routine:
    """Return the routine of all the choices. A loop or a branch is bound again at each call, and the others once."""
    runs = itertools.groupby(range(len(choices)), lambda time: isinstance(choices[time].problem.op, Control))
    parts = [list(times) for _, times in runs]
    routines = [device.routine([choices[n] for n in part], sizes, functools.partial(bind, part)) for part in parts]

    def run_each(buffers: Sequence[Buffer]) -> None:
        for routine in routines:
            routine(buffers)

    return routines[0] if len(routines) == 1 else run_each
