"""The Executor: a schedule's launches, bound to memory and ready to be replayed."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.schedule import Schedule
from minidl.core import sharing, status
from minidl.core.choice_log import ChoiceLog
from minidl.core.device import Buffer, Device, Launch, Step, in_order
from minidl.core.elementwise import Elementwise
from minidl.core.tensor import Tensor, Variable, upload
from minidl.ir.dtypes import UINT8
from minidl.ir.graph import Value
from minidl.ir.layout import order_of
from minidl.ir.operation import Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.support.interrupts import uninterrupted
from minidl.tuning.solver import Binding

USED_IN_PLACE = 2**17  # Bytes. A smaller argument or result is copied in less time than it takes to pass its address.


class Buffers(NamedTuple):
    """Where a schedule's values lie: in their owners' `lasting` buffers, in `scratch`, or where they were `moved`."""

    schedule: Schedule
    lasting: Mapping[Hashable, Buffer]
    scratch: Buffer
    moved: Mapping[Value, Buffer] = {}

    def of(self, name: Any) -> Buffer:
        """Return the buffer of a value or, given a launch's number, of its workspace."""
        schedule, root = self.schedule, self.schedule.root_of(name)
        if root in self.moved:
            whole = self.moved[root]
        elif root in schedule.owners:
            whole = self.lasting[schedule.owners[root]].part(0, root.spec.nbytes)
        else:
            whole = self.scratch.part(schedule.memory.offsets[root], schedule.memory.lifetimes[root].nbytes)
        return whole.part(schedule.starts[name], name.spec.nbytes) if name in schedule.starts else whole

    def step(self, number: int) -> Step:
        """Return the launch with this number, bound to these buffers."""
        schedule = self.schedule
        node, choice = schedule.launches[number]
        reads, writes, workspace = list(map(self.of, node.inputs)), list(map(self.of, node.outputs)), self.of(number)
        reads += [self.lasting[schedule.packed[number]]] if number in schedule.packed else []
        launch = schedule.device.bind(choice, reads, writes, workspace)
        return Step(launch, reads, [*writes, workspace], schedule.beside[number] > 0)

    def steps(self) -> list[Step]:
        return list(map(self.step, range(len(self.schedule.launches))))


class Executor:
    """A schedule on given memory. `lasting` has the buffers of the Variables, the constants and all that is kept."""

    def __init__(self, schedule: Schedule, lasting: Mapping[Hashable, Buffer], scratch: Buffer) -> None:
        self.lasting, self._buffers = lasting, (buffers := Buffers(schedule, lasting, scratch))
        graph, device, filling = schedule.graph, schedule.device, schedule.filling
        self._device, self._word, self._sets_word = device, graph.status_word, graph.status_word in graph.writes
        self._written = [variable for variable in graph.writes if isinstance(variable, Variable)]
        sources = [*(filling.variables if filling else ()), *(packed.source for packed in schedule.packed.values())]
        self._sources = [source for source in sources if isinstance(source, Variable)]
        self._filled_from: list[int] | None = None  # The versions of those that what is kept was made of.
        self._logs = _choices_by_log(schedule)

        device.prepare([choice for each in (schedule, filling) if each for _, choice in each.launches])
        steps, movable = buffers.steps(), _movable(schedule)
        # The launches that touch a movable input or output look here, at each run, for where that lies.
        self._movable, slots = list(map(buffers.of, movable)), {value: slot for slot, value in enumerate(movable)}
        for number in {number for numbers in movable.values() for number in numbers}:
            bind = partial(_launch_on, buffers, number, list(movable))
            routine = device.routine([schedule.launches[number].choice], [x.nbytes for x in self._movable], bind)
            steps[number] = steps[number]._replace(launch=partial(routine, self._movable))
        self._replay, self._fill = device.capture(steps), _filling(buffers)
        # Each input and output has its buffer, its spec, and any slot among the movable ones.
        self._inputs = [
            (buffers.of(x), x.spec, slots.get(x)) if x in schedule.memory.offsets else None for x in graph.inputs
        ]
        self._outputs = [(buffers.of(y), y.spec, slots.get(schedule.root_of(y))) for y in graph.outputs]

    def forget_what_is_kept(self) -> None:
        """Note that something else has used the memory of what is kept between calls."""
        self._filled_from = None

    def refreshed(self) -> Buffers:
        """Return its buffers, with all that is kept between calls up to date."""
        if self._filled_from is None:
            for value, array in self._buffers.schedule.arrays.items():
                self._device.write(self._buffers.of(value), value.spec, array)
        versions = [variable._version for variable in self._sources]
        # Another library that shares a Variable's memory can write to it without notice.
        if self._filled_from != versions or any(variable._exported for variable in self._sources):
            self._fill()
            self._filled_from = versions
        return self._buffers

    def run(self, inputs: Sequence[Any]) -> list[Tensor]:
        """Replay the launches on these arguments, and return the results. The caller has the device to itself."""
        self.refreshed()
        for log, choices in self._logs:
            log.latest = choices
        in_scratch = self._movable.copy()
        try:
            self._take(inputs)
            if self._word is None:
                self._replay()
            else:
                status.launch_checked(self._replay_writes, self._word, self._sets_word)
            return self._results()
        finally:  # It must not keep the caller's memory alive.
            self._movable[:] = in_scratch

    def _take(self, inputs: Sequence[Any]) -> None:
        """Put the arguments where the launches read them, and give the movable results new buffers."""
        for x, target in zip(inputs, self._inputs, strict=True):
            if target is not None:
                buffer, spec, slot = target
                if slot is not None and (own := _lying_as(x, spec)):
                    self._movable[slot] = own
                else:
                    copy_in(x, buffer, spec, self._device)
        for _, _, slot in self._outputs:
            if slot is not None:
                self._movable[slot] = self._device.allocate(self._movable[slot].nbytes)

    def _results(self) -> list[Tensor]:
        device, results = self._device, []
        for buffer, spec, slot in self._outputs:
            if slot is None:  # It is copied, so that the next call does not overwrite it.
                results.append(Tensor(spec, device, device.allocate(spec.nbytes)))
                device.copy(results[-1]._storage, buffer)
            else:
                results.append(Tensor(spec, device, self._movable[slot]))
        return results

    def _replay_writes(self) -> None:
        """Replay launches that write Variables. They refresh what is derived from those too."""
        for variable in self._written:
            if variable._borrowers:
                sharing.before_writing(variable)
        try:
            # Ctrl-C could stop the host between two launches that write Variables. A GPU gets them all in one call.
            with nullcontext() if self._device.asynchronous else uninterrupted():
                self._replay()
        finally:  # Only now, or another thread could derive values from the old ones and take them for the new.
            for variable in self._written:
                variable._version += 1
        self._filled_from = [variable._version for variable in self._sources]


