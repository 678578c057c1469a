"""The default network for a table: a small ensemble of perceptrons, behind a gate for each column."""

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.layers import Dense, Dropout, Layer, init

MEMBERS, WIDTH, DROPOUT = 4, 128, 0.1
GATE_PENALTY, WEIGHT_PENALTY = 0.05, 0.015


class TableNetwork(Layer):
    """Gives the mean of its members' outputs.

    The members share two hidden layers, but each scales their units in its own way and has its own head, as in TabM
    (Gorishniy, Kotelnikov and Babenko, 2024). Inputs with the same number in `groups` share a gate. The `penalty`
    closes the gates of columns that do not help, which a plain perceptron does badly and trees do well.
    """

    def __init__(self, outputs: int) -> None:
        super().__init__()
        self.outputs = outputs
        self.groups: Array | None = None
        self.first, self.second, self.dropout = Dense(WIDTH), Dense(WIDTH), Dropout(DROPOUT)

    def build(self, input_shape: Shape) -> None:
        if self.groups is None:
            self.groups = np.arange(input_shape[-1])
        self.gates = self.parameter(int(self.groups.max()) + 1, init.ones)
        self.first_scales = self.parameter((MEMBERS, 1, WIDTH), lambda shape, draws: draws.choice([-1.0, 1.0], shape))
        self.second_scales = self.parameter((MEMBERS, 1, WIDTH), init.ones)
        self.heads = self.parameter((MEMBERS, WIDTH, self.outputs), init.normal(std=0.02))
        self.bias = self.parameter(self.outputs, init.zeros)

    def forward(self, x: Tensor, each: bool = False) -> Tensor:
        """With `each`, the result is (members, rows, outputs), so that each member can be trained on its own."""
        hidden = self.dropout(ops.silu(self.first(x * ops.take(self.gates, self.groups, 0)) * self.first_scales))
        hidden = self.dropout(ops.silu(self.second(hidden) * self.second_scales))
        outputs: Tensor = hidden @ self.heads + self.bias
        return outputs if each else outputs.mean(0)

    def penalty(self) -> Tensor:
        first, second, heads = (ops.square(each).sum() for each in (self.first.weight, self.second.weight, self.heads))
        return GATE_PENALTY * ops.abs(self.gates).sum() + WEIGHT_PENALTY * (first + second + heads / MEMBERS)
