"""Recurrent layers, with PyTorch's formulas and its names for their Variables."""

import itertools
from collections.abc import Mapping, Sequence
from typing import Any

from minidl import ops
from minidl.core import shapes
from minidl.core.conversion import operands
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.layers import init
from minidl.layers.calling import require_tensor
from minidl.layers.layer import Layer
from minidl.layers.state import saved_width
from minidl.ops.indexing import checked_integers, integers
from minidl.ops.recurrent import CELLS, recur
from minidl.support.arguments import flag, integer, one_of, real
from minidl.support.errors import ArgumentError, ShapeError

_VARIABLES = ("weight_ih", "weight_hh", "bias_ih", "bias_hh")


class Recurrent(Layer):
    _cell: str

    def __init__(
        self,
        hidden_size: int,
        *,
        num_layers: int = 1,
        bias: bool = True,
        dropout: float = 0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__()
        self.hidden_size = integer("hidden_size", hidden_size)
        self.num_layers = integer("num_layers", num_layers)
        self._has_bias = flag("bias", bias)
        self.dropout = real("dropout", dropout, most=1)
        self.bidirectional = flag("bidirectional", bidirectional)

    @property
    def _directions(self) -> tuple[str, ...]:
        return ("", "_reverse") if self.bidirectional else ("",)

    def build(self, input_shape: Shape, *others: Any) -> None:
        _require_sequences(input_shape)
        rows, start = CELLS[self._cell].gates * self.hidden_size, init.fan_in_uniform(self.hidden_size)
        for depth, direction in itertools.product(range(self.num_layers), self._directions):
            inputs = len(self._directions) * self.hidden_size if depth else input_shape[2]
            made = [(rows, inputs), (rows, self.hidden_size), *([(rows,)] * 2 if self._has_bias else [])]
            for name, shape in zip(_VARIABLES, made, strict=False):
                setattr(self, f"{name}_l{depth}{direction}", self.parameter(shape, start))

    def forward(self, x: Tensor, state: Any = None, lengths: Any = None) -> tuple[Tensor, Any]:
        _require_sequences(require_tensor(x).shape)
        first, counted = self._first_states(x, state), None if lengths is None else self._lengths(x, lengths)
        y, last = x.transpose(1, 0, 2), list[Sequence[Tensor]]()
        if counted is not None:  # whatever pads a sequence, even NaN, must not reach the weights' gradients
            y = ops.where(shapes.positions(y, 0) < counted.reshape(counted.size, 1), y, 0)
        for depth in range(self.num_layers):
            if depth and self.training:
                y = ops.dropout(y, self.dropout)
            halves = []
            for direction in self._directions:
                weights = [getattr(self, f"{name}_l{depth}{direction}", None) for name in _VARIABLES]
                start = [each[len(last)] for each in first]
                half, states = recur(self._cell, y, weights, start, counted, reverse=bool(direction))
                halves.append(half)
                last.append(states)
            y = ops.concatenate(halves, 2) if self.bidirectional else halves[0]
        stacked = tuple(ops.stack(each) for each in zip(*last, strict=True))
        return y.transpose(1, 0, 2), stacked if len(stacked) > 1 else stacked[0]

    def _first_states(self, x: Tensor, state: Any) -> list[Tensor]:
        count, shape = CELLS[self._cell].states, (self.num_layers * len(self._directions), len(x), self.hidden_size)
        weight = getattr(self, "weight_hh_l0")  # noqa: B009 - made by name
        if state is None:
            return [shapes.full(shape, 0, weight.dtype, weight.device)] * count
        given = list(state) if isinstance(state, tuple | list) else [state]
        if len(given) != count:
            raise ArgumentError(f"the state is {'a pair (h, c)' if count > 1 else 'one tensor'}, but got {len(given)}.")
        states = operands(weight, *given)[1:]
        if wrong := [each.shape for each in states if each.shape != shape]:
            raise ShapeError(f"a state is (layers × directions, batch, hidden_size), here {shape}, but got {wrong[0]}.")
        return states

    @staticmethod
    def _lengths(x: Tensor, lengths: Any) -> Tensor:
        given, steps = integers("lengths", lengths), x.shape[1]
        if given.shape != x.shape[:1]:
            raise ShapeError(f"lengths has one number for each of the {len(x)} sequences, but has shape {given.shape}.")
        message = f"got the length {{value}}, but these sequences have 0 to {steps} steps."
        return checked_integers(given, x, range(steps + 1), message)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, 1, saved_width(saved, 1, "weight_ih_l0")),)


def _require_sequences(shape: Shape) -> None:
    if len(shape) != 3 or not shape[1]:
        raise ShapeError(f"sequences are (batch, steps, features), with at least one step, but got shape {shape}.")


class RNN(Recurrent):
    """A plain recurrent network, `h = tanh(x @ weight_ih.T + bias_ih + h @ weight_hh.T + bias_hh)`, or with "relu".

    `forward(x, state=None, lengths=None)` takes (batch, steps, features) and returns `(y, state)`: the last layer's
    hidden state at every step, both directions side by side, and the state to go on from, of shape
    (layers × directions, batch, hidden_size). With `lengths`, each sequence stops at its own, and `y` is 0 beyond it.
    `dropout` acts between layers.
    """

    def __init__(
        self,
        hidden_size: int,
        *,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        bias: bool = True,
        dropout: float = 0,
        bidirectional: bool = False,
    ) -> None:
        super().__init__(hidden_size, num_layers=num_layers, bias=bias, dropout=dropout, bidirectional=bidirectional)
        self.nonlinearity = nonlinearity

    @property
    def nonlinearity(self) -> str:
        return self._cell

    @nonlinearity.setter
    def nonlinearity(self, name: str) -> None:
        self._cell = one_of("nonlinearity", name, ("tanh", "relu"))


class LSTM(Recurrent):
    """Long short-term memory, called as `RNN` is, with a pair `(h, c)` as its state. The gates are i, f, g, o."""

    _cell = "lstm"


class GRU(Recurrent):
    """Gated recurrent units, called as `RNN` is. The gates are in the order r, z, n, and r acts after the product."""

    _cell = "gru"
