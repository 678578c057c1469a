"""A Program: a graph with its algorithms chosen and its memory planned, ready to be bound and replayed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.memory import Lifetime, plan_memory
from minidl.compiler.passes.commit import order_writes, view_starts
from minidl.compiler.passes.donate import with_donated_buffers
from minidl.compiler.passes.place import Placed, leaner, place
from minidl.core import sharing, status
from minidl.core.choice_log import ChoiceLog
from minidl.core.device import Buffer, Device, Launch, Step, in_order
from minidl.core.elementwise import Elementwise
from minidl.core.tensor import Tensor, upload
from minidl.ir.graph import Graph, Node, Value
from minidl.ir.layout import order_of
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceMemoryError
from minidl.support.interrupts import uninterrupted
from minidl.support.sizes import format_bytes
from minidl.tuning.solver import Binding

BESIDE_FILTER = 3  # So many launches run beside a filter's gradient. More would hold its operands for longer.
USED_IN_PLACE = 2**17  # Bytes. A smaller argument or result is copied in less time than it takes to pass its address.


class Arena:
    """The memory that one function's programs share. It grows to fit the largest, and the others are bound again."""

    def __init__(self) -> None:
        self.device: Device | None = None
        self.buffer: Buffer | None = None
        self.bound: dict[Program, Bound] = {}

    def keep_only(self, programs: Sequence[Program]) -> None:
        self.bound = {program: self.bound[program] for program in programs if program in self.bound}

    def bind(self, program: Program) -> Bound:
        while self.buffer is None or self.device is not program.device or self.buffer.nbytes < program.arena_bytes:
            self.buffer, self.device, self.bound = None, program.device, {}
            try:
                self.buffer = program.device.allocate(program.arena_bytes)
            except DeviceMemoryError as error:
                if program.give_up_workspace():
                    continue
                raise DeviceMemoryError(
                    f"this compiled step needs {format_bytes(program.peak_bytes)}, of which "
                    f"{format_bytes(program.arena_bytes)} grows with the batch: {error}"
                ) from None
        self.bound[program] = program.bind(self.buffer)
        return self.bound[program]


class Bound(NamedTuple):
    """A program's launches on one arena, and where its inputs and outputs lie there."""

    replay: Launch
    fill: Launch
    inputs: list[tuple[Buffer, Spec] | None]  # An input that nothing reads has None.
    outputs: list[tuple[Buffer, Spec]]
    # Some inputs and outputs may lie outside the arena. Their launches look here, at each run, for where that is.
    movable: list[Buffer]
    movable_inputs: dict[int, int]  # By an input's position, its own in `movable`.
    movable_outputs: dict[int, int]


def _lying_as(x: Any, spec: Spec) -> Buffer | None:
    """Return the memory of an argument on the host, if it lies as this spec says."""
    if isinstance(x, Tensor):
        return x._storage if x._spec == spec else None
    is_plain = type(x) is np.ndarray and x.flags.c_contiguous and x.flags.aligned
    return Buffer(x, 0, x.nbytes, x.ctypes.data) if is_plain and Spec(x.shape, x.dtype) == spec else None


def _copy_in(x: Any, buffer: Buffer, spec: Spec, device: Device) -> None:
    """Copy an argument to its place in the arena. One that lies otherwise is rearranged on the way, by the device."""
    if not isinstance(x, Tensor):
        array = np.asarray(x)
        if array.ndim < 2 or spec.in_order(order_of(array.shape, array.strides)) == spec:
            return device.write(buffer, spec, array)
        x = upload(array.astype(spec.dtype, copy=False), device)
    if x._spec.layout == spec.layout:
        return device.copy(buffer, x._storage)
    choice = device.choose(Problem(Elementwise.copying(spec.dtype, spec.dtype, spec.order), (x._spec,)), Scope())
    device.bind(choice, [x._storage], [buffer], device.allocate(choice.workspace_bytes))()


