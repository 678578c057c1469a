"""Max and average pooling over any number of spatial axes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidl.core.conversion import operands
from minidl.core.dispatch import apply
from minidl.core.op import Call, Gradients, Op
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import INT32, UINT8, require_floats
from minidl.ir.spec import Shape, Spec
from minidl.ops.spatial import PerAxis, for_rank, per_axis, require_rank, sample_name, windows_cover
from minidl.support.arguments import flag, require_window_fits
from minidl.support.errors import ArgumentError, ShapeError

# A kernel visits the padding too, so a window of more cells than this must be in proportion to its input.
WIDEST_WINDOW = 2**16
MOST_CELLS = 32  # A kernel visits a window's cells one after another, so a larger window is pooled in several passes.


class Window(NamedTuple):
    """A pooling window. The first three fields have an entry for each spatial axis."""

    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]
    ceil_mode: bool

    @classmethod
    def parse(
        cls, kernel_size: PerAxis, stride: PerAxis | None, padding: PerAxis, ceil_mode: bool, rank: int = 2
    ) -> "Window":
        kernel, pads = per_axis("kernel_size", kernel_size, rank), per_axis("padding", padding, rank, 0)
        if any(2 * pad > size for pad, size in zip(pads, kernel, strict=True)):
            raise ArgumentError(f"padding may be at most half the kernel, but got {pads} for a kernel of {kernel}.")
        strides = kernel if stride is None else per_axis("stride", stride, rank)
        return cls(kernel, strides, pads, flag("ceil_mode", ceil_mode))

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.kernel)

    @property
    def cells(self) -> int:
        return math.prod(self.kernel)

    def reads_every_cell(self, x: Spec) -> bool:
        return all(map(windows_cover, x.shape[2:], self.output(x).shape[2:], self.kernel, self.stride, self.padding))

    def passes(self, x: Spec) -> list["Window"]:
        """Return windows that in turn have this one's effect. A large one takes an axis at a time, from the last."""
        self.output(x)
        if self.cells <= MOST_CELLS:
            return [self]
        axes = [axis for axis in reversed(range(self.rank)) if self.kernel[axis] > 1 or self.stride[axis] > 1]
        return [self.along(axis, self.kernel[axis], self.stride[axis], self.padding[axis]) for axis in axes]

    def along(self, axis: int, kernel: int, stride: int, padding: int) -> "Window":
        """Return a window that pools only one of the spatial axes."""
        lines = [(kernel, stride, padding) if n == axis else (1, 1, 0) for n in range(self.rank)]
        kernels, strides, paddings = zip(*lines, strict=True)
        return Window(kernels, strides, paddings, self.ceil_mode)

    def spanned_axis(self, x: Spec) -> int | None:
        """Return the spatial axis that the window covers whole, if that is longer than a kernel should walk along."""
        lines = enumerate(zip(x.shape[2:], self.kernel, self.padding, strict=True))
        return next((axis for axis, (size, kernel, pad) in lines if size == kernel > MOST_CELLS and not pad), None)

    def output(self, x: Spec) -> Spec:
        require_rank(x.shape, self.rank)
        require_floats("pooling", x.dtype)
        sizes = []
        for size, kernel, stride, pad in zip(x.shape[2:], self.kernel, self.stride, self.padding, strict=True):
            require_window_fits(size, kernel, stride, (pad, pad))
            count = (size + 2 * pad - kernel + (stride - 1) * self.ceil_mode) // stride + 1
            starts_beyond_input = (count - 1) * stride >= size + pad
            sizes.append(count - 1 if starts_beyond_input else count)
        samples = f"{sample_name(self.rank)}s of shape {x.shape}"
        if min(*sizes, *x.shape[2:]) < 1:
            raise ShapeError(f"a pooling window of {self.kernel} does not fit {samples}.")
        if self.cells > max(WIDEST_WINDOW, min(2**self.rank * math.prod(x.shape[2:]), 2**30)):
            raise ShapeError(f"a pooling window of {self.kernel} is far too large for {samples}.")
        return x.resized((*x.shape[:2], *sizes))


