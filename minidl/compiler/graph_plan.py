"""A lowered graph that runs on the buffers of each call, where a Program has its own."""

import functools
import itertools
import operator
from collections.abc import Hashable, Sequence

from minidl.compiler.memory import Lifetime, plan_memory
from minidl.compiler.passes.commit import homes_of, order_writes
from minidl.compiler.passes.place import Placed, leaner, place
from minidl.core import conversion, sharing
from minidl.core.device import Buffer, Device, Launch, Routine, in_order
from minidl.core.settings import current_scope
from minidl.core.subgraph import Control
from minidl.core.tensor import Tensor, Variable, new_tensor, upload
from minidl.ir.dtypes import Array
from minidl.ir.graph import Graph, Value
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceMemoryError

_own_buffer = operator.attrgetter("_buffer")


def _buffer_of(constant: Tensor | Array, value: Value, device: Device) -> Buffer:
    if isinstance(constant, Tensor):
        sharing.detach(constant)
        return constant._storage
    if not constant.shape:
        return conversion.scalar(constant.item(), constant.dtype, device)._storage
    return upload(constant, device, value.spec.order)._storage


def _run_each(routines: Sequence[Routine], buffers: Sequence[Buffer]) -> None:
    for routine in routines:
        routine(buffers)


def stand_in_variable(spec: Spec, device: Device) -> Variable:
    """Return a Variable without a buffer, which a trace can read and assign to."""
    variable = Variable.__new__(Variable)
    Tensor.__init__(variable, spec, device)
    variable._version = 0
    return variable


class PreparedGraph:
    """A function from a graph's inputs, and then the Variables that it reads, to its outputs.

    It writes those Variables in place. Each output gets a new buffer, unless it is a view of an input. All other values
    and the workspaces share one more, which lasts for the call.
    """

    def __init__(self, graph: Graph, device: Device, launches: list[Placed] | None = None) -> None:
        graph = order_writes(graph) if graph.writes and launches is None else graph
        launches = place(graph, device, will_run=True) if launches is None else launches
        self._graph, self._device, self._launches = graph, device, launches
        homes = homes_of(graph).items()
        roots, starts = {value: root for value, (root, _) in homes}, {value: start for value, (_, start) in homes}
        given = [*graph.inputs, *graph.reads.values(), *graph.constants]
        slots = {value: slot for slot, value in enumerate(given)}
        slots |= {value: slots[graph.reads[variable]] for variable, value in graph.writes.items()}
        new = [root for root in dict.fromkeys(roots.get(y, y) for y in graph.outputs) if root not in slots]
        slots |= {root: slot for slot, root in enumerate(new, len(given))}

        lifetimes: dict[Hashable, Lifetime] = {}  # By value or, for a workspace, by the number of its launch.
        for time, (node, choice) in enumerate(launches):
            lifetimes[time] = Lifetime(time, time, choice.workspace_bytes)
            for root in (roots.get(value, value) for value in (*node.inputs, *node.outputs)):
                if root not in slots:
                    first = lifetimes[root].first if root in lifetimes else time
                    lifetimes[root] = Lifetime(first, time, root.spec.nbytes)
        memory = plan_memory(lifetimes)

        def bind(times: Sequence[int], buffers: Sequence[Buffer]) -> Launch:
            def locate(value: Value) -> Buffer:
                root, start = roots.get(value, value), starts.get(value, 0)
                if root in slots:
                    return buffers[slots[root]].part(start, value.spec.nbytes)
                return buffers[-1].part(memory.offsets[root] + start, value.spec.nbytes)

            bound = []
            for time in times:
                node, choice = launches[time]
                workspace = buffers[-1].part(memory.offsets[time], choice.workspace_bytes)
                bound.append(device.bind(choice, [*map(locate, node.inputs)], [*map(locate, node.outputs)], workspace))
            return in_order(bound)

        choices = [choice for _, choice in launches]
        self._convolutions = [choice for choice in choices if choice.problem.op.direction]  # For the layer's `plans`.
        self._constants = [_buffer_of(constant, value, device) for value, constant in graph.constants.items()]
        self._sizes = [root.spec.nbytes for root in new]
        self.scratch_bytes = max((memory.offsets[name] + life.nbytes for name, life in lifetimes.items()), default=0)
        self._no_scratch = device.allocate(0)
        sizes = [*(value.spec.nbytes for value in given), *self._sizes, self.scratch_bytes]
        # A loop or a branch is bound again at each call. The launches around it need not be.
        runs = itertools.groupby(range(len(choices)), lambda time: isinstance(choices[time].problem.op, Control))
        parts = [list(times) for _, times in runs]
        routines = [device.routine([choices[n] for n in part], sizes, functools.partial(bind, part)) for part in parts]
        self._routine = routines[0] if len(routines) == 1 else functools.partial(_run_each, routines)
        self.choices = tuple(choices)
        specs = [Tensor(y.spec)._spec for y in graph.outputs]  # That refuses a size past the limit.
        self._outputs = [
            (spec, slots[roots.get(y, y)], starts.get(y, 0), spec.nbytes)
            for y, spec in zip(graph.outputs, specs, strict=True)
        ]

    def on_buffers(self, given: Sequence[int], made: Sequence[int]) -> Routine:
        """Return it as a routine whose buffers are the inputs and the outputs, at these positions, and then scratch.

        Each output must be a whole buffer of its own.
        """
        routine, constants = self._routine, self._constants
        last = [*made, -1]
        return lambda buffers: routine([*[buffers[n] for n in given], *constants, *[buffers[n] for n in last]])

    def __call__(self, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
        device, buffers = self._device, [*map(_own_buffer, inputs)]
        if not all(buffers):
            buffers = [x._storage for x in inputs]
        try:
            buffers += self._constants
            buffers += map(device.allocate, self._sizes)
            buffers.append(device.allocate(self.scratch_bytes) if self.scratch_bytes else self._no_scratch)
        except DeviceMemoryError:
            if (launches := leaner(self._launches, device)) is None:
                raise
            return PreparedGraph(self._graph, device, launches)(inputs)
        self._routine(buffers)
        for choice in self._convolutions:
            if (scope := current_scope()).log is not None:
                scope.log.note(choice, scope, device)
        outputs, given = [], len(inputs)
        for spec, slot, start, nbytes in self._outputs:
            if slot < given:
                outputs.append(sharing.view_of(inputs[slot], spec, start))
            else:
                whole = buffers[slot]
                outputs.append(new_tensor(spec, device, whole if whole.nbytes == nbytes else whole.part(start, nbytes)))
        return tuple(outputs)
