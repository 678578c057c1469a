"""The cells of recurrent layers, each one step as scalar formulas. The formulas of its gradient are derived."""

import functools
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import NamedTuple

from minidl.ir import expr
from minidl.ir.dtypes import FLOATS, INT64, DType
from minidl.ir.expr import Expr

Exprs = Sequence[Expr]


class Cell(NamedTuple):
    """A kind of recurrent cell: how many gates and states it has, and its step."""

    gates: int
    states: int
    # It returns the new states, given each gate's term from the input, its term from the hidden state, and the states.
    step: Callable[[Exprs, Exprs, Exprs], Exprs]


def _lstm(x: Exprs, h: Exprs, states: Exprs) -> Exprs:
    i, f, g, o = map(expr.call, ("sigmoid", "sigmoid", "tanh", "sigmoid"), map(Expr.__add__, x, h))
    memory = f * states[1] + i * g
    return [o * expr.call("tanh", memory), memory]


def _gru(x: Exprs, h: Exprs, states: Exprs) -> Exprs:
    r, z = expr.call("sigmoid", x[0] + h[0]), expr.call("sigmoid", x[1] + h[1])
    n = expr.call("tanh", x[2] + r * h[2])
    return [n + z * (states[0] - n)]


CELLS = {
    "tanh": Cell(1, 1, lambda x, h, states: [expr.call("tanh", x[0] + h[0])]),
    "relu": Cell(1, 1, lambda x, h, states: [expr.call("relu", x[0] + h[0])]),
    "lstm": Cell(4, 2, _lstm),
    "gru": Cell(3, 1, _gru),
}


class StepFormulas(NamedTuple):
    """One step in both directions.

    The operands of `forward` are the gates' inputs, their products of the hidden state, their biases, the states, the
    step's number and the lengths. Each formula's result becomes a further operand. The operands of the gradients are a
    gate's number, the new states' gradients, the saved values and, if there are lengths, the step's number and those.
    """

    forward: Exprs
    states: Sequence[int]  # The positions of the new states among the operands of `forward`.
    saved: Sequence[int]  # The positions of what the gradients read.
    input_gradient: Expr
    product_gradient: Expr
    state_gradients: Sequence[Expr | None]  # Apart from what reaches the hidden state through its product.


def _arguments(first: int, count: int, dtype: DType) -> list[Expr]:
    return [expr.arg(position, dtype) for position in range(first, first + count)]


def _is_running(first: int) -> Expr:
    step, length = _arguments(first, 2, INT64)
    return step < length


def _gradients(seeds: dict[Expr, Expr], keeps_zeros: bool) -> dict[Expr, Expr]:
    """Return each operand's gradient. A ReLU's tests its result, which is stored anyway, and not its operand."""
    tests = {node.args[0] > 0: node > 0 for node in expr.walk(seeds) if node.op == "relu"}
    return {x: expr.substitute(g, tests) for x, g in expr.backpropagate(seeds, keeps_zeros).items() if x.op == "arg"}


def _to_save(gradients: Iterable[Expr], forward: Collection[Expr]) -> list[Expr]:
    """Return the values of the forward step that the gradients read. A difference is computed again instead."""
    saved: dict[Expr, None] = {}
    pending = list(gradients)
    while pending:
        node = pending.pop()
        if node in forward and node.dtype in FLOATS and node.op not in ("const", "subtract"):
            saved[node] = None
        else:
            pending += node.args
    return list(saved)


def _in_turn(results: Exprs, saved: Exprs, operand_count: int) -> tuple[Exprs, dict[Expr, int]]:
    """Return a formula for each result and saved value that reads the earlier ones as operands, and their positions."""
    formulas: list[Expr] = []
    positions = {x: x.value for x in saved if x.op == "arg"}
    for node in expr.walk(results):
        if node.op != "arg" and (node in results or node in saved):
            formulas.append(expr.substitute(node, {x: expr.arg(n, x.dtype) for x, n in positions.items()}))
            positions[node] = operand_count + len(formulas) - 1
    return formulas, positions


def _of_gate(gate: Expr, values: Exprs) -> Expr:
    chosen = values[0]
    for number, value in enumerate(values[1:], 1):
        chosen = expr.where(gate.equals(number), value, chosen)
    return chosen


@functools.cache
def step_formulas(cell: Cell, dtype: DType, has_lengths: bool, selected: bool = False) -> StepFormulas:
    """Return the formulas of a cell's step. Beyond its length a sample keeps its state.

    `selected` says that states which may be NaN can go unused. It changes only the gradients.
    """
    inputs, products, biases = (_arguments(part * cell.gates, cell.gates, dtype) for part in range(3))
    states = _arguments(3 * cell.gates, cell.states, dtype)
    operand_count = 3 * cell.gates + cell.states + 2
    running = _is_running(operand_count - 2)
    new = cell.step(inputs, [product + bias for product, bias in zip(products, biases, strict=True)], states)
    if has_lengths:
        new = [expr.where(running, after, before) for after, before in zip(new, states, strict=True)]

    arriving = _arguments(operand_count, cell.states, dtype)
    seeds = dict(zip(new, arriving, strict=True))
    gradients = _gradients(seeds, keeps_zeros=selected or has_lengths)
    saved = _to_save(_gradients(seeds, keeps_zeros=False).values(), set(expr.walk(new)))
    operands = dict(zip([*arriving, *saved], _arguments(1, cell.states + len(saved), dtype), strict=True))
    operands[running] = _is_running(1 + len(operands))

    def gradient_of(x: Expr) -> Expr:
        return expr.substitute(gradients[x], operands)

    by_input, by_product = (_of_gate(expr.arg(0, INT64), list(map(gradient_of, each))) for each in (inputs, products))
    by_state = [gradient_of(state) if state in gradients else None for state in states]
    forward, positions = _in_turn(new, saved, operand_count)
    return StepFormulas(
        forward, [positions[x] for x in new], [positions[x] for x in saved], by_input, by_product, by_state
    )