@dataclass(frozen=True)
class Pool(Op):
    """An op that slides a window over its input or, in a gradient, over its output."""

    family = "pool"
    takes_views = True
    window: Window


@dataclass(frozen=True)
class MaxPool(Pool):
    """The maxima and, for each, the number of the cell that holds it: the first in row-major order if several tie."""

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        y = self.window.output(inputs[0])
        return y, y._replace(dtype=UINT8 if self.window.cells <= 256 else INT32)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return later or not self.window.reads_every_cell(inputs[0])

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (2,)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return apply(MaxPoolBackward(self.window, call.specs[0].shape), outputs[0], call.saved[2])


@dataclass(frozen=True)
class AveragePool(Pool):
    count_include_pad: bool

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (self.window.output(inputs[0]),)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return later or not self.window.reads_every_cell(inputs[0])

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return apply(AveragePoolBackward(self.window, call.specs[0].shape, self.count_include_pad), outputs[0])


@dataclass(frozen=True)
class PoolBackward(Pool):
    """From the gradient of a pooling's output to that of its input."""

    input_shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        # Max pooling's last input is the winners' positions, which lie as the forward pass's input did.
        return (Spec.like(self.input_shape, inputs[0].dtype, inputs[-1]),)


@dataclass(frozen=True)
class MaxPoolBackward(PoolBackward):
    """Its second input is `MaxPool`'s second output."""

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (1,)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [*apply(AtWinners(self.window), outputs[0], call.saved[1]), None]


@dataclass(frozen=True)
class AtWinners(Pool):
    """From a tensor and `MaxPool`'s second output to the value in each window's winning cell."""

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (self.window.output(inputs[0]),)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (1,)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [*apply(MaxPoolBackward(self.window, call.specs[0].shape), outputs[0], call.saved[1]), None]


@dataclass(frozen=True)
class AveragePoolBackward(PoolBackward):
    count_include_pad: bool

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return apply(AveragePool(self.window, self.count_include_pad), outputs[0])


def max_pool(
    rank: int,
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
) -> Tensor:
    """Return the max pooling over `rank` spatial axes."""
    whole, (y,) = Window.parse(kernel_size, stride, padding, ceil_mode, rank), operands(x)
    for window in whole.passes(y._spec):
        if (axis := window.spanned_axis(y._spec)) is None:
            y = apply(MaxPool(window), y)[0]
        while axis is not None and (size := min(y.shape[2 + axis], MOST_CELLS // 2)) > 1:
            y = apply(MaxPool(window.along(axis, size, size, 0)._replace(ceil_mode=True)), y)[0]
    return y


def average_pool(
    rank: int,
    x: Any,
    kernel_size: PerAxis,
    stride: PerAxis | None = None,
    padding: PerAxis = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """Return the average pooling over `rank` spatial axes."""
    whole, (y,) = Window.parse(kernel_size, stride, padding, ceil_mode, rank), operands(x)
    counts_padding, dtype = flag("count_include_pad", count_include_pad), y.dtype
    for window in whole.passes(y._spec):
        axis = window.spanned_axis(y._spec)
        y = apply(AveragePool(window, counts_padding), y)[0] if axis is None else y.mean(2 + axis, keepdims=True)
    return y.astype(dtype)


_LARGEST = "The largest value in each window of {}. The stride defaults to the kernel, and padding never wins."
_MEAN = "The mean of each window of {}. The stride defaults to the kernel."
max_pool1d = for_rank(max_pool, 1, "max_pool1d", _LARGEST.format("signals"))
max_pool2d = for_rank(max_pool, 2, "max_pool2d", _LARGEST.format("images"))
max_pool3d = for_rank(max_pool, 3, "max_pool3d", _LARGEST.format("volumes"))
average_pool1d = for_rank(average_pool, 1, "average_pool1d", _MEAN.format("signals"))
average_pool2d = for_rank(average_pool, 2, "average_pool2d", _MEAN.format("images"))
average_pool3d = for_rank(average_pool, 3, "average_pool3d", _MEAN.format("volumes"))
