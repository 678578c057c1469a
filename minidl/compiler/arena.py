"""The Arena: the memory that a compiled function's programs share, within a limit or within what is free."""

import gc
import itertools
import math
import warnings
from collections.abc import Hashable, Sequence
from weakref import WeakSet, WeakValueDictionary

from minidl.compiler.executor import Executor
from minidl.compiler.limit import fitted, too_little_memory
from minidl.compiler.program import Program
from minidl.compiler.schedule import Schedule
from minidl.core.device import Buffer, Device
from minidl.core.tensor import Variable
from minidl.support.errors import DeviceMemoryError
from minidl.support.forks import Lock
from minidl.support.sizes import format_bytes

SHARE_OF_FREE = 0.9  # A step that must shrink leaves the rest of the free memory to kernels, libraries and the caller.
SURELY_FREE = 2**24  # Bytes. For less, the host is not asked how much it has.


class Arena:
    """One buffer that grows to fit the largest program. Whoever uses it holds `turn`.

    What programs keep between calls, such as 16-bit weights, has buffers of its own, which they share where it is the
    same. Under a limit, or once memory has run short, the arena is *tight*: that lies in the one buffer too, and is
    made again whenever another program has run.
    """

    def __init__(self, limit: int | None = None) -> None:
        self.limit, self.turn = limit, Lock()
        self.buffer: Buffer | None = None
        self._device: Device | None = None
        self._programs: WeakSet[Program] = WeakSet()  # Those that have run, or have been fitted to the limit.
        self._variables: WeakValueDictionary[int, Variable] = WeakValueDictionary()  # Of all traces, under a limit.
        self._latest: Executor | None = None
        self.is_tight, self._has_warned = limit is not None, False

    def __reduce__(self) -> tuple[type["Arena"], tuple[int | None]]:
        """A copy has the same limit, and no memory yet."""
        return Arena, (self.limit,)

    def make_way(self) -> None:
        """Give up the memory if it is tight, as a trace may need some for an optimiser's state or for a search."""
        if self.is_tight and self._device is not None:
            self._release(self._device)

    def fit(self, program: Program) -> None:
        """Give a program a schedule within the limit, or raise. It allocates nothing.

        Each program must fit beside the Variables of all the others. As far as it can, the schedule also leaves room
        for their arguments, so that one buffer serves them all.
        """
        if self.limit is None:
            return
        fastest = program.fastest
        self._variables.update({id(x): x for x in fastest.variables if x is not fastest.graph.status_word})
        unused = {each: self._unused_bytes(each.fastest) for each in (program, *self._programs)}
        room = self.limit - max(each.fastest.callers_bytes + nbytes for each, nbytes in unused.items())
        if program.schedule.own_bytes > room and (program.room is None or program.room > room):
            program.schedule, program.room = fitted(fastest, fastest.callers_bytes + room), room
        plans = [
            (each.schedule if each is program else fitted(each.fastest, self.limit - nbytes), nbytes)
            for each, nbytes in unused.items()
            if each.schedule.peak_bytes + nbytes > self.limit
        ]
        largest, beside = max(plans, key=lambda plan: plan[0].peak_bytes + plan[1], default=(program.schedule, 0))
        if largest.peak_bytes + beside > self.limit:
            raise too_little_memory(largest, f"its limit of {format_bytes(self.limit)}", beside)
        self._programs.add(program)

    def spare_bytes(self, schedule: Schedule) -> float:
        """Return what the limit leaves beside the Variables and a schedule's arguments and results."""
        return math.inf if self.limit is None else self.limit - schedule.callers_bytes - self._unused_bytes(schedule)

    def _unused_bytes(self, schedule: Schedule) -> int:
        """Return the size of the Variables that only other traces use, such as an optimiser's state."""
        others = set(self._variables.values()).difference(schedule.variables)
        return sum(schedule.allocated(x._spec.nbytes) for x in others if x.device is schedule.device)

    def executor_of(self, program: Program) -> Executor:
        """Return a program's executor, which serves until another is asked for. The caller has the device to itself."""
        executor = program.executor or self._bind(program)
        if self.is_tight and executor is not self._latest:
            executor.forget_what_is_kept()
            self._latest = executor
        return executor

    def _bind(self, program: Program) -> Executor:
        self.fit(program)
        wanted = program.schedule.peak_bytes
        # A model that holds its own compiled step keeps its memory, once it is dropped, until the collector runs.
        if (memory := self._memory_for(program.schedule)) is None and gc.collect():
            program.device.release_unused_memory()
        while (memory := memory or self._memory_for(program.schedule)) is None:
            if self.is_tight and self.buffer is None:  # There was nothing more to give up.
                _fit_to_free_memory(program)
            self.is_tight = True
            self._release(program.device)
        if program.schedule.peak_bytes < wanted and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"this compiled step would take {format_bytes(wanted)}, which {program.device} does not have free. It "
                f"now takes {format_bytes(program.schedule.peak_bytes)}, and more time: see its `explain`. Give "
                "md.compile a memory_limit to choose for yourself.",
                stacklevel=4,
            )
        kept, scratch = memory
        program.executor = Executor(program.schedule, program.buffers | kept, scratch)
        self._programs.add(program)
        return program.executor

    def _memory_for(self, schedule: Schedule) -> tuple[dict[Hashable, Buffer], Buffer] | None:
        """Return the buffers of what a schedule keeps, and that of the rest, or None if the device has too little."""
        device, nbytes = schedule.device, schedule.own_bytes if self.is_tight else schedule.arena_bytes
        if self.buffer is not None:
            passes_limit = self.buffer.nbytes > self.spare_bytes(schedule)
            if self._device is not device or self.buffer.nbytes < nbytes or passes_limit:
                self._release(device)
        kept = {} if self.is_tight else self._kept_by_others(schedule)
        missing = {} if self.is_tight else {name: size for name, size in schedule.kept.items() if name not in kept}
        # The results are allocated only to see that they fit, as a call would find that out after its writes.
        results = [y.spec.nbytes for y in schedule.graph.outputs]
        if (new := _if_free(device, [0 if self.buffer else nbytes, *missing.values(), *results])) is None:
            return None
        self.buffer, self._device = self.buffer or new[0], device
        if not self.is_tight:
            return kept | dict(zip(missing, new[1:], strict=False)), self.buffer
        *starts, end = itertools.accumulate(schedule.kept.values(), initial=0)
        parts = map(self.buffer.part, starts, schedule.kept.values())
        return dict(zip(schedule.kept, parts, strict=True)), self.buffer.part(end, schedule.arena_bytes)

    def _kept_by_others(self, schedule: Schedule) -> dict[Hashable, Buffer]:
        others = [program.executor.lasting for program in self._programs if program.executor]
        return {name: buffers[name] for buffers in others for name in schedule.kept if name in buffers}

    def _release(self, device: Device) -> None:
        """Give up all the memory. Each program is bound again when it next runs."""
        self.buffer = self._latest = None
        for program in self._programs:
            program.executor = None
        if self.is_tight:  # The device would keep the old buffer beside the new one.
            device.release_unused_memory()


def _fit_to_free_memory(program: Program) -> None:
    """Give a program a leaner schedule than the one whose memory could not be allocated, or raise."""
    device, schedule = program.device, program.schedule
    device.release_unused_memory()
    room = schedule.own_bytes - 1
    if (free := device.free_bytes()) is not None:
        room = min(room, free - sum(y.spec.nbytes for y in schedule.graph.outputs))
    leaner = fitted(program.fastest, schedule.callers_bytes + int(SHARE_OF_FREE * room))
    if leaner.own_bytes > room:
        raise too_little_memory(leaner, f"the memory that {device} has free")
    program.schedule = leaner


def _if_free(device: Device, sizes: Sequence[int]) -> list[Buffer] | None:
    """Return new buffers, or None if the device has too little memory. A host would promise more than it has."""
    if device.on_host and sum(sizes) >= SURELY_FREE and (free := device.free_bytes()) is not None and free < sum(sizes):
        return None
    try:
        return list(map(device.allocate, sizes))
    except DeviceMemoryError:
        return None
