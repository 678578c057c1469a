"""One direction of one recurrent layer over a whole sequence: one product for all the inputs, and then a loop.

A cell's step is written once, for tensors and for a kernel's scalar expressions alike.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from minidl.core import shapes
from minidl.core.dispatch import apply, open_tapes
from minidl.core.elementwise import compute, primitive
from minidl.core.op import Op
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import widened
from minidl.ir.spec import Spec
from minidl.ops.control.scan_op import Tensors, scan_tensors
from minidl.ops.dense import Linear, linear_operands
from minidl.ops.manipulation import split
from minidl.support.errors import ShapeError

_T = TypeVar("_T")
Terms = Sequence[Any]
Primitive = Callable[[str, Any], Any]  # It applies the primitive of that name to a term.


class Cell(NamedTuple):
    """A kind of recurrent cell: how many gates and states it has, and its step."""

    gates: int
    states: int
    # It returns the new states, given each gate's term from the input, its term from the hidden state, and the states.
    step: Callable[[Primitive, Terms, Terms, Terms], Terms]
    adds_terms: bool = True  # Whether it reads only the sum of each gate's two terms, so that one bias serves for both.


def _lstm(call: Primitive, x: Terms, h: Terms, states: Terms) -> Terms:
    i, f, g, o = (call(name, x[n] + h[n]) for n, name in enumerate(("sigmoid", "sigmoid", "tanh", "sigmoid")))
    memory = f * states[1] + i * g
    return [o * call("tanh", memory), memory]


def _gru(call: Primitive, x: Terms, h: Terms, states: Terms) -> Terms:
    r, z = call("sigmoid", x[0] + h[0]), call("sigmoid", x[1] + h[1])
    n = call("tanh", x[2] + r * h[2])
    return [n + z * (states[0] - n)]


CELLS = {
    "tanh": Cell(1, 1, lambda call, x, h, states: [call("tanh", x[0] + h[0])]),
    "relu": Cell(1, 1, lambda call, x, h, states: [call("relu", x[0] + h[0])]),
    "lstm": Cell(4, 2, _lstm),
    "gru": Cell(3, 1, _gru, adds_terms=False),
}


@dataclass(frozen=True)
class RecurrentSteps(Op):
    """From (projected inputs, weight, *bias, *states, *running) to every step's hidden state, and the last states.

    The states have at least 32 bits. Where `running`, of shape (steps, batch, 1), is False a sample keeps its state.
    For a solver of its gradient it also gives each step's product of the hidden state, and the states before it.
    """

    family = "matmul"
    runs_fused = False  # A tape then notes the loop itself, and backward need not run it again.
    cell: str
    reverse: bool
    has_bias: bool
    is_masked: bool

    @property
    def result_count(self) -> int:
        return 1 + CELLS[self.cell].states

    def operands(self, inputs: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T], Sequence[_T]]:
        """Return the inputs in groups: the sequences, the weight with any bias, and the states."""
        first_state, end = 2 + self.has_bias, len(inputs) - self.is_masked
        return [inputs[0], *inputs[end:]], inputs[1:first_state], inputs[first_state:end]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (projected, *_), _, states = self.operands(inputs)
        state, stack = states[0].shape, (projected.shape[0], *states[0].shape)
        lasts, olds = ([Spec(shape, each.dtype) for each in states] for shape in (state, stack))
        return Spec(stack, projected.dtype), *lasts, Spec(projected.shape, projected.dtype), *olds

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        sequences, weights, first = self.operands(inputs)
        cell, narrow, wide = CELLS[self.cell], inputs[0].dtype, first[0].dtype
        weights = [each.astype(narrow) for each in weights]  # A GPU would otherwise cast the bias at every step.

        def carried(states: Tensors) -> Tensors:
            """Return the states, after any 16-bit copy of the hidden one, which saves the product a launch."""
            return states if narrow == wide else [states[0].astype(narrow), *states]

        def step(carries: Tensors, rows: Tensors) -> tuple[Tensors, Tensors]:
            (product,), states = apply(Linear(), carries[0], *weights), carries[-cell.states :]
            x, h = ([gate.astype(wide) for gate in split(each, cell.gates, 1)] for each in (rows[0], product))
            new = cell.step(primitive, x, h, states)
            if self.is_masked:
                new = [compute(expr.where, rows[1], *pair) for pair in zip(new, states, strict=True)]
            new = carried(new)
            return new, [new[0], product, *states]

        last, (y, *kept) = scan_tensors(step, carried(first), sequences, len(inputs[0]), self.reverse)
        return y, *last[-cell.states :], *kept

    def operations(self, *inputs: Spec) -> int:
        return 2 * inputs[0].size * inputs[1].shape[1]

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (*range(len(inputs)), *range(len(inputs) + self.result_count, len(inputs) + len(self.infer(*inputs))))


@dataclass(frozen=True)
class Recurrence(Op):
    """From (x, weight_ih, weight_hh, *biases, *states, *lengths) to every step's hidden state, and the last states.

    Sequences are (steps, batch, ...). There are two biases or none. Beyond its length a sample keeps its state, and its
    output is zero.
    """

    family = "matmul"
    cell: str
    reverse: bool
    has_bias: bool
    has_lengths: bool
    is_taped: bool = False

    @property
    def runs_fused(self) -> bool:  # type: ignore[override]
        return not self.is_taped

    def operands(self, inputs: Sequence[_T]) -> tuple[Sequence[_T], Sequence[_T], Sequence[_T], Sequence[_T]]:
        """Return the inputs in groups: `x` with the two weights, the biases, the states and the lengths."""
        first_state, end = 3 + 2 * self.has_bias, len(inputs) - self.has_lengths
        return inputs[:3], inputs[3:first_state], inputs[first_state:end], inputs[end:]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (x, weight_ih, weight_hh), biases, states, lengths = self.operands(inputs)
        (projected,), cell = Linear().infer(x, weight_ih, *biases[:1]), CELLS[self.cell]
        if len(x.shape) != 3 or not x.shape[0]:
            raise ShapeError(f"sequences are (steps, batch, features), with at least one step, but got {x.shape}.")
        steps, batch, rows = projected.shape
        width = rows // cell.gates
        expected = [(cell.gates * width, width), *[(rows,)] * len(biases), *[(batch, width)] * cell.states]
        found = [each.shape for each in (weight_hh, *biases, *states)]
        if rows % cell.gates or found != expected or any(each.size != batch for each in lengths):
            raise ShapeError(f"expected a recurrent weight, biases and states of shapes {expected}, but got {found}.")
        return Spec((steps, batch, width), x.dtype), *(Spec(state.shape, state.dtype) for state in states)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        (x, weight_ih, weight_hh), biases, states, lengths = self.operands(inputs)
        wide = widened(x.dtype)
        if biases and CELLS[self.cell].adds_terms:
            biases = [biases[0].astype(wide) + biases[1]]
        (projected,) = apply(Linear(), x, weight_ih, *biases[:1])
        running = [shapes.positions(x, 0) < counts.reshape(counts.size, 1) for counts in lengths]
        op = RecurrentSteps(self.cell, self.reverse, len(biases) > 1, self.has_lengths)
        y, *rest = apply(op, projected, weight_hh, *biases[1:], *(state.astype(wide) for state in states), *running)
        if running:
            y = compute(expr.where, running[0], y, 0)
        return [y, *(last.astype(state.dtype) for last, state in zip(rest, states, strict=False))]

    def operations(self, *inputs: Spec) -> int:
        return 2 * math.prod(inputs[0].shape[:2]) * (inputs[1].size + inputs[2].size)

    def spreads_infinities(self) -> bool:
        return True


def recur(
    cell: str, x: Tensor, weights: Sequence[Any], states: Tensors, lengths: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensors]:
    """Apply `Recurrence` with the weights (weight_ih, weight_hh, bias_ih, bias_hh). The biases may both be None."""
    weight_ih, weight_hh, *biases = weights
    x, weight_ih = linear_operands(x, weight_ih, None)
    op = Recurrence(cell, reverse, biases[0] is not None, lengths is not None, bool(open_tapes.get()))
    rest = [each for each in (*biases, *states, lengths) if each is not None]
    y, *last = apply(op, x, weight_ih, weight_hh.astype(x.dtype), *rest)
    return y, last