class Program:
    """A graph's launches and memory plan.

    `filling` computes the Variables in which this program keeps what it derives from the user's.
    """

    def __init__(self, graph: Graph, device: Device, filling: Program | None = None, will_run: bool = True) -> None:
        self.filling = filling
        self._sources = [v for v in filling.graph.reads if v not in filling.graph.writes] if filling else []
        graph = order_writes(graph)
        self.graph: Graph = graph
        self.device = device
        launches = place(graph, device, will_run)
        self._roots, self._starts = with_donated_buffers(graph, device.overwrites_rows), view_starts(graph)
        self._steady = {value: variable for variable, value in graph.reads.items() if variable not in graph.writes}
        self._variables = [(variable, variable._storage) for variable in graph.reads]
        self._fixed = {value: v._storage for v, value in (*graph.reads.items(), *graph.writes.items())}
        for value, constant in graph.constants.items():
            tensor = constant if isinstance(constant, Tensor) else upload(constant, device, value.spec.order)
            sharing.detach(tensor)
            self._fixed[value] = tensor._storage
        self._plan(launches)

    def _plan(self, launches: list[Placed]) -> None:
        self.launches = launches
        self._filled_from: list[int] | None = None
        self._packed: dict[int, Buffer] = {}  # The launches whose filters never change keep them packed here.
        self._watched = list(self._sources)
        for number, (node, choice) in enumerate(launches):
            nbytes = choice.binding.packed_bytes(choice.problem) if isinstance(choice.binding, Binding) else 0
            if nbytes and (filter := self._roots.get(node.inputs[1], node.inputs[1])) in self._steady:
                self._packed[number] = self.device.allocate(nbytes)
                self._watched.append(self._steady[filter])
        self.memory = plan_memory(self._lifetimes())
        self.arena_bytes: int = max(self.memory.nbytes, self.filling.arena_bytes if self.filling else 0)
        logs: dict[ChoiceLog, ChoiceLog] = {}
        for scope, choice in (each for placed in self.launches for each in placed.by_scope()):
            if scope.log is not None:
                logs.setdefault(scope.log, ChoiceLog(scope.log.first)).note(choice, scope, self.device)
        self._choices = [(log, noted.latest) for log, noted in logs.items() if noted.latest]

    def give_up_workspace(self) -> bool:
        """Shrink the arena by taking leaner convolutions. If that gains nothing, nothing changes."""
        before, arena_bytes = self.launches, self.arena_bytes
        while self.arena_bytes >= arena_bytes and (launches := leaner(self.launches, self.device)):
            self._plan(launches)
        if self.arena_bytes >= arena_bytes:
            self._plan(before)
        return self.arena_bytes < arena_bytes

    def _launches_beside(self, node: Node) -> int:
        """How many later launches may overlap with a node whose result only the update needs.

        A sum over ranks mostly waits. A filter's gradient takes the multiprocessors that the others leave idle.
        """
        if not self.device.asynchronous:
            return 0
        return len(self.launches) if node.op.collective else BESIDE_FILTER * (node.op.direction == "backward_filter")

    def _lifetimes(self) -> dict[Hashable, Lifetime]:
        """Return each buffer's lifetime, by its value or, for a workspace, by the number of its launch."""
        lifetimes: dict[Hashable, Lifetime] = {}

        def use(values: Sequence[Value], time: int, born: int) -> None:
            for value in values:
                root = self._roots.get(value, value)
                if root not in self._fixed:
                    first = lifetimes[root].first if root in lifetimes else born
                    lifetimes[root] = Lifetime(first, time, root.spec.nbytes)

        for time, (node, choice) in enumerate(self.launches):
            use(node.inputs, time, born=-1)
            use(node.outputs, time, born=time)
            lifetimes[time] = Lifetime(time, time, choice.workspace_bytes)
        use(self.graph.outputs, len(self.launches), born=-1)
        for time, (node, _) in enumerate(self.launches):
            if beside := self._launches_beside(node):  # Whatever took its memory would have to wait for it.
                for name in lifetimes.keys() & {time, *(self._roots.get(value, value) for value in node.inputs)}:
                    last = max(lifetimes[name].last, min(time + beside, len(self.launches)))
                    lifetimes[name] = lifetimes[name]._replace(last=last)
        return lifetimes

    @property
    def fixed_bytes(self) -> int:
        """What the Variables, constants and packed filters that it uses take up."""
        buffers = [*self._fixed.values(), *self._packed.values(), *(variable._storage for variable in self._sources)]
        return sum({buffer.address: buffer.nbytes for buffer in buffers}.values())

    @property
    def peak_bytes(self) -> int:
        return self.fixed_bytes + self.arena_bytes

    def is_stale(self) -> bool:
        """Whether a Variable has left the buffer that this program would use, so that it can never run again."""
        moved = any(variable._buffer is not buffer for variable, buffer in self._variables)
        return moved or (self.filling is not None and self.filling.is_stale())

    def locator(self, arena: Buffer, fixed: Callable[[Buffer], Buffer] = lambda b: b) -> Callable[[Any], Buffer]:
        """A function from a value, or a launch's number for its workspace, to its buffer."""
        return partial(self._locate, arena, fixed, {})

    def _locate(
        self, arena: Buffer, fixed: Callable[[Buffer], Buffer], moved: Mapping[Value, Buffer], name: Any
    ) -> Buffer:
        root = self._roots.get(name, name)
        if root in self._fixed:
            whole = fixed(self._fixed[root])
        else:
            whole = moved.get(root) or arena.part(self.memory.offsets[root], self.memory.lifetimes[root].nbytes)
        return whole.part(self._starts[name], name.spec.nbytes) if name in self._starts else whole

    def _step(self, number: int, locate: Callable[[Any], Buffer]) -> Step:
        node, choice = self.launches[number]
        reads, writes, workspace = list(map(locate, node.inputs)), list(map(locate, node.outputs)), locate(number)
        reads += [self._packed[number]] if number in self._packed else []
        launch = self.device.bind(choice, reads, writes, workspace)
        return Step(launch, reads, [*writes, workspace], self._launches_beside(node) > 0)

    def steps(self, locate: Callable[[Any], Buffer]) -> list[Step]:
        self.device.prepare([choice for program in (self, self.filling) if program for _, choice in program.launches])
        return [self._step(number, locate) for number in range(len(self.launches))]

    def _movable(self) -> dict[Value, list[int]]:
        """Return the large inputs and outputs that need no copy, each with the launches that touch it.

        A GPU's graph fixes every address, and a step that writes Variables might change its own arguments.
        """
        graph, roots = self.graph, self._roots
        if self.device.asynchronous or graph.writes.keys() - {graph.status_word}:
            return {}
        results = Counter(roots.get(y, y) for y in graph.outputs)
        whole = [roots.get(y, y) for y in graph.outputs if y.spec.nbytes == roots.get(y, y).spec.nbytes]
        values = [x for x in graph.inputs if x not in results]
        values += [y for y in whole if results[y] == 1 and y not in graph.inputs]
        found = {x: list[int]() for x in values if x in self.memory.offsets and x.spec.nbytes >= USED_IN_PLACE}
        for number, (node, choice) in enumerate(self.launches if found else ()):
            for value in found.keys() & {roots.get(each, each) for each in (*node.inputs, *node.outputs)}:
                found[value].append(number)
                if not (isinstance(choice.binding, Binding) and choice.binding.solver.takes_placeholders):
                    del found[value]
        return found

    def refill(self, arena: Buffer, fixed: Callable[[Buffer], Buffer] = lambda b: b) -> Launch:
        """The launch that brings all that is derived from Variables up to date."""
        locate, filling = self.locator(arena, fixed), self.filling
        launches = [self.device.capture(filling.steps(filling.locator(arena, fixed)))] if filling else []
        for number, packed in self._packed.items():
            node, choice = self.launches[number]
            launches.append(Binding.of(choice).bind_packing(choice.problem, locate(node.inputs[1]), packed))
        return in_order(launches)

    def bind(self, arena: Buffer) -> Bound:
        locate = self.locator(arena)
        inputs = [(locate(x), x.spec) if x in self.memory.offsets else None for x in self.graph.inputs]
        outputs = [(locate(y), y.spec) for y in self.graph.outputs]
        steps, movable = self.steps(locate), self._movable()
        buffers, slots = list(map(locate, movable)), {value: slot for slot, value in enumerate(movable)}

        def rebound(number: int, given: Sequence[Buffer]) -> Launch:
            moved = dict(zip(movable, given, strict=True))
            return self._step(number, partial(self._locate, arena, lambda buffer: buffer, moved)).launch

        for number in {number for numbers in movable.values() for number in numbers}:
            sizes = [buffer.nbytes for buffer in buffers]
            routine = self.device.routine([self.launches[number][1]], sizes, partial(rebound, number))
            steps[number] = steps[number]._replace(launch=partial(routine, buffers))
        by_position = (
            {n: slots[root] for n, x in enumerate(values) if (root := self._roots.get(x, x)) in slots}
            for values in (self.graph.inputs, self.graph.outputs)
        )
        return Bound(self.device.capture(steps), self.refill(arena), inputs, outputs, buffers, *by_position)

    def run(self, inputs: Sequence[Any], arena: Arena) -> list[Tensor]:
        """Replay the program. The caller has the arena to itself."""
        with self.device.exclusive:
            bound = arena.bound.get(self) or arena.bind(self)
            versions = [variable._version for variable in self._watched]
            if self._filled_from != versions:
                bound.fill()
                self._filled_from = versions
            for log, choices in self._choices:
                log.latest = choices
            in_arena = bound.movable.copy()
            try:
                return self._replay(bound, inputs)
            finally:  # It must not keep the caller's memory alive.
                bound.movable[:] = in_arena

    def _replay(self, bound: Bound, inputs: Sequence[Any]) -> list[Tensor]:
        device, word = self.device, self.graph.status_word
        for position, (x, slot) in enumerate(zip(inputs, bound.inputs, strict=True)):
            if slot is not None and position in bound.movable_inputs and (own := _lying_as(x, slot[1])):
                bound.movable[bound.movable_inputs[position]] = own
            elif slot is not None:
                _copy_in(x, *slot, device)
        for number in bound.movable_outputs.values():
            bound.movable[number] = device.allocate(bound.movable[number].nbytes)
        if word is None:
            bound.replay()
        else:
            status.launch_checked(partial(self._replay_writes, bound), word, word in self.graph.writes)
        results = []
        for position, (buffer, spec) in enumerate(bound.outputs):
            if position in bound.movable_outputs:
                results.append(Tensor(spec, device, bound.movable[bound.movable_outputs[position]]))
            else:  # It is copied, so that the next call does not overwrite it.
                results.append(Tensor(spec, device, device.allocate(spec.nbytes)))
                device.copy(results[-1]._storage, buffer)
        return results

    def _replay_writes(self, bound: Bound) -> None:
        """Replay a program that writes Variables. It refreshes what it derives from them too."""
        for variable in self.graph.writes:
            if variable._borrowers:
                sharing.before_writing(variable)
        try:
            # Ctrl-C could stop the host between two launches that write Variables. A GPU gets them all in one call.
            with nullcontext() if self.device.asynchronous else uninterrupted():
                bound.replay()
        finally:  # Only now, or another thread could derive values from the old ones and take them for the new.
            for variable in self.graph.writes:
                variable._version += 1
        self._filled_from = [variable._version for variable in self._watched]
