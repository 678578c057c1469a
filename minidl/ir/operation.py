"""Operation, and the values that pass between an operation and the solver that runs it."""

from __future__ import annotations

import functools
from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import ClassVar, NamedTuple, Self

from minidl.ir.layout import Order, Strides, row_major
from minidl.ir.spec import Spec


@dataclass(frozen=True)
class Operation:
    """What a node of a graph computes: attributes and a shape rule. It holds no buffer and knows no device.

    Those that users' code applies to tensors derive from `core.op.Op`, which adds the gradient rule.
    """

    family: ClassVar[str]  # Its name in an allow list.
    # Convolutions and matrix products: `apply` casts their operands to the precision that the settings ask for.
    contraction: ClassVar[bool] = False
    direction: ClassVar[str | None] = None  # Which of a convolution's three problems this is.
    collective: ClassVar[bool] = False  # Whether it waits for other ranks.
    has_decomposition: ClassVar[bool] = False  # Whether it is an `Op` that defines `decompose`.
    takes_views: ClassVar[bool] = False  # Whether its solvers read their inputs through any strides and offset.
    # Few ops define `is_view`, `needs_in_memory` or `core_problem`, so callers look here before they gather specs.
    may_be_view: ClassVar[bool] = False
    may_need_memory: ClassVar[bool] = False
    has_core: ClassVar[bool] = False

    # The compiler gives strides to each output that is to be written into a slice of a larger buffer.
    output_strides: tuple[Strides | None, ...] = field(default=(), kw_only=True, repr=False)

    def __init_subclass__(cls) -> None:
        cls.may_be_view = cls.is_view is not Operation.is_view
        cls.may_need_memory = cls.needs_in_memory is not Operation.needs_in_memory
        cls.has_core = cls.core_problem is not Operation.core_problem

    @property
    def name(self) -> str:
        return type(self).__name__

    @property
    def is_tuned(self) -> bool:
        """Whether the workspace limit and the preference govern the choice of its algorithm."""
        return self.contraction

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        """The outputs' specs. All validation happens here."""
        raise NotImplementedError

    def operand_order(self, position: int, *inputs: Spec) -> Order | None:
        """Return the order in which an input must be dense, or None if the solvers take it as it lies."""
        return None if self.takes_views else row_major(len(inputs[position].shape))

    def is_view(self, *inputs: Spec) -> bool:
        """Whether the output lies in the first input's buffer, so that nothing has to run."""
        return False

    def view_start(self, *inputs: Spec) -> int:
        """Return how many bytes into the first input's buffer that of a view starts."""
        return 0

    def writing_in(self, order: Order) -> Self | None:
        """Return this op with its output in an order, or None if its solvers cannot write that."""
        return None

    def reads_in_step(self, position: int, *inputs: Spec) -> bool:
        """Whether an input is read only at the offset being written, so that the output can take its buffer."""
        return False

    def needs_in_memory(self, position: int, *inputs: Spec) -> bool:
        """Whether fusion must store an input, and not compute it inside this op's kernel."""
        return False

    def core_problem(self, *inputs: Spec) -> Problem:
        """Return the problem without any work that the compiler has attached to it."""
        return Problem(self, inputs)

    def operations(self, *inputs: Spec) -> int:
        """The multiplications and additions of a contraction. Other ops are bound by memory, and count none."""
        return 0


class Problem(NamedTuple):
    """An op with the specs of its inputs: all that a solver needs, and nothing about the machine."""

    op: Operation
    inputs: tuple[Spec, ...]

    @property
    @functools.lru_cache(maxsize=4096)  # noqa: B019 - each pass asks again, as does each layer that repeats another
    def outputs(self) -> tuple[Spec, ...]:
        specs = self.op.infer(*self.inputs)
        if not self.op.output_strides:
            return specs
        pairs = zip(specs, self.op.output_strides, strict=True)
        return tuple(y if strides is None else Spec.strided(y.shape, y.dtype, strides) for y, strides in pairs)

    @property
    def core(self) -> Problem:
        return _core_of(self) if self.op.has_core else self

    @property
    def operations(self) -> int:
        return self.op.operations(*self.inputs)

    def as_taken(self) -> Problem:
        """Return the problem with each input in a layout that the op takes."""
        op, inputs = self
        specs = list(inputs)
        for position, spec in enumerate(inputs):
            if (order := op.operand_order(position, *inputs)) is not None:
                specs[position] = spec.in_order(order)
        return self if (taken := tuple(specs)) == inputs else Problem(op, taken)

    def __str__(self) -> str:
        return f"{self.op.name}({', '.join(map(str, self.inputs))})"


@functools.lru_cache(maxsize=256)
def _core_of(problem: Problem) -> Problem:
    return problem.op.core_problem(*problem.inputs)


@dataclass(frozen=True)
class Choice:
    """How a problem is run: the engine and the algorithm that a device has chosen for it."""

    problem: Problem
    engine: str
    algorithm: str
    workspace_bytes: int
    source: str  # "heuristic", "measured" or "database"
    passed_over: tuple[str, ...]  # Why each better engine or algorithm was not taken.
    binding: Hashable  # The device's own note of the solver and its candidate: see `tuning.solver.Binding`.

    def __repr__(self) -> str:
        return f"Choice({self.problem}: {self.engine} {self.algorithm}, {self.workspace_bytes} bytes, {self.source})"
