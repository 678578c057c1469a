"""Op: an operation with its gradient rule."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidl.core.tensor import Tensor
from minidl.ir.operation import Operation
from minidl.ir.spec import Spec
from minidl.support.errors import StateError

Gradients = Sequence[Tensor | None]


class Call(NamedTuple):
    """What a gradient rule knows of the call that it differentiates."""

    specs: tuple[Spec, ...]  # The inputs' specs.
    saved: dict[int, Tensor]  # The tensors that `Op.saves` asked for, by their positions.
    needs_grad: tuple[bool, ...]  # Whether each input needs a gradient.
    selected: bool = False  # Whether later ops may drop parts of the output, which then have a gradient of 0.


@dataclass(frozen=True)
class Op(Operation):
    """An operation that can be applied to tensors, and so has a gradient rule."""

    @property
    def runs_users_code(self) -> bool:
        """Whether its rules may run code from outside minidl, which a trace must then follow."""
        return not type(self).__module__.startswith("minidl.")

    def saves(self, *inputs: Spec) -> Sequence[int]:
        """Return the positions, among the inputs and then the outputs, of what the gradient rule reads."""
        return ()

    def copies(self, *inputs: Spec) -> Sequence[int]:
        """Which inputs the output's values are all taken from, perhaps cast. There are none if it computes any."""
        return ()

    def drops_infinities(self) -> bool:
        """Whether the op keeps the largest or the least of some values, so that an infinite one can lose."""
        return False

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        """Whether parts of the inputs may never reach the loss, given whether that holds for the output."""
        return later

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        """The inputs' gradients from those of the outputs (None for an output without one), made of other ops.

        A gradient may have a shape that its input broadcasts to. The Tape then sums it over the broadcast axes.
        """
        raise StateError(f"{self.name} has no gradient. Put ops.stop_gradient on its inputs.")


@dataclass(frozen=True)
class Composite(Op):
    """An op that runs as other ops but has a gradient rule of its own, which is cheaper or steadier than theirs."""

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError
