"""Convolution over any number of spatial axes: an op for each direction, since each has its own best algorithm."""

import functools
import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidl.core.conversion import operands
from minidl.core.dispatch import REMEMBERED_CALLS, apply, for_contraction, note_on_tapes, reordered, untaped
from minidl.core.movement import Unslice
from minidl.core.narrowing import narrowed
from minidl.core.op import Call, Gradients, Op
from minidl.core.settings import current_scope
from minidl.core.shapes import broadcast_to
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.ir.layout import Order, channels_last
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape, Spec
from minidl.ops.arranging import along, pad
from minidl.ops.dense import BiasAdd, with_bias
from minidl.ops.products import factors, has_gradient, require_one_float_type, zero_unless
from minidl.ops.spatial import (
    Padding,
    PaddingLike,
    PerAxis,
    axis_names,
    parse_padding,
    per_axis,
    require_rank,
    sample_name,
    windows_cover,
)
from minidl.support.arguments import Pair, integer, require_window_fits
from minidl.support.errors import ArgumentError, ShapeError
from minidl.support.sizes import ceil_div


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


@dataclass(frozen=True)
class _Biased(Op):
    """From (x, weight, bias) to a convolution with its bias, which plain mode can then run as one launch.

    A trace has no need of it, as the compiler attaches the bias. The operands are in the convolution's precision.
    """

    family = "conv"
    core: ConvForward

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return BiasAdd().infer(*self.core.infer(*inputs[:2]), inputs[2])

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        return [with_bias(apply(self.core, *inputs[:2])[0], inputs[2])]


