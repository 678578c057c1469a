"""The record of a convolution layer's algorithms, which its `plans` reports."""

from __future__ import annotations

from typing import NamedTuple

from minidl.core.device import Device
from minidl.ir.operation import Choice
from minidl.ir.scope import Scope


class Choices(NamedTuple):
    """The choice for each direction of one call of a layer."""

    by_direction: dict[str, Choice]
    scope: Scope
    device: Device


class ChoiceLog:
    """The choices made for a convolution layer's latest input."""

    latest: Choices | None = None

    def __init__(self, first: str = "forward") -> None:
        self.first = first  # the direction that the layer's forward runs

    def note(self, choice: Choice, scope: Scope, device: Device) -> None:
        direction = choice.problem.op.direction
        if direction == self.first:
            self.latest = Choices({direction: choice}, scope, device)
        elif direction and self.latest and self.latest.scope is scope:
            self.latest.by_direction[direction] = choice

    def __deepcopy__(self, memo: object) -> ChoiceLog:
        return ChoiceLog(self.first)
