"""Normalisation layers."""

from collections.abc import Mapping

from minidl.core.arguments import real
from minidl.core.errors import ShapeError
from minidl.core.spec import Array, Shape
from minidl.core.tensor import Tensor
from minidl.layers import init
from minidl.layers.layer import Layer
from minidl.layers.state import saved_width
from minidl.ops.normalisation import BatchNormalise, batch_norm_by


class BatchNorm(Layer):
    """Normalises each channel of (batch, channels, ...). `momentum` weights the new value in the running statistics.

    In eval mode, and while frozen, it uses the running statistics and leaves them as they are.
    """

    _op = BatchNormalise

    def __init__(self, momentum: float = 0.1, eps: float = 1e-5) -> None:
        super().__init__()
        self.momentum = real("momentum", momentum, most=1)
        self.eps = real("eps", eps)

    def build(self, input_shape: Shape) -> None:
        if len(input_shape) < 2:
            raise ShapeError(f"expected (batch, channels, ...), but got shape {input_shape}.")
        channels = input_shape[1:2]
        self.weight = self.parameter(channels, init.ones)
        self.bias = self.parameter(channels, init.zeros)
        self.running_mean = self.parameter(channels, init.zeros, trainable=False)
        self.running_var = self.parameter(channels, init.ones, trainable=False)

    def forward(self, x: Tensor) -> Tensor:
        variables = self.running_mean, self.running_var, self.weight, self.bias
        return batch_norm_by(self._op, (x, *variables), self.training and not self._frozen, self.momentum, self.eps)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, saved_width(saved, 0)),)
