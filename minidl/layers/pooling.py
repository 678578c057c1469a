"""Pooling layers."""

from collections.abc import Sequence

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOAT32, FLOATS
from minidl.layers.calling import require_tensor
from minidl.layers.layer import Layer
from minidl.ops.pooling import Window, average_pool, max_pool
from minidl.ops.spatial import PerAxis, rank_given_by, rank_of
from minidl.support.arguments import flag, integer


class _Pooling(Layer):
    """A window over as many spatial axes as its settings list or, if each is one number, as the input has."""

    def __init__(
        self, kernel_size: PerAxis, stride: PerAxis | None = None, padding: PerAxis = 0, ceil_mode: bool = False
    ) -> None:
        super().__init__()
        rank = rank_given_by(kernel_size, stride, padding)
        window = Window.parse(kernel_size, stride, padding, ceil_mode, rank or 2)
        self.kernel_size, self.stride, self.padding = (setting if rank else setting[0] for setting in window[:3])
        self.ceil_mode = window.ceil_mode

    def _rank_for(self, x: Tensor) -> int:
        return rank_given_by(self.kernel_size, self.stride, self.padding) or rank_of(require_tensor(x).shape)


class MaxPooling(_Pooling):
    """The largest value in each window of a signal, an image or a volume. The stride defaults to the kernel."""

    def forward(self, x: Tensor) -> Tensor:
        return max_pool(self._rank_for(x), x, self.kernel_size, self.stride, self.padding, self.ceil_mode)


class AveragePooling(_Pooling):
    """The mean of each window of a signal, an image or a volume. The stride defaults to the kernel."""

    def __init__(
        self,
        kernel_size: PerAxis,
        stride: PerAxis | None = None,
        padding: PerAxis = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        super().__init__(kernel_size, stride, padding, ceil_mode)
        self.count_include_pad = flag("count_include_pad", count_include_pad)

    def forward(self, x: Tensor) -> Tensor:
        settings = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.count_include_pad
        return average_pool(self._rank_for(x), x, *settings)


class GlobalAveragePooling(Layer):
    """The mean of each channel: from (batch, channels, ...) to (batch, channels)."""

    def forward(self, x: Tensor) -> Tensor:
        spatial_axes = tuple(range(2, 2 + rank_of(require_tensor(x).shape)))
        return x.mean(spatial_axes).astype(x.dtype if x.dtype in FLOATS else FLOAT32)


class AdaptiveAveragePooling(Layer):
    """Averages the axes after the channels down to `output_size`, whatever theirs. None leaves an axis as it is."""

    def __init__(self, output_size: int | Sequence[int | None]) -> None:
        super().__init__()
        for size in output_size if isinstance(output_size, list | tuple) else [output_size]:
            integer("output_size", 1 if size is None else size)
        self.output_size = output_size

    def forward(self, x: Tensor) -> Tensor:
        return ops.adaptive_average_pool(x, self.output_size)
