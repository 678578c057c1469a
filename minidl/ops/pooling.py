"""Max and average pooling."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidl.core.conversion import operands
from minidl.core.dispatch import apply
from minidl.core.op import Call, Gradients, Op
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import INT32, UINT8, require_floats
from minidl.ir.spec import Shape, Spec
from minidl.ops.convolution import require_images
from minidl.support.arguments import Pair, PairLike, flag, pair, require_window_fits
from minidl.support.errors import ArgumentError, ShapeError

WIDEST_WINDOW = 2**16  # cells: a kernel visits the padding too, so a larger window must be in proportion to the image


class Window(NamedTuple):
    kernel: Pair
    stride: Pair
    padding: Pair
    ceil_mode: bool

    @classmethod
    def parse(cls, kernel_size: PairLike, stride: PairLike | None, padding: PairLike, ceil_mode: bool) -> "Window":
        kernel, pads = pair("kernel_size", kernel_size), pair("padding", padding, 0)
        if any(2 * pad > size for pad, size in zip(pads, kernel, strict=True)):
            raise ArgumentError(f"padding may be at most half the kernel, but got {pads} for a kernel of {kernel}.")
        return cls(kernel, kernel if stride is None else pair("stride", stride), pads, flag("ceil_mode", ceil_mode))

    @property
    def cells(self) -> int:
        return self.kernel[0] * self.kernel[1]

    def output(self, x: Spec) -> Spec:
        require_images(x.shape)
        require_floats("pooling", x.dtype)
        sizes = []
        for size, kernel, stride, pad in zip(x.shape[2:], self.kernel, self.stride, self.padding, strict=True):
            require_window_fits(size, kernel, stride, (pad, pad))
            count = (size + 2 * pad - kernel + (stride - 1) * self.ceil_mode) // stride + 1
            sizes.append(count - 1 if (count - 1) * stride >= size + pad else count)  # none starts beyond the image
        if min(*sizes, *x.shape[2:]) < 1:
            raise ShapeError(f"a pooling window of {self.kernel} does not fit images of shape {x.shape}.")
        if self.cells > max(WIDEST_WINDOW, min(4 * x.shape[2] * x.shape[3], 2**30)):
            raise ShapeError(f"a pooling window of {self.kernel} is far too large for images of shape {x.shape}.")
        return Spec((*x.shape[:2], *sizes), x.dtype)


@dataclass(frozen=True)
class Pool(Op):
    family = "pool"
    window: Window


@dataclass(frozen=True)
class MaxPool(Pool):
    """Gives the maxima and, for each, which cell of its window holds it: the first in row order if several tie."""

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        y = self.window.output(inputs[0])
        return y, Spec(y.shape, UINT8 if self.window.cells <= 256 else INT32)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (2,)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return apply(MaxPoolBackward(self.window, call.specs[0].shape), outputs[0], call.saved[2])


@dataclass(frozen=True)
class AveragePool(Pool):
    count_include_pad: bool

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (self.window.output(inputs[0]),)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return apply(AveragePoolBackward(self.window, call.specs[0].shape, self.count_include_pad), outputs[0])


@dataclass(frozen=True)
class PoolBackward(Pool):
    input_shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(self.input_shape, inputs[0].dtype),)


@dataclass(frozen=True)
class MaxPoolBackward(PoolBackward):
    pass


@dataclass(frozen=True)
class AveragePoolBackward(PoolBackward):
    count_include_pad: bool


def max_pool2d(
    x: Any, kernel_size: PairLike, stride: PairLike | None = None, padding: PairLike = 0, ceil_mode: bool = False
) -> Tensor:
    """The largest value in each window. The stride defaults to the kernel, and padding never wins."""
    return apply(MaxPool(Window.parse(kernel_size, stride, padding, ceil_mode)), *operands(x))[0]


def average_pool2d(
    x: Any,
    kernel_size: PairLike,
    stride: PairLike | None = None,
    padding: PairLike = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window. The stride defaults to the kernel."""
    window = Window.parse(kernel_size, stride, padding, ceil_mode)
    return apply(AveragePool(window, flag("count_include_pad", count_include_pad)), *operands(x))[0]
