"""A Program: a graph with its algorithms chosen and its memory planned, ready to be bound and replayed."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.limit import fitted, too_little_memory
from minidl.compiler.passes.commit import view_starts
from minidl.compiler.schedule import Schedule
from minidl.core import sharing, status
from minidl.core.choice_log import ChoiceLog
from minidl.core.device import Buffer, Device, Launch, Step, in_order
from minidl.core.elementwise import Elementwise
from minidl.core.tensor import Tensor, Variable, upload
from minidl.ir.graph import Graph, Value
from minidl.ir.layout import order_of
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.support.errors import DeviceMemoryError
from minidl.support.interrupts import uninterrupted
from minidl.support.sizes import format_bytes
from minidl.tuning.solver import Binding

SHARE_OF_FREE = 0.9  # A step that must shrink leaves the rest of the free memory to kernels, libraries and the caller.
SURELY_FREE = 2**24  # Bytes. For less, the host is not asked how much it has.
USED_IN_PLACE = 2**17  # Bytes. A smaller argument or result is copied in less time than it takes to pass its address.


class Arena:
    """The memory that one function's programs share. It grows to fit the largest, and the others are bound again."""

    def __init__(self) -> None:
        self.device: Device | None = None
        self.buffer: Buffer | None = None
        self.bound: dict[Program, Bound] = {}
        self._has_warned = False

    def keep_only(self, programs: Sequence[Program]) -> None:
        self.bound = {program: self.bound[program] for program in programs if program in self.bound}

    def bind(self, program: Program) -> Bound:
        if self.buffer is None or self.device is not program.device or self.buffer.nbytes < program.arena_bytes:
            grows = self.buffer is not None
            self.buffer, self.device, self.bound = None, program.device, {}
            if grows and program.has_limit:  # The device would keep the smaller arena beside the new one.
                program.device.release_unused_memory()
            self.buffer = self._allocate(program)
        self.bound[program] = program.bind(self.buffer)
        return self.bound[program]

    def _allocate(self, program: Program) -> Buffer:
        """Return memory for a program's arena. If the device has too little, the program is planned again to fit."""
        device, wanted = program.device, program.peak_bytes
        while (buffer := _if_free(device, program.arena_bytes)) is None:
            device.release_unused_memory()
            free = device.free_bytes()
            room = program.arena_bytes - 1 if free is None else min(free, program.arena_bytes - 1)
            outside = program.peak_bytes - program.arena_bytes
            leaner = fitted(program.schedule, outside + int(SHARE_OF_FREE * room))
            if leaner.arena_bytes > room:
                raise too_little_memory(leaner, f"the memory that {device} has free")
            program.adopt(leaner)
        if program.peak_bytes < wanted and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"this compiled step would take {format_bytes(wanted)}, which {device} does not have free. It now "
                f"takes {format_bytes(program.peak_bytes)}, and more time: see its `explain`. Give md.compile a "
                "memory_limit to choose for yourself.",
                stacklevel=5,
            )
        return buffer


def _if_free(device: Device, nbytes: int) -> Buffer | None:
    """Return new memory, or None if the device has too little. A host would promise more than it has."""
    if device.on_host and nbytes >= SURELY_FREE and (free := device.free_bytes()) is not None and free < nbytes:
        return None
    try:
        return device.allocate(nbytes)
    except DeviceMemoryError:
        return None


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
    """A schedule, with the memory that it keeps outside the arena."""

    def __init__(self, schedule: Schedule, has_limit: bool = False) -> None:
        graph, device = schedule.graph, schedule.device
        for variable in graph.reads:
            if variable._buffer is None:  # It is one of `keep_derived`'s, which wait until the step is known to fit.
                variable._buffer = Variable._zeros(variable._spec, device)._buffer
        self.device, self.has_limit = device, has_limit
        self.filling: Program | None = Program(schedule.filling) if schedule.filling else None
        filling = self.filling
        self._sources = [v for v in filling.graph.reads if v not in filling.graph.writes] if filling else []
        self._variables = [(variable, variable._storage) for variable in graph.reads]
        self._fixed = {value: v._storage for v, value in (*graph.reads.items(), *graph.writes.items())}
        for value, constant in graph.constants.items():
            tensor = constant if isinstance(constant, Tensor) else upload(constant, device, value.spec.order)
            sharing.detach(tensor)
            self._fixed[value] = tensor._storage
        self.adopt(schedule)

    def adopt(self, schedule: Schedule) -> None:
        """Follow this schedule of the same step from now on."""
        self.schedule, self.launches, self.memory = schedule, schedule.launches, schedule.memory
        self.graph: Graph = schedule.graph
        self.arena_bytes, self.peak_bytes = schedule.arena_bytes, schedule.peak_bytes
        self._roots, self._starts = schedule.roots, view_starts(schedule.graph)
        self._filled_from: list[int] | None = None
        self._packed = {number: self.device.allocate(nbytes) for number, nbytes in schedule.packed_bytes.items()}
        filters = [schedule.root_of(self.launches[number].node.inputs[1]) for number in self._packed]
        self._watched = [*self._sources, *(schedule.steady[filter] for filter in filters)]
        logs: dict[ChoiceLog, ChoiceLog] = {}
        for scope, choice in (each for placed in self.launches for each in placed.by_scope()):
            if scope.log is not None:
                logs.setdefault(scope.log, ChoiceLog(scope.log.first)).note(choice, scope, self.device)
        self._choices = [(log, noted.latest) for log, noted in logs.items() if noted.latest]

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
        return Step(launch, reads, [*writes, workspace], self.schedule.beside[number] > 0)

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
            # Another library that shares a Variable's memory can write to it without notice.
            if self._filled_from != versions or any(variable._exported for variable in self._watched):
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
