"""Pooling layers."""

from collections.abc import Sequence

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOAT32, FLOATS
from minidl.layers.calling import require_tensor
from minidl.layers.layer import Layer
from minidl.ops.pooling import Window
from minidl.support.arguments import PairLike, flag, integer
from minidl.support.errors import ShapeError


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
        self.count_include_pad = flag("count_include_pad", count_include_pad)

    def forward(self, x: Tensor) -> Tensor:
        return ops.average_pool2d(
            x, self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        )


class GlobalAveragePooling(Layer):
    """The mean of each channel: from (batch, channels, ...) to (batch, channels)."""

    def forward(self, x: Tensor) -> Tensor:
        if require_tensor(x).ndim < 3:
            raise ShapeError(f"expected (batch, channels, height, width), but got shape {x.shape}.")
        return x.mean(tuple(range(2, x.ndim))).astype(x.dtype if x.dtype in FLOATS else FLOAT32)


class AdaptiveAveragePooling(Layer):
    """Averages the axes after the channels down to `output_size`, whatever theirs. None leaves an axis as it is."""

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__()
        for size in output_size if isinstance(output_size, list | tuple) else [output_size]:
            integer("output_size", 1 if size is None else size)
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        return ops.adaptive_average_pool(x, self.output_size)
