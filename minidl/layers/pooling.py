"""Pooling layers."""

from minidl import ops
from minidl.core.arguments import PairLike
from minidl.core.errors import ShapeError
from minidl.core.tensor import Tensor
from minidl.layers.layer import Layer
from minidl.ops.pooling import Window


class MaxPooling(Layer):
    """The largest value in each window. The stride defaults to the kernel."""

    def __init__(
        self, kernel_size: PairLike, stride: PairLike | None = None, padding: PairLike = 0, ceil_mode: bool = False
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding, self.ceil_mode = Window.parse(
            kernel_size, stride, padding, ceil_mode
        )

    def forward(self, x: Tensor) -> Tensor:
        return ops.max_pool2d(x, self.kernel_size, self.stride, self.padding, self.ceil_mode)


class AveragePooling(Layer):
    """The mean of each window. The stride defaults to the kernel."""

    def __init__(
        self,
        kernel_size: PairLike,
        stride: PairLike | None = None,
        padding: PairLike = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride, self.padding, self.ceil_mode = Window.parse(
            kernel_size, stride, padding, ceil_mode
        )
        self.count_include_pad = count_include_pad

    def forward(self, x: Tensor) -> Tensor:
        return ops.average_pool2d(
            x, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        )


class GlobalAveragePooling(Layer):
    """The mean of each channel: from (batch, channels, ...) to (batch, channels)."""

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim < 3:
            raise ShapeError(f"expected (batch, channels, height, width), but got shape {x.shape}.")
        return x.mean(tuple(range(2, x.ndim)))
