"""Op, and the values that pass between an op and the solver that runs it."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from minidl.core.errors import StateError
from minidl.core.spec import Spec

if TYPE_CHECKING:
    from minidl.core.device import Device
    from minidl.core.settings import Scope
    from minidl.core.tensor import Tensor

Gradients = Sequence["Tensor | None"]


class Call(NamedTuple):
    """What a gradient rule knows of the call that it differentiates."""

    specs: tuple[Spec, ...]  # of the inputs
    kept: dict[int, Tensor]  # what `Op.keeps` asked for, numbered through the inputs and then the outputs
    wanted: tuple[bool, ...]  # which inputs need a gradient
    selected: bool = False  # whether later ops may drop parts of the output, which then have a gradient of 0


@dataclass(frozen=True)
class Op:
    """An operation's attributes, its shape rule and its gradient rule. It holds no buffer and knows no device."""

    family: ClassVar[str]  # its name in an allow list
    # Convolutions and matrix products: `apply` hands them native layouts, in the precision that the settings ask for.
    contraction: ClassVar[bool] = False
    direction: ClassVar[str | None] = None  # set on the ops that `prefer` and the workspace limit govern
    collective: ClassVar[bool] = False  # whether it waits for other ranks

    @property
    def name(self) -> str:
        return type(self).__name__

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        """The outputs' specs. All validation happens here."""
        raise NotImplementedError

    def is_view(self, *inputs: Spec) -> bool:
        """Whether the output is the first input's bytes, so that nothing has to run."""
        return False

    def reads_in_step(self, position: int, *inputs: Spec) -> bool:
        """Whether an input is read only at the offset being written, so that the output can take its buffer."""
        return False

    def needs_in_memory(self, position: int, *inputs: Spec) -> bool:
        """Whether fusion must store an input, and not compute it inside this op's kernel."""
        return False

    def operations(self, *inputs: Spec) -> int:
        """The multiplications and additions of a contraction. Other ops are bound by memory, and count none."""
        return 0

    def keeps(self, *inputs: Spec) -> Sequence[int]:
        """Which inputs and outputs the gradient rule reads."""
        return ()

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        """Whether parts of the inputs may never reach the loss, given whether that holds for the output."""
        return later

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        """The inputs' gradients from those of the outputs (None for an output without one), made of other ops."""
        raise StateError(f"{self.name} has no gradient. Put ops.stop_gradient on its inputs.")


@dataclass(frozen=True)
class Composite(Op):
    """An op that runs as other ops but has a gradient rule of its own, which is cheaper or steadier than theirs."""

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
        raise NotImplementedError


class Problem(NamedTuple):
    """An op with the specs of its inputs: all that a solver needs, and nothing about the machine."""

    op: Op
    inputs: tuple[Spec, ...]

    @property
    def outputs(self) -> tuple[Spec, ...]:
        return self.op.infer(*self.inputs)

    @property
    def operations(self) -> int:
        return self.op.operations(*self.inputs)

    def __str__(self) -> str:
        return f"{self.op.name}({', '.join(map(str, self.inputs))})"


Launch = Callable[[], None]


def in_order(launches: Sequence[Launch]) -> Launch:
    def launch() -> None:
        for each in launches:
            each()

    return launch


@dataclass(frozen=True)
class Choice:
    """How a problem is run."""

    problem: Problem
    engine: str
    algorithm: str
    workspace_bytes: int
    source: str  # "heuristic", "measured" or "database"
    passed_over: tuple[str, ...]  # why each better engine or algorithm was not taken
    binding: Hashable  # the device's own note of the solver and its configuration

    def __repr__(self) -> str:
        return f"Choice({self.problem}: {self.engine} {self.algorithm}, {self.workspace_bytes} bytes, {self.source})"


class Choices(NamedTuple):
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