def _choices_by_log(schedule: Schedule) -> list[tuple[ChoiceLog, Any]]:
    """Return each convolution layer's log, with what it is to say after a replay."""
    logs: dict[ChoiceLog, ChoiceLog] = {}
    for scope, choice in (each for placed in schedule.launches for each in placed.by_scope()):
        if scope.log is not None:
            logs.setdefault(scope.log, ChoiceLog(scope.log.first)).note(choice, scope, schedule.device)
    return [(log, noted.latest) for log, noted in logs.items() if noted.latest]


def _filling(buffers: Buffers) -> Launch:
    """Return the launch that computes the derived values, and then packs the filters."""
    schedule, filling = buffers.schedule, buffers.schedule.filling
    launches = [schedule.device.capture(buffers._replace(schedule=filling).steps())] if filling else []
    for packed, number in {packed: number for number, packed in schedule.packed.items()}.items():
        node, choice = schedule.launches[number]
        filter = buffers.of(node.inputs[1])
        launches.append(Binding.of(choice).bind_packing(choice.problem, filter, buffers.lasting[packed]))
    return in_order(launches)


def _movable(schedule: Schedule) -> dict[Value, list[int]]:
    """Return the large inputs and outputs that need no copy, each with the launches that touch it.

    A GPU's graph fixes every address, and a step that writes Variables might change its own arguments.
    """
    graph, root_of = schedule.graph, schedule.root_of
    if schedule.device.asynchronous or graph.writes.keys() - {graph.status_word}:
        return {}
    results = Counter(map(root_of, graph.outputs))
    whole = [root_of(y) for y in graph.outputs if y.spec.nbytes == root_of(y).spec.nbytes]
    values = [x for x in graph.inputs if x not in results]
    values += [y for y in whole if results[y] == 1 and y not in graph.inputs]
    found = {x: list[int]() for x in values if x in schedule.memory.offsets and x.spec.nbytes >= USED_IN_PLACE}
    for number, (node, choice) in enumerate(schedule.launches if found else ()):
        for value in found.keys() & set(map(root_of, (*node.inputs, *node.outputs))):
            found[value].append(number)
            if not (isinstance(choice.binding, Binding) and choice.binding.solver.takes_placeholders):
                del found[value]
    return found


def _launch_on(buffers: Buffers, number: int, values: Sequence[Value], given: Sequence[Buffer]) -> Launch:
    return buffers._replace(moved=dict(zip(values, given, strict=True))).step(number).launch


def _lying_as(x: Any, spec: Spec) -> Buffer | None:
    """Return the memory of an argument on the host, if it lies as this dense spec says."""
    if isinstance(x, Tensor):
        return x._storage if x._spec == spec else None
    if type(x) is not np.ndarray or x.dtype != spec.dtype or not x.flags.aligned:
        return None
    if not (nested := x.transpose(spec.order)).flags.c_contiguous:
        return None
    return Buffer(nested.reshape(-1).view(UINT8), 0, x.nbytes, x.ctypes.data)


def copy_in(x: Any, buffer: Buffer, spec: Spec, device: Device) -> None:
    """Copy an argument to its place in the arena. One that lies otherwise is rearranged on the way, by the device."""
    if not isinstance(x, Tensor):
        array = np.asarray(x)
        if array.ndim < 2 or (given := spec.in_order(order_of(array.shape, array.strides))) == spec:
            return device.write(buffer, spec, array)
        if not device.on_host:
            x = upload(array.astype(spec.dtype, copy=False), device)
        elif (own := _lying_as(array, given)) and not own.address % device.alignment:
            x = Tensor(given, device, own)
        else:  # One more copy of it would be beyond a memory limit.
            return device.write(buffer, spec, array)
    if x._spec.layout == spec.layout:
        return device.copy(buffer, x._storage)
    choice = device.choose(Problem(Elementwise.copying(spec.dtype, spec.dtype, spec.order), (x._spec,)), Scope())
    device.bind(choice, [x._storage], [buffer], device.allocate(choice.workspace_bytes))()
