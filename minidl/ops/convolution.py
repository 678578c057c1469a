"""Two-dimensional convolution: three ops, one for each direction, since each has its own best algorithm."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidl.core.dispatch import apply
from minidl.core.movement import Unslice
from minidl.core.op import Call, Gradients, Op
from minidl.core.shapes import broadcast_to
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import Array
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape, Spec
from minidl.ops.arranging import along, pad
from minidl.ops.dense import with_bias
from minidl.ops.products import factors, has_gradient, require_one_float_type, zero_unless
from minidl.support.arguments import Pair, PairLike, integer, pair, require_window_fits
from minidl.support.errors import ArgumentError, ShapeError
from minidl.support.sizes import ceil_div

Padding = tuple[Pair, Pair]  # (top, bottom), (left, right)
PaddingLike = PairLike | Sequence[Sequence[int]] | str


class Geometry(NamedTuple):
    stride: Pair = (1, 1)
    padding: Padding = ((0, 0), (0, 0))
    dilation: Pair = (1, 1)
    groups: int = 1

    def output_size(self, size: Sequence[int], kernel: Sequence[int]) -> Shape:
        per_axis = zip(size, kernel, self.stride, self.padding, self.dilation, strict=True)
        return tuple((n + sum(pads) - d * (k - 1) - 1) // s + 1 for n, k, s, pads, d in per_axis)

    def require_within_limits(self, size: Sequence[int], kernel: Sequence[int]) -> None:
        for n, k, s, pads, d in zip(size, kernel, self.stride, self.padding, self.dilation, strict=True):
            require_window_fits(n, max(d * (k - 1) + 1, d), s, pads)


def _any_in_windows(marks: Tensor, axis: int, taps: int, dilation: int) -> Tensor:
    """Whether each window along an axis holds a mark. The windows double in length, so a long one takes few ops."""
    length = 1
    while length < taps:
        added = min(length, taps - length)
        marks = along(marks, axis, -added * dilation) | along(marks, axis, added * dilation, None)
        length += added
    return marks


def _without_unused(x: Tensor, g: Tensor, geometry: Geometry, kernel: Shape, transposed: bool = False) -> Tensor:
    """The input of a convolution, with zeros in the cells that reach no output that has a gradient in `g`."""
    batch, groups = len(x), geometry.groups
    if not (x.size and g.size):
        return x
    by_group = g if groups == 1 else g.reshape(batch, groups, g.shape[1] // groups, *g.shape[2:])
    used = has_gradient(by_group, -3).reshape(batch, groups, *g.shape[2:])
    for axis, taps, stride, (before, after), dilation in zip((2, 3), kernel, *geometry[:3], strict=True):
        size, reach = x.shape[axis], (taps - 1) * dilation
        if transposed:
            padded = pad(used, [(before, after) if each == axis else (0, 0) for each in range(4)])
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


def require_images(shape: Shape) -> None:
    if len(shape) != 4:
        hint = " For one image try x[None], and for grey images x[:, None]." if len(shape) == 3 else ""
        raise ShapeError(f"images are (batch, channels, height, width), but got shape {shape}.{hint}")


@dataclass(frozen=True)
class Convolve(Op):
    """What the three directions share: each computes one of the input, the filter and the output from the other two."""

    family = "conv"
    contraction = True
    geometry: Geometry

    def shapes(self, *inputs: Spec) -> tuple[Shape, Shape, Shape]:
        """The shapes of the forward convolution's input, filter and output."""
        raise NotImplementedError

    def roles(self, inputs: Sequence[Any], output: Any) -> tuple[Any, Any, Any]:
        """Anything that stands for this op's operands, in the order input, filter, output."""
        raise NotImplementedError

    def operations(self, *inputs: Spec) -> int:
        _, w, y = self.shapes(*inputs)
        return 2 * math.prod(y) * math.prod(w[1:])

    def finish(self, result: Array, *terms: Array) -> Array:
        """What follows the convolution itself, in NumPy and in place. `terms` are the inputs after the first two."""
        return result


