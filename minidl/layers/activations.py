"""Activation layers."""

import math
from collections.abc import Mapping

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.layers import init as initialisers
from minidl.layers.layer import Layer
from minidl.layers.normalisation import channels_of
from minidl.layers.state import saved_width
from minidl.ops.activations import GELU_FORMS
from minidl.support.arguments import flag, integer, one_of, real


class ReLU(Layer):
    """Zeroes negative values."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.relu(x)


class ReLU6(Layer):
    """Holds values between 0 and 6."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.relu6(x)


class LeakyReLU(Layer):
    """Multiplies negative values by `negative_slope`."""

    def __init__(self, negative_slope: float = 0.01) -> None:
        super().__init__()
        self.negative_slope = real("negative_slope", negative_slope, least=-math.inf)

    def forward(self, x: Tensor) -> Tensor:
        return ops.leaky_relu(x, self.negative_slope)


class PReLU(Layer):
    """A leaky ReLU that learns its slope, `weight`, from `init`: one for all channels, or one for each."""

    def __init__(self, per_channel: bool = False, init: float = 0.25) -> None:
        super().__init__()
        self.per_channel = flag("per_channel", per_channel, " The first input gives the number of channels.")
        self.init = real("init", init, least=-math.inf)

    def build(self, input_shape: Shape) -> None:
        shape = channels_of(input_shape) if self.per_channel else (1,)
        self.weight = self.parameter(shape, initialisers.constant(self.init))

    def forward(self, x: Tensor) -> Tensor:
        return ops.prelu(x, self.weight)

    def _given_shapes(self) -> tuple[Shape, ...] | None:
        return ((),) if vars(self).get("per_channel") is False else None

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, saved_width(saved, 0)),)


class Sigmoid(Layer):
    """`1 / (1 + exp(-x))`."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.sigmoid(x)


class Tanh(Layer):
    """The hyperbolic tangent."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.tanh(x)


class Softmax(Layer):
    """Exponentials that sum to 1 along an axis. The losses take logits, so a model to be trained ends before this."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = integer("axis", axis, least=-64)

    def forward(self, x: Tensor) -> Tensor:
        return ops.softmax(x, self.axis)


class GELU(Layer):
    """The Gaussian error linear unit: exact, or with `approximate="tanh"`."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = one_of("approximate", approximate, GELU_FORMS)

    def forward(self, x: Tensor) -> Tensor:
        return ops.gelu(x, self.approximate)


class SiLU(Layer):
    """`x * sigmoid(x)`."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.silu(x)


class HardSwish(Layer):
    """`x * relu6(x + 3) / 6`."""

    def forward(self, x: Tensor) -> Tensor:
        return ops.hard_swish(x)
