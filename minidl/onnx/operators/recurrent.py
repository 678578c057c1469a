"""RNN, LSTM and GRU, on minidl's own recurrence where that has the cell."""

from collections.abc import Sequence
from typing import Any

from minidl import ops
from minidl.core import shapes
from minidl.core.tensor import Tensor
from minidl.onnx.operators.table import among, operator, unrolled
from minidl.ops.control import scan
from minidl.ops.recurrent import CELLS, recur
from minidl.support.errors import ShapeError

# For each of minidl's gates, its place in ONNX's order.
GATES = {"lstm": (0, 2, 3, 1), "gru": (1, 0, 2), "tanh": (0,), "relu": (0,)}


def _in_own_order(weight: Tensor, cell: str) -> Tensor:
    gates = ops.split(weight, len(GATES[cell]))
    return ops.concatenate([gates[place] for place in GATES[cell]])


def _with_peepholes(x: Tensor, weight: Tensor, peepholes: Tensor, h: Tensor, c: Tensor) -> list[Tensor]:
    (i, f, g, o), (for_i, for_o, for_f) = ops.split(x + ops.linear(h, weight), 4, 1), ops.split(peepholes, 3)
    c = ops.sigmoid(f + for_f * c) * c + ops.sigmoid(i + for_i * c) * ops.tanh(g)
    return [ops.sigmoid(o + for_o * c) * ops.tanh(c), c]


def _reset_first(x: Tensor, weight: Tensor, h: Tensor) -> list[Tensor]:
    gates = 2 * h.shape[1]
    r, z = ops.split(ops.sigmoid(x[:, :gates] + ops.linear(h, weight[:gates])), 2, 1)
    n = ops.tanh(x[:, gates:] + ops.linear(r * h, weight[gates:]))
    return [n + z * (h - n)]


def _step_by_step(
    x: Tensor, weights: list[Any], peepholes: Tensor | None, states: Sequence[Tensor], lengths: Any, reverse: bool
) -> tuple[Tensor, Sequence[Tensor]]:
    """As `recur`, for the two cells that it lacks."""
    projected = ops.linear(x, weights[0], None if weights[2] is None else weights[2] + weights[3])
    running = None if lengths is None else shapes.positions(x, 0) < lengths.reshape(-1, 1)

    def step(old: list[Tensor], rows: Any) -> tuple[list[Tensor], Tensor]:
        row, is_running = rows
        if peepholes is None:
            new = _reset_first(row, weights[1], *old)
        else:
            new = _with_peepholes(row, weights[1], peepholes, *old)
        if is_running is None:
            return new, new[0]
        return [ops.where(is_running, *pair) for pair in zip(new, old, strict=True)], ops.where(is_running, new[0], 0)

    last, y = scan(step, list(states), (projected, running), reverse=reverse)
    return y, last


def _recurrence(name: str, usual: str, *known: list[str]) -> None:
    @operator(
        name,
        outputs=None,
        direction=among("forward", "reverse", "bidirectional"),
        activations=lambda given: any(given in (each, each * 2) for each in known),
    )
    def rule(
        x: Tensor,
        w: Tensor,
        r: Tensor,
        b: Tensor | None = None,
        lengths: Tensor | None = None,
        first_h: Tensor | None = None,
        first_c: Tensor | None = None,
        peepholes: Tensor | None = None,
        *,
        direction: str,
        hidden_size: int = 0,
        layout: int = 0,
        linear_before_reset: int = 1,
        activations: Sequence[str] = (),
    ) -> list[Tensor]:
        cell = "relu" if "Relu" in activations else usual
        x, first = x.transpose(1, 0, 2) if layout else x, [first_h, first_c][: CELLS[cell].states]
        shape = (2 if direction == "bidirectional" else 1, x.shape[1], r.shape[2])
        starts = [
            shapes.full(shape, 0, x.dtype, x._device) if s is None else s.transpose(1, 0, 2) if layout else s
            for s in first
        ]
        if not unrolled(len(x), "steps") or any(start.shape != shape for start in starts):
            raise ShapeError(f"expected at least one step and states of shape {shape}, for inputs of shape {x.shape}.")
        results = []
        for way in range(shape[0]):
            biases = [None, None] if b is None else [_in_own_order(half, cell) for half in ops.split(b[way], 2)]
            weights = [_in_own_order(w[way], cell), _in_own_order(r[way], cell), *biases]
            rest = [start[way] for start in starts], lengths, direction == "reverse" or way == 1
            if peepholes is None and linear_before_reset:
                y, last = recur(cell, x, weights, *rest)
            else:
                y, last = _step_by_step(x, weights, None if peepholes is None else peepholes[way], *rest)
            results.append([y, *last])
        ys, *lasts = zip(*results, strict=True)
        y = ops.stack(ys, 1)
        return [y.transpose(2, 0, 1, 3) if layout else y, *(ops.stack(last, layout) for last in lasts)]


_recurrence("RNN", "tanh", ["Tanh"], ["Relu"])
_recurrence("GRU", "gru", ["Sigmoid", "Tanh"])
_recurrence("LSTM", "lstm", ["Sigmoid", "Tanh", "Tanh"])