@dataclass(frozen=True)
class ConvForward(Convolve):
    direction = "forward"

    def shapes(self, *inputs: Spec) -> tuple[Shape, Shape, Shape]:
        x, w = inputs[0].shape, inputs[1].shape
        return x, w, (x[0], w[0], *self.geometry.output_size(x[2:], w[2:]))

    def roles(self, inputs: Sequence[Any], output: Any) -> tuple[Any, Any, Any]:
        return inputs[0], inputs[1], output

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, w, groups = inputs[0].shape, inputs[1].shape, self.geometry.groups
        require_images(x)
        if len(w) != 4 or not all(w) or w[0] % groups:
            raise ShapeError(f"a filter is (outputs, inputs / groups, height, width), but got {w} for {groups=}.")
        if x[1] != w[1] * groups:
            hint = " This looks channels-last: try x.transpose(0, 3, 1, 2)." if x[3] == w[1] * groups else ""
            raise ShapeError(
                f"expected {w[1] * groups} input channels, but got shape {x}. "
                f"Images are (batch, channels, height, width).{hint}"
            )
        require_one_float_type("a convolution", inputs[0], inputs[1])
        self.geometry.require_within_limits(x[2:], w[2:])
        y = self.shapes(*inputs)[2]
        if min(y[2:]) < 1:
            raise ShapeError(
                f"a {w[2]}×{w[3]} kernel with dilation {self.geometry.dilation} is larger than the padded "
                f"{x[2]}×{x[3]} image. Use larger images or more padding."
            )
        return (Spec(y, inputs[0].dtype),)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1)

    def backward_problems(self, x: Spec, w: Spec) -> tuple[Problem, Problem]:
        y = Spec(self.shapes(x, w)[2], x.dtype)
        by_data, by_filter = ConvBackwardData(self.geometry, x.shape), ConvBackwardFilter(self.geometry, w.shape)
        return Problem(by_data, (y, w)), Problem(by_filter, (x, y))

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
    direction = "backward_data"
    input_shape: Shape

    def shapes(self, *inputs: Spec) -> tuple[Shape, Shape, Shape]:
        return self.input_shape, inputs[1].shape, inputs[0].shape

    def roles(self, inputs: Sequence[Any], output: Any) -> tuple[Any, Any, Any]:
        return output, inputs[1], inputs[0]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        require_one_float_type("a convolution", inputs[0], inputs[1])
        self.geometry.require_within_limits(self.input_shape[2:], inputs[1].shape[2:])
        return (Spec(self.input_shape, inputs[0].dtype),)

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1)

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
    direction = "backward_filter"
    filter_shape: Shape

    def shapes(self, *inputs: Spec) -> tuple[Shape, Shape, Shape]:
        return inputs[0].shape, self.filter_shape, inputs[1].shape

    def roles(self, inputs: Sequence[Any], output: Any) -> tuple[Any, Any, Any]:
        return inputs[0], output, inputs[1]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(self.filter_shape, inputs[0].dtype),)


def parse_padding(padding: Any) -> Padding | None:
    """Explicit padding for each edge, or None for "same"."""
    if isinstance(padding, str):
        if padding.lower() not in ("same", "valid"):
            raise ArgumentError(f"padding is a number, a pair, a pair of pairs or 'same', but got {padding!r}.")
        return None if padding.lower() == "same" else ((0, 0), (0, 0))
    if isinstance(padding, tuple | list) and len(padding) == 2:
        return pair("padding", padding[0], 0), pair("padding", padding[1], 0)
    return (pair("padding", padding, 0),) * 2


