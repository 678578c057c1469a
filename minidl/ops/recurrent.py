"""One direction of one recurrent layer over a whole sequence, with its gradient through time.

The inputs are projected for all steps at once. A step is then one product and one elementwise kernel in each direction
of differentiation, and the weights' gradients are one product over all steps. A step's part of a sequence is a view
of a stored tensor, so every step runs the same kernel.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from minidl.core import shapes
from minidl.core.dispatch import apply
from minidl.core.elementwise import Elementwise, compute
from minidl.core.op import Call, Gradients, Op
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import INT64, DType, widened
from minidl.ir.spec import Spec
from minidl.ops.arranging import split
from minidl.ops.cells import CELLS, Cell, StepFormulas, step_formulas
from minidl.ops.dense import Linear, linear, linear_operands
from minidl.ops.products import Matmul, has_gradient, zero_unless
from minidl.support.errors import ShapeError

_T = TypeVar("_T")
Tensors = Sequence[Tensor]


@dataclass(frozen=True)
class _Steps(Op):
    """From (projected inputs, weight, bias, lengths, *states) to (hidden states, *last states, *what each step saves).

    Its gradient rule walks back through the steps itself, as a derived one would take a product for the weight's
    gradient at every step. Without `has_lengths`, the lengths are unread.
    """

    family = "matmul"
    runs_fused = False
    cell: Cell
    reverse: bool
    has_lengths: bool

    @property
    def result_count(self) -> int:
        return 1 + self.cell.states

    def _formulas(self, projected: Spec, selected: bool = False) -> StepFormulas:
        return step_formulas(self.cell, widened(projected.dtype), self.has_lengths, selected)

    def _order(self, count: int) -> range:
        return range(count)[:: -1 if self.reverse else 1]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (count, batch, _), width, narrow = inputs[0].shape, inputs[1].shape[1], inputs[0].dtype
        state, saved = Spec((batch, width), widened(narrow)), count * len(self._formulas(inputs[0]).saved)
        return Spec((count, batch, width), narrow), *[state] * (self.cell.states + saved)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        projected, weight, bias, lengths, *states = inputs
        (count, batch, width), narrow, gates = projected.shape, projected.dtype, self.cell.gates
        formulas, biases, hidden = self._formulas(projected._spec), split(bias, gates), states[0].astype(narrow)
        projected, numbers = shapes.stored(projected), _step_numbers(projected)
        outputs: dict[int, Tensor] = {}
        saved: list[Tensor] = []
        for step in self._order(count):
            operands = [*split(projected[step], gates, 1), *split(linear(hidden, weight), gates, 1), *biases, *states]
            operands += [numbers[step], lengths.reshape(batch, 1)]
            for formula in formulas.forward:
                compact, used = expr.compact(formula)
                operands += apply(Elementwise(compact, formula.dtype), *(operands[position] for position in used))
            outputs[step] = hidden = operands[formulas.states[0]].astype(narrow)
            states = [shapes.stored(operands[position]) for position in formulas.states]
            saved += [shapes.stored(operands[position]) for position in formulas.saved]
        y = shapes.concatenate([outputs[step] for step in range(count)])
        return y.reshape(count, batch, width // gates), *states, *saved

    def saves(self, *inputs: Spec) -> Sequence[int]:
        first_saved = len(inputs) + self.result_count
        return (*range(len(inputs) + 1), *range(first_saved, len(inputs) + len(self.infer(*inputs))))

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        """Walk back through the steps. A step's kernel runs over (batch, gates, width), and so does its carry."""
        weight, lengths, first, y = (call.saved[position] for position in (1, 3, 4, len(call.specs)))
        saved = list(call.saved.values())[len(call.specs) + 1 :]
        formulas = self._formulas(call.specs[0], call.selected)
        (count, batch, width), gates, narrow, wide = y.shape, self.cell.gates, y.dtype, first.dtype
        results = zip(outputs, (y, *[first] * self.cell.states), strict=True)
        dy, *carried = (shapes.zeros(like, y) if g is None else g for g, like in results)
        dy, numbers, carried = shapes.stored(dy), _step_numbers(y), [g.reshape(batch, 1, width) for g in carried]
        gate = shapes.positions(shapes.full((1, gates, 1), 0, wide, y._device), 1)
        through_product = shapes.full((batch, width), 0, narrow, y._device)
        by_input: dict[int, Tensor] = {}
        by_product: dict[int, Tensor] = {}
        for step in reversed(self._order(count)):
            of_step = [saved.pop() for _ in formulas.saved][::-1]
            from_output = shapes.broadcast_to(dy[step, :, None], (batch, gates, width))
            dh = from_output.astype(wide) + through_product.reshape(batch, 1, width)
            arriving = [dh if carried[0] is None else dh + carried[0], *carried[1:]]
            operands = [gate, *arriving, *(x.reshape(batch, 1, width) for x in of_step)]
            operands += [numbers[step], lengths.reshape(batch, 1, 1)] if self.has_lengths else []
            by_input[step], by_product[step], *carried = _step_gradients(formulas, operands, narrow)
            through_product = by_product[step].reshape(batch, gates * width) @ weight

        def joined(by_step: dict[int, Tensor]) -> Tensor:
            return shapes.concatenate([by_step[step] for step in range(count)]).reshape(count * batch, gates * width)

        d_input = joined(by_input)
        d_product = d_input if by_product[0] is by_input[0] else joined(by_product)
        start = first.astype(narrow).reshape(1, batch, width)
        before = shapes.concatenate([y[1:], start] if self.reverse else [start, y[:-1]]).reshape(count * batch, width)
        if call.selected:
            before = zero_unless(has_gradient(d_product, 1), before)
        (d_weight,) = apply(Matmul(), d_product.T, before)
        d_first = through_product.astype(wide) if carried[0] is None else through_product + carried[0][:, 0]
        d_bias, d_others = d_product.astype(wide).sum(0), [g[:, 0] for g in carried[1:]]
        return [d_input.reshape(call.specs[0].shape), d_weight, d_bias, None, d_first, *d_others]


def _step_numbers(sequence: Tensor) -> Tensor:
    """Return 0, 1, 2, ... in memory, so that a step's kernel loads its number and does not have it in its code."""
    return shapes.stored(shapes.positions(sequence, 0).reshape(len(sequence)))


def _step_gradients(formulas: StepFormulas, operands: Tensors, narrow: DType) -> list[Any]:
    """Return the gradients of the gates' inputs and products, and of each old state that has one of its own.

    Each takes all the operands, so that all have one shape and can share a kernel.
    """
    of_gates = [formulas.input_gradient, formulas.product_gradient]
    computed = {each: apply(Elementwise(each, narrow), *operands)[0] for each in dict.fromkeys(of_gates)}
    of_states = [
        None if each is None else shapes.stored(apply(Elementwise(each, each.dtype), *operands)[0])
        for each in formulas.state_gradients
    ]
    return [*(computed[each] for each in of_gates), *of_states]


@dataclass(frozen=True)
class Recurrence(Op):
    """From (x, weight_ih, weight_hh, *biases, *states, *lengths) to every step's hidden state, and the last states.

    Sequences are (steps, batch, ...). There are two biases or none. Beyond its length a sample keeps its state, and its
    output is zero.
    """

    family = "matmul"
    runs_fused = False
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
        counts = lengths[0].astype(INT64) if lengths else shapes.full(x.shape[1:2], len(x), INT64, x._device)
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
