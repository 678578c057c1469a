"""The cells of recurrent layers. A step is written once, for tensors and for a kernel's scalar expressions alike."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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