def _with_its_bias(op: ConvForward, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
    """Return a convolution with its bias, if it has one. The tapes hear of two ops, even where they run as one."""
    if bias is None:
        return apply(op, x, weight)[0]
    scope = current_scope()
    # A search is for the convolution alone, whose record serves every epilogue.
    if tracing.get() is not None or scope.settings.prefer == "autotune" or scope.settings.debug_nans:
        return with_bias(apply(op, x, weight)[0], bias)
    pair = for_contraction(op, (x, weight), scope)
    if x.ndim == weight.ndim == op.geometry.rank + 2:  # The op reports any other shapes.
        pair = tuple([reordered(each, channels_last(x.ndim)) for each in pair])
    bias = operands(pair[0], bias)[1]
    with untaped():
        (y,) = apply(_Biased(op), *pair, bias)
    unbiased = Tensor(y._spec, y._device)  # No gradient rule reads it.
    note_on_tapes(op, pair, [unbiased])
    note_on_tapes(BiasAdd(), [unbiased, bias], [y])
    return y


def _same_padding(size: int, kernel: int, stride: int, dilation: int) -> Pair:
    total = max((ceil_div(size, stride) - 1) * stride + dilation * (kernel - 1) + 1 - size, 0)
    return total // 2, total - total // 2


def convolve(
    rank: int, x: Any, weight: Any, bias: Any, stride: PerAxis, padding: PaddingLike, dilation: PerAxis, groups: int
) -> Tensor:
    """Return the convolution over `rank` spatial axes. The other arguments are those of `conv2d`."""
    x, weight = factors(x, weight)
    key = rank, id(stride), id(padding), id(dilation), id(groups)
    op, is_same, _ = _parsed.get(key) or _parse(key, rank, stride, padding, dilation, groups)
    if is_same and x.ndim == weight.ndim == rank + 2:  # The op reports any other shapes.
        strides, _, dilations, groups = op.geometry
        edges = tuple(map(_same_padding, x.shape[2:], weight.shape[2:], strides, dilations))
        op = _forward_op(strides, edges, dilations, groups)
    return _with_its_bias(op, x, narrowed(weight, channels_last(rank + 2)), bias)


class _Parsed(NamedTuple):
    """What a convolution's settings come to."""

    op: ConvForward
    is_same: bool  # Whether the op's padding has yet to be worked out from the shapes.
    settings: tuple[Any, ...]  # While these are kept, no other objects can have their identities.


# A layer passes the same objects at each call. Equal ones would not do as a key: 1.0 equals 1, but is no stride.
_parsed: dict[Hashable, _Parsed] = {}


def _parse(key: Hashable, rank: int, *settings: Any) -> _Parsed:
    """Check a stride, a padding, a dilation and the groups. Unless they can change, the result is kept under `key`."""
    stride, padding, dilation, groups = settings
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    edges = parse_padding(padding, rank)
    op = _forward_op(strides, edges or ((0, 0),) * rank, dilations, integer("groups", groups))
    parsed = _Parsed(op, edges is None, settings)
    if _is_constant(settings):
        if len(_parsed) >= REMEMBERED_CALLS:
            _parsed.clear()
        _parsed[key] = parsed
    return parsed


def _is_constant(value: Any) -> bool:
    return all(map(_is_constant, value)) if type(value) is tuple else type(value) in (int, str)


@functools.lru_cache(maxsize=1024)
def _forward_op(*geometry: Any) -> ConvForward:
    """Return the op. A call is looked up sooner if that is the same object as before."""
    return ConvForward(Geometry(*geometry))


def transposed_geometry(
    rank: int, stride: PerAxis, padding: PaddingLike, output_padding: PerAxis, dilation: PerAxis, groups: int
) -> tuple[Geometry, tuple[int, ...]]:
    """Return the geometry of the convolution that is transposed, and the output padding of each axis."""
    edges, extra = parse_padding(padding, rank), per_axis("output_padding", output_padding, rank, 0)
    if edges is None:
        raise ArgumentError("a transposed convolution's padding is given in numbers: what to crop from each edge.")
    strides, dilations = per_axis("stride", stride, rank), per_axis("dilation", dilation, rank)
    if any(n >= max(s, d) for n, s, d in zip(extra, strides, dilations, strict=True)):
        raise ArgumentError(f"output_padding must be less than the stride or the dilation, but got {output_padding}.")
    return Geometry(strides, edges, dilations, integer("groups", groups)), extra


def convolve_transposed(
    rank: int,
    x: Any,
    weight: Any,
    bias: Any,
    stride: PerAxis,
    padding: PaddingLike,
    output_padding: PerAxis,
    groups: int,
    dilation: PerAxis,
) -> Tensor:
    """Return the transposed convolution over `rank` spatial axes. The other arguments are `conv_transpose2d`'s."""
    x, weight = factors(x, weight)
    geometry, extra = transposed_geometry(rank, stride, padding, output_padding, dilation, groups)
    require_rank(x.shape, rank)
    samples = f"{sample_name(rank)}s of shape {x.shape}"
    if weight.ndim != x.ndim or not weight.size or weight.shape[0] != x.shape[1] or x.shape[1] % groups:
        raise ShapeError(
            f"a transposed filter is (inputs, outputs / groups, {axis_names(rank)}), but got {weight.shape} for "
            f"{samples} and {groups=}."
        )
    sizes, edges, zeros = [], [], []
    smallest = geometry.input_size(x.shape[2:], weight.shape[2:])
    for size, step, (before, after), more in zip(smallest, geometry.stride, geometry.padding, extra, strict=True):
        # An output padding of a whole stride would give the convolution that this transposes one more output. So it
        # is taken from the cropped edge instead, and what that cannot supply is appended as zeros.
        uncropped, appended = (0, 0) if more < step else (min(more, after), max(more - after, 0))
        sizes.append(size + more - appended)
        edges.append((before, after - uncropped))
        zeros.append((0, appended))
    if min(*sizes, *x.shape[2:]) < 1:
        raise ShapeError(f"a padding of {padding} leaves nothing of the result for {samples}.")
    shape = (x.shape[0], weight.shape[1] * groups, *sizes)
    weight = narrowed(weight, channels_last(rank + 2))
    (y,) = apply(ConvBackwardData(geometry._replace(padding=tuple(edges)), shape), x, weight)
    return with_bias(pad(y, [(0, 0), (0, 0), *zeros]), bias)


def conv1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PaddingLike = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate (batch, channels, length) with a filter of shape (outputs, inputs / groups, length).

    `padding` is a number, (before, after) or "same".
    """
    return convolve(1, x, weight, bias, stride, padding, dilation, groups)


def conv2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PaddingLike = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate images with a filter of shape (outputs, inputs / groups, height, width).

    `padding` is a number, (height, width), ((top, bottom), (left, right)), or "same": an output of ceil(size / stride),
    with any odd cell at the end.
    """
    return convolve(2, x, weight, bias, stride, padding, dilation, groups)


def conv3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PaddingLike = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Cross-correlate volumes with a filter of shape (outputs, inputs / groups, depth, height, width).

    The settings are those of `conv2d`, for three axes.
    """
    return convolve(3, x, weight, bias, stride, padding, dilation, groups)


def conv_transpose1d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PaddingLike = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of `conv1d`. The filter is (inputs, outputs / groups, length). See `conv_transpose2d`."""
    return convolve_transposed(1, x, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose2d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PaddingLike = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of `conv2d`, which enlarges images by its stride. The filter is (inputs, outputs / groups, h, w).

    `padding` is cropped from the edges of the result, and `output_padding` is given back at the bottom and the right.
    """
    return convolve_transposed(2, x, weight, bias, stride, padding, output_padding, groups, dilation)


def conv_transpose3d(
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PaddingLike = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
) -> Tensor:
    """The transpose of `conv3d`. The filter is (inputs, outputs / groups, d, h, w). See `conv_transpose2d`."""
    return convolve_transposed(3, x, weight, bias, stride, padding, output_padding, groups, dilation)
