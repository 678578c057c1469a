"""Ops of the user's own: a function of tensors, and the rule for its gradient."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core import shapes
from minidl.core.conversion import operands
from minidl.core.dispatch import note_on_tapes, open_tapes, untaped
from minidl.core.movement import StopGradient
from minidl.core.op import Call, Gradients, Op
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor, next_number
from minidl.ir.dtypes import FLOATS
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.ops.pointwise import stop_gradient
from minidl.support.errors import ArgumentError, DTypeError, ShapeError, StateError


@dataclass(frozen=True, eq=False)
class Custom(Op):
    """One call of a user's op, as a tape knows it. A graph holds the ops that the function ran, not this one."""

    label: str
    rule: Callable[..., Any]
    count: int  # Of its outputs.
    several: bool  # Whether the function returned a tuple.
    drops: bool  # Whether any op that it ran drops values.
    others: int  # How many of the last inputs are tensors that the function had from an option or a closure.

    @property
    def runs_users_code(self) -> bool:
        return True

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return range(len(inputs) + self.count)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return later or self.drops

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        saved, given = list(call.saved.values()), len(call.specs) - self.others
        if any(call.needs_grad[given:]):
            raise ArgumentError(
                f"{self.label} reads a tensor from a keyword or a closure, which its rule can give no gradient. Pass "
                "it as a positional input or, if it is meant as a constant, through ops.stop_gradient."
            )
        inputs, ys = saved[:given], tuple(saved[-self.count :])
        dys = tuple(shapes.zeros(y, y) if dy is None else dy for y, dy in zip(ys, outputs, strict=True))
        found = self.rule(dys, ys, *inputs) if self.several else self.rule(dys[0], ys[0], *inputs)
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) != len(inputs):
            raise ArgumentError(
                f"the gradient of {self.label} must return one value for each of its {len(inputs)} inputs, None for "
                f"one without a gradient, but returned {len(found)}."
            )
        found = (*found, *[None] * self.others)
        return [None if g is None else self._checked(g, inputs[n], n, (*inputs, *dys)) for n, g in enumerate(found)]

    def _checked(self, gradient: Any, x: Tensor, position: int, sources: Sequence[Tensor]) -> Tensor:
        _, tensor = operands(x, gradient)
        if tensor.shape != x.shape:
            raise ShapeError(
                f"the gradient of {self.label} has shape {tensor.shape} for input {position}, of shape {x.shape}. "
                "Where an input was broadcast, sum over the axes that it lacks."
            )
        if not isinstance(gradient, Tensor):
            note_on_tapes(_FromArray(self.label), sources, (tensor,))
        return tensor.astype(x.dtype)


@dataclass(frozen=True)
class _FromArray(Op):
    """Ties a gradient that a user's rule has computed with NumPy to the tensors that it is a function of."""

    label: str

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        raise StateError(f"{self.label} has no second derivative, as its rule returns an array. Write the rule in ops.")


class _FunctionTape(Tape):
    """The tape of a user's function. `older` gains the floats that it reads and that were made before it began."""

    def __init__(self) -> None:
        super().__init__()
        self.older: dict[int, Tensor] = {}
        self._start = next_number()

    def _note(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scope: Scope) -> None:
        super()._note(op, inputs, outputs, scope)
        if not isinstance(op, StopGradient) and any(y.dtype in FLOATS for y in outputs):
            self.older |= {x._id: x for x in inputs if x._id < self._start and x.dtype in FLOATS}


def with_gradient(rule: Callable[..., Any]) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """A decorator that makes a function of tensors an op, whose gradient is `rule(dy, y, *inputs, **options)`.

    Positional arguments are the tensors, and keywords are options. The rule returns a gradient, or None, for each
    input. If the function returns a tuple, `dy` and `y` are tuples. Both are written in ops, and so run on any device.
    A second derivative is that of the rule.
    """
    if not callable(rule):
        raise ArgumentError(f"with_gradient takes the function that gives the gradient, but got {rule!r}.")

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        label = getattr(function, "__name__", "an op")

        @functools.wraps(function)
        def op(*values: Any, **options: Any) -> Any:
            inputs = operands(*values)
            with untaped(), _FunctionTape() as inner:
                y = function(*inputs, **options)
            if {x._id for x in inner._trainable()} - {x._id for x in inputs}:
                raise ArgumentError(
                    f"{label} reads a trainable Variable that its rule can give no gradient. Pass it as an input."
                )
            several = isinstance(y, tuple | list)
            results = list(y) if several else [y]
            if not results or not all(isinstance(result, Tensor) for result in results):
                raise DTypeError(f"{label} must return a tensor or a tuple of them, but got {type(y).__name__}.")
            with untaped():  # Each gets an identity of its own, as the function may have returned one of its inputs.
                outputs = tuple(map(stop_gradient, results))
            for x in inputs:
                inner.older.pop(x._id, None)
            others = [x for x in inner.older.values() if any(tape._follows(x) for tape in open_tapes.get())]
            bound = functools.partial(rule, **options)
            call = Custom(label, bound, len(outputs), several, inner._drops_values(), len(others))
            note_on_tapes(call, [*inputs, *others], outputs)
            return outputs if several else outputs[0]

        return op

    return decorate
