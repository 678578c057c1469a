"""One direction of one recurrent layer over a whole sequence, with its gradient through time.

The inputs are projected for all steps at once. A step is then one product and one elementwise kernel in each direction
of differentiation, and the weights' gradients are one product over all steps. A step finds its part of a sequence by
an index that is data, not by a slice, so that every step runs the same kernel.
"""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

from minidl.core import shapes
from minidl.core.dispatch import apply
from minidl.core.elementwise import Elementwise, compute
from minidl.core.op import Call, Gradients, Op
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import INT64, DType, widened
from minidl.ir.expr import Expr
from minidl.ir.spec import Spec
from minidl.ops.arranging import split
from minidl.ops.dense import Linear, linear, linear_operands
from minidl.ops.indexing import Take, as_data, rows_at
from minidl.ops.pointwise import relu, sigmoid, tanh, where
from minidl.ops.products import Matmul, has_gradient, zero_unless
from minidl.support.errors import ShapeError

_T = TypeVar("_T")
Tensors = Sequence[Tensor]
Exprs = Sequence[Expr]


class StepGradients(NamedTuple):
    """The gradients of one step, gate by gate."""

    by_input: Exprs
    by_hidden: Exprs
    by_state: Sequence[Expr | None]  # apart from what reaches the hidden state through its product


class Cell(NamedTuple):
    """`forward(inputs, hiddens, states)` gives the new states and `saved` tensors; `backward(gradients, saved)`."""

    gates: int
    states: int
    saved: int
    forward: Callable[[Tensors, Tensors, Tensors], tuple[Tensors, Tensors]]
    backward: Callable[[Exprs, Exprs], StepGradients]


