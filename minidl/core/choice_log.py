"""The record of a convolution layer's algorithms, which its `plans` reports."""

from __future__ import annotations

from typing import NamedTuple

from minidl.core.device import Device
from minidl.ir.operation import Choice
from minidl.ir.scope import Scope


class Choices(NamedTuple):
    """The choice for each direction of one call of a layer."""

    by_direction: dict[str, Choice]
    scope: Scope  # It has no layers and no log, which would keep the model alive in a circle.
    device: Device


class ChoiceLog:
    """The choices made for a convolution layer's latest input."""

    latest: Choices | None = None
    _noted: tuple[int, dict[str, Choice]] = 0, {}  # The identity of the last noted call's scope, and its choices.

    def __init__(self, first: str = "forward") -> None:
        self.first = first  # The direction that the layer's forward runs.

    def note(self, choice: Choice, scope: Scope, device: Device) -> None:
        direction = choice.problem.op.direction
        if direction == self.first:
            self._noted = _, choices = id(scope), {direction: choice}
            bare = tuple.__new__(Scope, (scope.settings, (), scope.engine, None, *scope[4:]))  # `_replace` is slow.
            self.latest = tuple.__new__(Choices, (choices, bare, device))
        elif direction and (noted := self._noted)[0] == id(scope):
            noted[1][direction] = choice

    def __deepcopy__(self, memo: object) -> ChoiceLog:
        return ChoiceLog(self.first)
