"""Convolution over any number of spatial axes: an op for each direction, since each has its own best algorithm."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidl.core.dispatch import apply
from minidl.core.movement import Unslice
from minidl.core.op import Call, Gradients, Op
from minidl.core.shapes import broadcast_to
from minidl.core.tensor import Tensor
from minidl.ir.layout import Order, channels_last
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape, Spec
from minidl.ops.manipulation import along
from minidl.ops.padding import pad
from minidl.ops.products import has_gradient, require_one_float_type, zero_unless
from minidl.ops.spatial import (
    Padding,
    axis_names,
    require_rank,
    sample_name,
    windows_cover,
)
from minidl.support.arguments import require_window_fits
from minidl.support.errors import ShapeError


class Geometry(NamedTuple):
    """How a filter slides. The first three fields have an entry for each spatial axis, and default to an image's."""

    stride: tuple[int, ...] = (1, 1)
    padding: Padding = ((0, 0), (0, 0))
    dilation: tuple[int, ...] = (1, 1)
    groups: int = 1

    @classmethod
    def plain(cls, rank: int, groups: int = 1) -> "Geometry":
        """Return the geometry that has no stride, padding or dilation."""
        return cls((1,) * rank, ((0, 0),) * rank, (1,) * rank, groups)

    @property
    def rank(self) -> int:
        """The number of spatial axes."""
        return len(self.stride)

    @property
    def before(self) -> tuple[int, ...]:
        """The padding at the start of each axis."""
        return tuple(before for before, _ in self.padding)

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> Shape:
        axes = zip(size, kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((n + sum(pads) - d * (k - 1) - 1) // s + 1 for n, k, s, pads, d in axes)

    def input_size(self, output_size: Sequence[int], kernel: Sequence[int]) -> Shape:
        """Return the smallest size of input that gives this size of output."""
        axes = zip(output_size, kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((n - 1) * s + d * (k - 1) + 1 - sum(pads) for n, k, s, pads, d in axes)

    def require_within_limits(self, size: Sequence[int], kernel: Sequence[int]) -> None:
        for n, k, s, pads, d in zip(size, kernel, self.stride, self.padding, self.dilation, strict=True):
            require_window_fits(n, max(d * (k - 1) + 1, d), s, pads)


def _windows_reach(size: int, count: int, taps: int, stride: int, before: int, dilation: int) -> bool:
    """Return whether each of `count` windows has a tap inside an axis, and not only in its padding."""
    if dilation > size:  # A window may then straddle the axis.
        starts = range(-before, count * stride - before, stride)
        return all(-(taps - 1) * dilation <= start < size and start % dilation < size for start in starts)
    return (taps - 1) * dilation >= before and (count - 1) * stride - before < size


def _any_in_windows(marks: Tensor, axis: int, taps: int, dilation: int) -> Tensor:
    """Return whether each window along an axis holds a mark. Windows double in length, so this takes few ops."""
    length = 1
    while length < taps:
        added = min(length, taps - length)
        marks = along(marks, axis, -added * dilation) | along(marks, axis, added * dilation, None)
        length += added
    return marks


def _without_unused(x: Tensor, g: Tensor, geometry: Geometry, kernel: Shape, transposed: bool = False) -> Tensor:
    """Return the input of a convolution, with zeros in the cells that reach no output that has a gradient in `g`."""
    batch, groups = len(x), geometry.groups
    if not (x.size and g.size):
        return x
    by_group = g if groups == 1 else g.reshape(batch, groups, g.shape[1] // groups, *g.shape[2:])
    used = has_gradient(by_group, -1 - geometry.rank).reshape(batch, groups, *g.shape[2:])
    for axis, taps, stride, (before, after), dilation in zip(range(2, x.ndim), kernel, *geometry[:3], strict=True):
        size, reach = x.shape[axis], (taps - 1) * dilation
        if transposed:
            padded = pad(used, [(before, after) if each == axis else (0, 0) for each in range(x.ndim)])
            used = along(_any_in_windows(padded, axis, taps, dilation), axis, 0, size * stride, stride)
        else:  # Each output marks the last cell of its window in the padded image, and the mark spreads backwards.
            shape, ranges = list(used.shape), list(map(range, used.shape))
            shape[axis] = before + size + after + reach
            ranges[axis] = range(reach, reach + used.shape[axis] * stride, stride)
            (marks,) = apply(Unslice(tuple(ranges), tuple(shape)), used)
            used = along(_any_in_windows(marks, axis, taps, dilation), axis, before, before + size)
    if groups > 1:
        used = broadcast_to(used[:, :, None], (batch, groups, x.shape[1] // groups, *x.shape[2:])).reshape(x.shape)
    return zero_unless(used, x)


@dataclass(frozen=True)
class Convolve(Op):
    """What the three directions share: each computes one of the input, the filter and the output from the other two."""

    family = "conv"
    contraction = True
    geometry: Geometry

    def shapes(self, *inputs: Spec) -> tuple[Shape, Shape, Shape]:
        """Return the shapes of the forward convolution's input, filter and output."""
        raise NotImplementedError

    def roles(self, inputs: Sequence[Any], output: Any) -> tuple[Any, Any, Any]:
        """Return whatever stands for this op's operands in the forward convolution's order: input, filter, output."""
        raise NotImplementedError

    def operand_order(self, position: int, *inputs: Spec) -> Order:
        return channels_last(len(inputs[position].shape))

    def fuses_gradient(self, call: Call) -> bool:
        return call.selected and call.needs_grad[1]

    def operations(self, *inputs: Spec) -> int:
        _, w, y = self.shapes(*inputs)
        return 2 * math.prod(y) * math.prod(w[1:])


@dataclass(frozen=True)
class ConvForward(Convolve):
    """From an input and a filter to the output."""

    direction = "forward"

    def shapes(self, *inputs: Spec) -> tuple[Shape, Shape, Shape]:
        x, w = inputs[0].shape, inputs[1].shape
        return x, w, (x[0], w[0], *self.geometry.output_size(x[2:], w[2:]))

    def roles(self, inputs: Sequence[Any], output: Any) -> tuple[Any, Any, Any]:
        return inputs[0], inputs[1], output

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, w, groups, rank = inputs[0].shape, inputs[1].shape, self.geometry.groups, self.geometry.rank
        require_rank(x, rank)
        if len(w) != len(x) or not all(w) or w[0] % groups:
            raise ShapeError(f"a filter is (outputs, inputs / groups, {axis_names(rank)}), but got {w} for {groups=}.")
        if x[1] != w[1] * groups:
            channels_first = (0, rank + 1, *range(1, rank + 1))
            hint = f" This looks channels-last: try x.transpose{channels_first}." if x[-1] == w[1] * groups else ""
            raise ShapeError(
                f"expected {w[1] * groups} input channels, but got shape {x}. "
                f"{sample_name(rank).capitalize()}s are (batch, channels, {axis_names(rank)}).{hint}"
            )
        require_one_float_type("a convolution", inputs[0], inputs[1])
        self.geometry.require_within_limits(x[2:], w[2:])
        y = self.shapes(*inputs)[2]
        if min(y[2:]) < 1:
            kernel, size = ("×".join(map(str, shape[2:])) for shape in (w, x))
            raise ShapeError(
                f"a kernel of {kernel} with dilation {self.geometry.dilation} is larger than the padded "
                f"{sample_name(rank)} of {size}. Use larger {sample_name(rank)}s or more padding."
            )
        return (Spec.channels_last(y, inputs[0].dtype),)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return later or not self._covers_input(*inputs)

    @functools.lru_cache(maxsize=4096)  # noqa: B019 - an op is a value, and backward asks at every step
    def _covers_input(self, *inputs: Spec) -> bool:
        (x, w, y), geometry = self.shapes(*inputs), self.geometry
        return all(map(windows_cover, x[2:], y[2:], w[2:], geometry.stride, geometry.before, geometry.dilation))

    def backward_problems(self, x: Spec, w: Spec) -> tuple[Problem, Problem]:
        y = Spec.channels_last(self.shapes(x, w)[2], x.dtype)
        by_data, by_filter = ConvBackwardData(self.geometry, x.shape), ConvBackwardFilter(self.geometry, w.shape)
        return Problem(by_data, (y, w)), Problem(by_filter, (x, y))

    def in_direction(self, direction: str | None, x: Spec, w: Spec) -> Problem:
        """Return this convolution's problem in one of the three directions."""
        problems = Problem(self, (x, w)), *self.backward_problems(x, w)
        return next(problem for problem in problems if problem.op.direction == direction)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        by_data = ConvBackwardData(self.geometry, call.specs[0].shape)
        by_filter = ConvBackwardFilter(self.geometry, call.specs[1].shape)
        x = call.saved[0]
        if call.selected and call.needs_grad[1]:
            x = _without_unused(x, outputs[0], self.geometry, call.specs[1].shape[2:])
        return [
            apply(by_data, outputs[0], call.saved[1])[0] if call.needs_grad[0] else None,
            apply(by_filter, x, outputs[0])[0] if call.needs_grad[1] else None,
        ]


@dataclass(frozen=True)
class ConvBackwardData(Convolve):
    """From the output's gradient and the filter to the input's gradient. It is also the transposed convolution."""

    direction = "backward_data"
    input_shape: Shape

    def shapes(self, *inputs: Spec) -> tuple[Shape, Shape, Shape]:
        return self.input_shape, inputs[1].shape, inputs[0].shape

    def roles(self, inputs: Sequence[Any], output: Any) -> tuple[Any, Any, Any]:
        return output, inputs[1], inputs[0]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        require_one_float_type("a convolution", inputs[0], inputs[1])
        self.geometry.require_within_limits(self.input_shape[2:], inputs[1].shape[2:])
        return (Spec.channels_last(self.input_shape, inputs[0].dtype),)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        """Whether a cell may never reach the loss, as when all that it adds to is cropped as padding."""
        (x, w, y), geometry = self.shapes(*inputs), self.geometry
        reaching = map(_windows_reach, x[2:], y[2:], w[2:], geometry.stride, geometry.before, geometry.dilation)
        return later or not all(reaching)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        by_filter = ConvBackwardFilter(self.geometry, call.specs[1].shape)
        x = call.saved[0]
        if call.selected and call.needs_grad[1]:
            x = _without_unused(x, outputs[0], self.geometry, call.specs[1].shape[2:], transposed=True)
        return [
            apply(ConvForward(self.geometry), outputs[0], call.saved[1])[0] if call.needs_grad[0] else None,
            apply(by_filter, outputs[0], x)[0] if call.needs_grad[1] else None,
        ]


@dataclass(frozen=True)
class ConvBackwardFilter(Convolve):
    """From the input and the output's gradient to the filter's gradient."""

    direction = "backward_filter"
    filter_shape: Shape

    def shapes(self, *inputs: Spec) -> tuple[Shape, Shape, Shape]:
        return inputs[0].shape, self.filter_shape, inputs[1].shape

    def roles(self, inputs: Sequence[Any], output: Any) -> tuple[Any, Any, Any]:
        return inputs[0], output, inputs[1]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec.channels_last(self.filter_shape, inputs[0].dtype),)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        by_data = ConvBackwardData(self.geometry, call.specs[0].shape)
        return [
            apply(by_data, call.saved[1], outputs[0])[0] if call.needs_grad[0] else None,
            apply(ConvForward(self.geometry), call.saved[0], outputs[0])[0] if call.needs_grad[1] else None,
        ]