def _same_padding(size: int, kernel: int, stride: int, dilation: int) -> Pair:
    total = max((ceil_div(size, stride) - 1) * stride + dilation * (kernel - 1) + 1 - size, 0)
    return total // 2, total - total // 2


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PairLike = 1,
    padding: PaddingLike = 0,
    dilation: PairLike = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate images with a filter of shape (outputs, inputs / groups, height, width).

    `padding` is a number, (height, width), ((top, bottom), (left, right)), or "same": an output of ceil(size / stride),
    with any odd cell at the end.
    """
    x, weight = factors(x, weight)
    strides, dilations, edges = pair("stride", stride), pair("dilation", dilation), parse_padding(padding)
    if edges is None and x.ndim == weight.ndim == 4:
        rows, columns = map(_same_padding, x.shape[2:], weight.shape[2:], strides, dilations)
        edges = rows, columns
    geometry = Geometry(strides, edges or ((0, 0), (0, 0)), dilations, integer("groups", groups))
    return with_bias(apply(ConvForward(geometry), x, weight)[0], bias)


def require_signals(shape: Shape) -> None:
    if len(shape) != 3:
        raise ShapeError(f"signals are (batch, channels, length), but got shape {shape}.")


def padding_of_row(padding: Any) -> PaddingLike:
    """The padding of a signal, as that of an image of one row."""
    return padding if isinstance(padding, str) else ((0, 0), pair("padding", padding, 0))


def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: int = 1,
    padding: PairLike | str = 0,
    dilation: int = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate (batch, channels, length) with a filter of shape (outputs, inputs / groups, length).

    `padding` is a number, (before, after) or "same".
    """
    x, weight = factors(x, weight)
    require_signals(x.shape)
    if weight.ndim != 3 or x.shape[1] != weight.shape[1] * integer("groups", groups):
        raise ShapeError(
            f"a filter for (batch, channels, length) is (outputs, channels / groups, length), but got {weight.shape} "
            f"for shape {x.shape} and {groups=}."
        )
    rows = (each.reshape(*each.shape[:2], 1, each.shape[2]) for each in (x, weight))
    strides, dilations = (1, integer("stride", stride)), (1, integer("dilation", dilation))
    y = conv2d(next(rows), next(rows), bias, strides, padding_of_row(padding), dilations, groups)
    return y.reshape(*y.shape[:2], y.shape[3])


def transposed_geometry(
    stride: PairLike, padding: PaddingLike, output_padding: PairLike, dilation: PairLike, groups: int
) -> tuple[Geometry, Pair]:
    edges, extra = parse_padding(padding), pair("output_padding", output_padding, 0)
    if edges is None:
        raise ArgumentError("a transposed convolution's padding is given in numbers: what to crop from each edge.")
    geometry = Geometry(pair("stride", stride), edges, pair("dilation", dilation), integer("groups", groups))
    if any(n >= max(s, d) for n, s, d in zip(extra, geometry.stride, geometry.dilation, strict=True)):
        raise ArgumentError(f"output_padding must be less than the stride or the dilation, but got {output_padding}.")
    return geometry, extra


def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PairLike = 1,
    padding: PaddingLike = 0,
    output_padding: PairLike = 0,
    groups: int = 1,
    dilation: PairLike = 1,
) -> Tensor:
    """The transpose of `conv2d`, which enlarges images by its stride. The filter is (inputs, outputs / groups, h, w).

    `padding` is cropped from the edges of the result, and `output_padding` is given back at the bottom and the right.
    """
    x, weight = factors(x, weight)
    geometry, extra = transposed_geometry(stride, padding, output_padding, dilation, groups)
    require_images(x.shape)
    if weight.ndim != 4 or not weight.size or weight.shape[0] != x.shape[1] or x.shape[1] % groups:
        raise ShapeError(
            f"a transposed filter is (inputs, outputs / groups, height, width), but got {weight.shape} for images of "
            f"shape {x.shape} and {groups=}."
        )
    sizes, edges, zeros = [], [], []
    for n, k, s, (before, after), d, more in zip(x.shape[2:], weight.shape[2:], *geometry[:3], extra, strict=True):
        # A whole stride more would give the convolution that this transposes one more output.
        uncropped, added = (0, 0) if more < s else (min(more, after), max(more - after, 0))
        sizes.append((n - 1) * s + d * (k - 1) + 1 - before - after + more - added)
        edges.append((before, after - uncropped))
        zeros.append((0, added))
    if min(*sizes, *x.shape[2:]) < 1:
        raise ShapeError(f"a padding of {padding} leaves nothing of the result for images of shape {x.shape}.")
    shape = (x.shape[0], weight.shape[1] * groups, *sizes)
    (y,) = apply(ConvBackwardData(geometry._replace(padding=(edges[0], edges[1])), shape), x, weight)
    return with_bias(pad(y, [(0, 0), (0, 0), *zeros]), bias)
