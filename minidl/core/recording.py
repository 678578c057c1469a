"""Recording which plans a piece of plain code runs, so that they can be run again without that code.

Unlike a trace, a recording is made while the code really runs, and nothing is fused or reordered. A replay therefore
gives the same bits. It makes no tensors but its results, and lets go of each buffer after its last use.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from minidl.core.device import Buffer, Device
from minidl.core.plan import Plan
from minidl.core.tensor import Tensor, Variable, new_tensor, next_number
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.support.errors import MinidlError


class _Step(NamedTuple):
    """One plan. Its outputs take the next slots."""

    plan: Plan
    scope: int  # The position among the given scopes of that of its layer.
    inputs: list[int]
    dead: list[int]  # The slots that no later step reads.


class Replay(NamedTuple):
    """A function from buffers and scopes like those of the recording to its results."""

    steps: list[_Step]
    constants: list[Buffer]
    unused: list[int]  # The given buffers that no step reads, or reads from another slot.
    results: list[tuple[Spec, Device, int]]  # Each has its slot.

    def __call__(self, slots: list[Any], scopes: Sequence[Scope]) -> list[Tensor]:
        """Return the results. The list of given buffers is taken over, and becomes the slots after the constants."""
        slots[:0], pick, scope = self.constants, slots.__getitem__, -1
        for slot in self.unused:
            slots[slot] = None
        try:
            for plan, scope, inputs, dead in self.steps:
                slots += plan.run([*map(pick, inputs)], scopes[scope])
                for slot in dead:
                    slots[slot] = None
        except MinidlError as error:
            error.where = error.where or scopes[scope].where
            raise
        return [new_tensor(spec, device, slots[slot]) for spec, device, slot in self.results]


class Recording:
    """Collects the plans that run on some given tensors. It is spoilt by anything that a replay would not repeat."""

    def __init__(self, tensors: Sequence[Tensor], scopes: Sequence[Scope]) -> None:
        self.is_spoilt = False
        self._slots = {x._id: slot for slot, x in enumerate(tensors)}  # Constants count down from -1.
        self._scopes = {id(scope.layers): position for position, scope in enumerate(scopes)}
        self._given, self._count, self._start = len(tensors), len(tensors), next_number()
        self._steps: list[_Step] = []
        self._constants: list[Buffer] = []

    def note(self, plan: Plan, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scope: Scope) -> None:
        if self.is_spoilt:
            return
        for x in inputs:
            if x._id not in self._slots:
                # Only the cache of numbers gives pure code a tensor that is neither given to it nor computed by it.
                if x._id > self._start or x.shape or isinstance(x, Variable):
                    self.is_spoilt = True
                    return
                self._slots[x._id] = ~len(self._constants)
                self._constants.insert(0, x._storage)
        slots, position = range(self._count, self._count + len(outputs)), self._scopes.get(id(scope.layers), -1)
        self._steps.append(_Step(plan, position, [self._slots[x._id] for x in inputs], list(slots)))
        self._slots.update(zip([y._id for y in outputs], slots, strict=True))
        self._count = slots.stop

    def finished(self, results: Sequence[Tensor]) -> Replay | None:
        """Return the replay that gives these results, if there can be one."""
        slots = [self._slots.get(y._id, -1) for y in results]
        if self.is_spoilt or min(slots, default=0) < 0:
            return None
        read_later, shift = set(slots), len(self._constants)
        for *_, inputs, dead in reversed(self._steps):
            dead[:] = [slot + shift for slot in {*inputs, *dead} - read_later]
            read_later.update(inputs)
            inputs[:] = [slot + shift for slot in inputs]
        unused = [slot + shift for slot in range(self._given) if slot not in read_later]
        made = [(y._spec, y.device, slot + shift) for y, slot in zip(results, slots, strict=True)]
        return Replay(self._steps, self._constants, unused, made)


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def spoil_recording() -> None:
    """Tell any open recording that the code has looked at a value, or changed something."""
    if (open_recording := recording.get()) is not None:
        open_recording.is_spoilt = True
