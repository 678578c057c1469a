"""Recording which plans a piece of plain code runs, so that they can be run again without that code.

Unlike a trace, a recording is made while the code really runs, and nothing is fused or reordered. A replay therefore
gives the same bits, and it lets go of each tensor after its last use.
"""

from __future__ import annotations

from collections.abc import Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

from minidl.core.fusing import Plan
from minidl.core.settings import current_scope, scope_variable
from minidl.core.tensor import Tensor, Variable, next_number
from minidl.ir.scope import Scope
from minidl.support.errors import MinidlError


class _Step(NamedTuple):
    """One plan. Its outputs take the next slots."""

    plan: Plan
    scope: int  # The position of its scope among the given ones.
    changes: dict[str, Any] | None  # The settings and the engine, if the code had entered a block with its own.
    inputs: list[int]
    dead: list[int]  # The slots that no later step reads.


class Replay(NamedTuple):
    """A function from tensors and scopes like those of the recording to its results."""

    steps: list[_Step]
    constants: list[Tensor]
    unused: list[int]  # The given tensors that no step reads, or reads from another slot.
    results: list[int]

    def __call__(self, tensors: list[Any], scopes: Sequence[Scope]) -> list[Tensor]:
        """Return the results. The list of tensors is taken over, and becomes the slots after the constants."""
        tensors[:0], scope = self.constants, current_scope()
        for slot in self.unused:
            tensors[slot] = None
        pick, token = tensors.__getitem__, scope_variable.set(scope)
        try:
            for plan, position, changes, inputs, dead in self.steps:
                scope = scopes[position]
                scope_variable.set(scope._replace(**changes) if changes else scope)
                tensors += plan([*map(pick, inputs)])
                for slot in dead:
                    tensors[slot] = None
        except MinidlError as error:
            error.where = error.where or scope.where
            raise
        finally:
            scope_variable.reset(token)
        return [tensors[slot] for slot in self.results]


class Recording:
    """Collects the plans that run on some given tensors. It is spoilt by anything that a replay would not repeat."""

    def __init__(self, tensors: Sequence[Tensor], scopes: Sequence[Scope]) -> None:
        self.is_spoilt = False
        self._slots = {x._id: slot for slot, x in enumerate(tensors)}  # Constants count down from -1.
        self._scopes = {id(scope): position for position, scope in enumerate(scopes)}
        self._by_layers = {id(scope.layers): position for position, scope in enumerate(scopes)}
        self._given, self._count, self._start = len(tensors), len(tensors), next_number()
        self._steps: list[_Step] = []
        self._constants: list[Tensor] = []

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
                self._constants.insert(0, x)
        position, changes = self._scopes.get(id(scope)), None
        if position is None:
            position = self._by_layers.get(id(scope.layers), -1)
            changes = {"settings": scope.settings, "engine": scope.engine}
        slots = range(self._count, self._count + len(outputs))
        self._steps.append(_Step(plan, position, changes, [self._slots[x._id] for x in inputs], list(slots)))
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
        return Replay(self._steps, self._constants, unused, [slot + shift for slot in slots])


recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


def spoil_recording() -> None:
    """Tell any open recording that the code has looked at a value, or changed something."""
    if (open_recording := recording.get()) is not None:
        open_recording.is_spoilt = True