def _plain(activation: Callable[[Any], Tensor], gradient: Callable[[Expr, Expr], Expr]) -> Cell:
    def forward(x: Tensors, h: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
        y = activation(x[0] + h[0])
        return [y], [y]

    return Cell(1, 1, 1, forward, lambda g, saved: StepGradients(*([gradient(g[0], saved[0])],) * 2, [None]))


def _lstm_forward(x: Tensors, h: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
    i, f, g, o = (squash(a + b) for squash, a, b in zip((sigmoid, sigmoid, tanh, sigmoid), x, h, strict=True))
    memory = f * states[1] + i * g
    shown = tanh(memory)
    return [o * shown, memory], [i, f, g, o, shown, states[1]]


def _lstm_backward(gradients: Exprs, saved: Exprs) -> StepGradients:
    dh, (i, f, g, o, shown, old) = gradients[0], saved
    dc = gradients[1] + dh * o * (1 - shown * shown)
    gates = [dc * g * i * (1 - i), dc * old * f * (1 - f), dc * i * (1 - g * g), dh * shown * o * (1 - o)]
    return StepGradients(gates, gates, [None, dc * f])


def _gru_forward(x: Tensors, h: Tensors, states: Tensors) -> tuple[Tensors, Tensors]:
    r, z = sigmoid(x[0] + h[0]), sigmoid(x[1] + h[1])
    n = tanh(x[2] + r * h[2])
    return [n + z * (states[0] - n)], [r, z, n, h[2], states[0]]


def _gru_backward(gradients: Exprs, saved: Exprs) -> StepGradients:
    dh, (r, z, n, proposed, old) = gradients[0], saved
    dn = dh * (1 - z) * (1 - n * n)
    dr, dz = dn * proposed * r * (1 - r), dh * (old - n) * z * (1 - z)
    return StepGradients([dr, dz, dn], [dr, dz, dn * r], [dh * z])


CELLS = {
    "tanh": _plain(tanh, lambda g, y: g * (1 - y * y)),
    "relu": _plain(relu, lambda g, y: expr.where(y > 0, g, 0)),
    "lstm": Cell(4, 2, 6, _lstm_forward, _lstm_backward),
    "gru": Cell(3, 1, 5, _gru_forward, _gru_backward),
}


@dataclass(frozen=True)
class _Steps(Op):
    """From (projected inputs, weight, bias, lengths, *states) to (hidden states, *last states, *each step's gates).

    Its gradient is written out, since a derived one would take a product for the weight's gradient at every step.
    Without `masked`, the lengths are unread.
    """

    family = "matmul"
    cell: Cell
    reverse: bool
    masked: bool

    @property
    def result_count(self) -> int:
        return 1 + self.cell.states

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (count, batch, _), width, narrow = inputs[0].shape, inputs[1].shape[1], inputs[0].dtype
        state = Spec((batch, width), widened(narrow))
        return Spec((count, batch, width), narrow), *[state] * (self.cell.states + count * self.cell.saved)

    def _steps(self, count: int) -> range:
        return range(count)[:: -1 if self.reverse else 1]

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        projected, weight, bias, lengths, *states = inputs
        (count, batch, width), narrow, gates = projected.shape, projected.dtype, self.cell.gates
        biases, hidden = split(bias, gates), states[0].astype(narrow)
        outputs: dict[int, Tensor] = {}
        saved: list[Tensor] = []
        for step in self._steps(count):
            index = as_data(step, 1, projected)
            row = rows_at(projected, index).reshape(batch, width)
            products = split(linear(hidden, weight), gates, 1)
            x = [part.astype(widened(narrow)) for part in split(row, gates, 1)]
            new, of_step = self.cell.forward(x, [h + b for h, b in zip(products, biases, strict=True)], states)
            if self.masked:
                new = [where(index < lengths.reshape(batch, 1), a, b) for a, b in zip(new, states, strict=True)]
            outputs[step] = hidden = new[0].astype(narrow)
            states = [shapes.stored(state) for state in new]
            saved += map(shapes.stored, of_step)
        y = shapes.concatenate([outputs[step] for step in range(count)])
        return y.reshape(count, batch, width // gates), *states, *saved

    def _gate_positions(self, inputs: Sequence[Spec]) -> range:
        first = len(inputs) + self.result_count
        return range(first, first + inputs[0].shape[0] * self.cell.saved)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (*range(len(inputs) + 1), *self._gate_positions(inputs))

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        """A step's kernel runs over (batch, gates, width), so what it carries on is held once for each gate."""
        weight, lengths, first, y = (call.saved[position] for position in (1, 3, 4, len(call.specs)))
        saved = [call.saved[position] for position in self._gate_positions(call.specs)]
        (count, batch, width), gates, narrow, wide = y.shape, self.cell.gates, y.dtype, first.dtype
        dy, *carried = (
            shapes.full(like.shape, 0, like.dtype, y._device) if g is None else g
            for g, like in zip(outputs, (y, *[first] * self.cell.states), strict=False)
        )
        dy, carried = dy.transpose(1, 0, 2), [g.reshape(batch, 1, width) for g in carried]
        gate = shapes.positions(shapes.full((1, gates, 1), 0, wide, y._device), 1)
        through_product = shapes.full((batch, width), 0, narrow, y._device)
        by_input: dict[int, Tensor] = {}
        by_hidden: dict[int, Tensor] = {}
        for step in reversed(self._steps(count)):
            index, of_step = as_data(step, gates, y), [saved.pop() for _ in range(self.cell.saved)][::-1]
            dh = apply(Take(1), dy, index)[0].astype(wide) + through_product.reshape(batch, 1, width)
            arriving = [dh if carried[0] is None else dh + carried[0], *carried[1:]]
            terms = [gate, *arriving, *(x.reshape(batch, 1, width) for x in of_step)]
            if self.masked:
                terms += [index.reshape(gates, 1), lengths.reshape(batch, 1, 1)]
            by_input[step], by_hidden[step], *carried = self._step_back(terms, narrow, wide, call.selected)
            through_product = by_hidden[step].reshape(batch, gates * width) @ weight

        def joined(by_step: dict[int, Tensor]) -> Tensor:
            return shapes.concatenate([by_step[step] for step in range(count)]).reshape(count * batch, gates * width)

        d_input = joined(by_input)
        d_hidden = d_input if by_hidden[0] is by_input[0] else joined(by_hidden)
        start = first.astype(narrow).reshape(1, batch, width)
        before = shapes.concatenate([y[1:], start] if self.reverse else [start, y[:-1]]).reshape(count * batch, width)
        if call.selected:
            before = zero_unless(has_gradient(d_hidden, 1), before)
        (d_weight,) = apply(Matmul(transpose_a=True), d_hidden, before)
        d_first = through_product.astype(wide) if carried[0] is None else through_product + carried[0][:, 0]
        d_bias, d_others = d_hidden.astype(wide).sum(0), [g[:, 0] for g in carried[1:]]
        return [d_input.reshape(call.specs[0].shape), d_weight, d_bias, None, d_first, *d_others]

    def _step_back(self, terms: Tensors, narrow: DType, wide: DType, selected: bool) -> list[Any]:
        """The gradients by the input's gates, by the hidden state's, and by each old state that has one of its own."""
        states = self.cell.states

        def formulas(gate: Expr, *rest: Expr) -> list[Expr | None]:
            arriving = rest[:states]
            step = self.cell.backward(arriving, rest[states : states + self.cell.saved])
            found = [_of_gate(gate, step.by_input), _of_gate(gate, step.by_hidden), *step.by_state]
            if selected:  # A state that nothing uses passes no gradient back, even if it is NaN.
                unused = functools.reduce(Expr.__and__, [g.equals(0) for g in arriving])
                found = [None if each is None else expr.where(unused, 0, each) for each in found]
            if not self.masked:
                return found
            idle: list[expr.Term] = [0, 0, *arriving]
            return [expr.where(rest[-2] < rest[-1], 0 if a is None else a, b) for a, b in zip(found, idle, strict=True)]

        found = formulas(*(expr.arg(position, x.dtype) for position, x in enumerate(terms)))
        results: dict[Expr | None, Tensor | None] = {None: None}
        for number, formula in enumerate(found):
            if formula is not None and formula not in results:
                result = apply(Elementwise(formula, narrow if number < 2 else wide), *terms)[0]
                results[formula] = result if number < 2 else shapes.stored(result)
        return [results[formula] for formula in found]


def _of_gate(gate: Expr, values: Exprs) -> Expr:
    chosen = values[0]
    for number, value in enumerate(values[1:], 1):
        chosen = expr.where(gate.equals(number), value, chosen)
    return chosen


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
        (projected,), wide = apply(Linear(), x, weight_ih, *biases[:1]), widened(x.dtype)
        bias = biases[1].astype(wide) if biases else shapes.full(weight_hh.shape[:1], 0, wide, x._device)
        counts = lengths[0] if lengths else shapes.full((), len(x), INT64, x._device)
        op = _Steps(CELLS[self.cell], self.reverse, self.has_lengths)
        y, *rest = apply(op, projected, weight_hh, bias, counts, *(state.astype(wide) for state in states))
        if lengths:
            y = compute(expr.where, shapes.positions(y, 0) < counts.reshape(counts.size, 1), y, 0)
        return [y, *(last.astype(state.dtype) for last, state in zip(rest, states, strict=False))]

    def spreads_infinities(self) -> bool:
        return True


def recur(
    cell: str, x: Tensor, weights: Sequence[Any], states: Tensors, lengths: Tensor | None, reverse: bool
) -> tuple[Tensor, Tensors]:
    """Apply `Recurrence` with the weights (weight_ih, weight_hh, bias_ih, bias_hh). The biases may both be None."""
    weight_ih, weight_hh, *biases = weights
    x, weight_ih = linear_operands(x, weight_ih, None)
    op = Recurrence(cell, reverse, biases[0] is not None, lengths is not None)
    rest = [each for each in (*biases, *states, lengths) if each is not None]
    y, *last = apply(op, x, weight_ih, weight_hh.astype(x.dtype), *rest)
    return y, last
