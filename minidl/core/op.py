"""Op: an operation with its gradient rule, and perhaps a decomposition into other ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

from minidl.core.tensor import Tensor
from minidl.ir.layout import Order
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
    """An operation that can be applied to tensors.

    One that defines `decompose` needs no solver and no gradient rule, though it may have both.
    """

    derives_gradient: ClassVar[bool] = False  # Whether it has a decomposition and no gradient rule of its own.
    # Whether its solvers, and those of its gradient, take any layout in which the last axis is contiguous.
    takes_strided_rows: ClassVar[bool] = False
    # Whether plain mode runs its decomposition as fused kernels. One that grows with a length takes too long to lower.
    runs_fused: ClassVar[bool] = True
    _is_users: ClassVar[bool] = False

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls._is_users = not cls.__module__.startswith("minidl.")
        cls.has_decomposition = cls.decompose is not Op.decompose
        cls.derives_gradient = cls.has_decomposition and cls.gradient is Op.gradient

    def operand_order(self, position: int, *inputs: Spec) -> Order | None:
        x = inputs[position]
        if self.takes_strided_rows and x.strides[-1:] == (1,) and min(x.strides) >= 0 and not x.offset:
            return None
        return super().operand_order(position, *inputs)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Return the outputs, computed by other ops. This runs wherever no solver claims the op itself.

        It is a pure function of the inputs, and may run long after the call was traced. So it reads no Variable, looks
        at no value and draws no random state: the function that applies the op does that, and passes the results in.
        """
        raise NotImplementedError

    @property
    def result_count(self) -> int:
        """How many outputs of an op with a decomposition are results. The rest exist for its gradient rule to read.

        The rule is given the results' gradients alone. A second derivative gives the other outputs gradients too, and
        is derived from the decomposition, so that no saved value counts as a constant.
        """
        return 1

    @property
    def runs_users_code(self) -> bool:
        """Whether its rules may run code from outside minidl, which a trace must then follow."""
        return self._is_users

    @property
    def output_serves_as_input(self) -> bool:
        """Whether its gradient rule gives the same if it reads the output in place of the first input."""
        return False

    def saves(self, *inputs: Spec) -> Sequence[int]:
        """Return the positions, among the inputs and then the outputs, of what the gradient rule reads.

        A gradient that is derived from the decomposition takes zeros for any input that is left out.
        """
        return range(len(inputs)) if self.derives_gradient else ()

    def fuses_gradient(self, call: Call) -> bool:
        """Whether its gradient rule takes several launches, so that plain mode should run it as fused kernels."""
        return False

    def copies(self, *inputs: Spec) -> Sequence[int]:
        """Which inputs the output's values are all taken from, perhaps cast. There are none if it computes any."""
        return ()

    def drops_infinities(self) -> bool:
        """Whether the op keeps the largest or the least of some values, so that an infinite one can lose."""
        return False

    def spreads_infinities(self) -> bool:
        """Whether an infinite input reaches outputs of both signs, as it does in a product."""
        return self.contraction

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        """Whether parts of the inputs may never reach the loss, given whether that holds for the output."""
        return later

    def mixed_axes(self, position: int, *inputs: Spec) -> tuple[int, ...] | None:
        """Return the axes, counted from the end, along which each value of the first output reads all of an input.

        The input's other axes line up with the output's. None means that the op is not of this kind.
        """
        return None

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        """Return the inputs' gradients, given those of the outputs (None for an output without one).

        The rule is made of differentiable ops. A gradient may have a shape that its input broadcasts to, and the Tape
        then sums it over the broadcast axes.
        """
        raise StateError(f"{self.name} has no gradient. Put ops.stop_gradient on its inputs.")
