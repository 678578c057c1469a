"""State that an optimiser or an Accumulator keeps on each of its Variables."""

from collections.abc import Collection
from typing import Any

from minidl.core.tensor import Variable


class SlotOwner:
    """Keeps state in slots on its Variables, so that the state moves with them. A copy takes its slots along."""

    _variables: Collection[Variable]

    def __getstate__(self) -> Any:
        return vars(self), [(v, v._slots[self]) for v in self._variables if self in v._slots]

    def __setstate__(self, state: Any) -> None:
        attributes, held = state
        for name, value in attributes.items():
            object.__setattr__(self, name, value)  # A wrapper's `__setattr__` would pass it on.
        for variable, slots in held:
            variable._slots[self] = slots


def idle_flags(variable: Variable) -> list[Variable]:
    """The flags of which one is set if a gradient of zeros is what a compiled `Accumulator.take` gives for none."""
    return [slots["idle"] for slots in variable._slots.values() if "idle" in slots] if variable._may_be_idle else []
