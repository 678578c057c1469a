"""Ops of the user's own: a function of tensors, and the rule for its gradient."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core import shapes
from minidl.core.conversion import operands
from minidl.core.dispatch import note_on_tapes, untaped
from minidl.core.op import Call, Gradients, Op
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor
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

    @property
    def runs_users_code(self) -> bool:
        return True

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return range(len(inputs) + self.count)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return later or self.drops

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        saved = list(call.saved.values())
        inputs, ys = saved[: -self.count], tuple(saved[-self.count :])
        dys = tuple(shapes.zeros(y, y) if dy is None else dy for y, dy in zip(ys, outputs, strict=True))
        found = self.rule(dys, ys, *inputs) if self.several else self.rule(dys[0], ys[0], *inputs)
        found = found if isinstance(found, tuple | list) else (found,)
        if len(found) != len(inputs):
            raise ArgumentError(
                f"the gradient of {self.label} must return one value for each of its {len(inputs)} inputs, None for "
                f"one without a gradient, but returned {len(found)}."
            )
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
            with untaped(), Tape() as inner:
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
            call = Custom(label, functools.partial(rule, **options), len(outputs), several, inner._drops_values())
            note_on_tapes(call, inputs, outputs)
            return outputs if several else outputs[0]

        return op

    return decorate
