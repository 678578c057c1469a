"""`conv2d` and its siblings, which check a user's settings and apply the ops of `ops/convolution.py`."""

import functools
import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from minidl.core.conversion import operands
from minidl.core.dispatch import REMEMBERED_CALLS, apply, for_contraction, note_on_tapes, reordered, untaped
from minidl.core.op import Op
from minidl.core.settings import current_scope
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.core.weight_casts import narrowed
from minidl.ir.layout import channels_last
from minidl.ir.spec import Shape, Spec
from minidl.ops.convolution import ConvBackwardData, ConvForward, Geometry
from minidl.ops.dense import BiasAdd, with_bias
from minidl.ops.padding import pad
from minidl.ops.products import factors
from minidl.ops.spatial import (
    PaddingLike,
    PerAxis,
    axis_names,
    for_rank,
    parse_padding,
    per_axis,
    require_rank,
    sample_name,
)
from minidl.support.arguments import Pair, integer
from minidl.support.errors import ArgumentError, ShapeError
from minidl.support.sizes import ceil_div

LONG_ROW = 32  # Where a filter spans a longer one, the data gradient would try all its taps to find the one that fits.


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
    rank: int,
    x: Any,
    weight: Any,
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PaddingLike = 0,
    dilation: PerAxis = 1,
    groups: int = 1,
) -> Tensor:
    """Return the convolution over `rank` spatial axes. The other arguments are those of `conv2d`."""
    x, weight = factors(x, weight)
    key = rank, id(stride), id(padding), id(dilation), id(groups)
    op, is_same, _ = _parsed.get(key) or _parse(key, rank, stride, padding, dilation, groups)
    if is_same and x.ndim == weight.ndim == rank + 2:  # The op reports any other shapes.
        strides, _, dilations, groups = op.geometry
        edges = tuple(map(_same_padding, x.shape[2:], weight.shape[2:], strides, dilations))
        op = _forward_op(strides, edges, dilations, groups)
    weight = narrowed(weight, channels_last(rank + 2))
    if _spans_long_rows(op.geometry, x._spec.shape, weight._spec.shape):
        x, weight = _rows_as_channels(x), _rows_as_channels(weight)
    return _with_its_bias(op, x, weight, bias)


def _spans_long_rows(geometry: Geometry, x: Shape, weight: Shape) -> bool:
    """Whether a filter covers the whole of a long last axis, as one over a sentence's embeddings does."""
    if len(weight) < 3 or weight[-1] <= LONG_ROW or not len(x) == len(weight) == geometry.rank + 2:
        return False
    is_plain = geometry.padding[-1] == (0, 0) and geometry.dilation[-1] == geometry.groups == 1
    return is_plain and (x[1], x[-1]) == (weight[1], weight[-1]) and all(map(operator.ge, x[2:], weight[2:]))


def _rows_as_channels(x: Tensor) -> Tensor:
    """Return an operand with its last axis among the channels, which is a view if it is channels-last."""
    rows = x.transpose(channels_last(x.ndim)).reshape(len(x), *x.shape[2:-1], 1, x.shape[-1] * x.shape[1])
    return rows.transpose(0, x.ndim - 1, *range(1, x.ndim - 1))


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
    bias: Any = None,
    stride: PerAxis = 1,
    padding: PaddingLike = 0,
    output_padding: PerAxis = 0,
    groups: int = 1,
    dilation: PerAxis = 1,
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


_OF_SIGNALS = """Cross-correlate (batch, channels, length) with a filter of shape (outputs, inputs / groups, length).

`padding` is a number, (before, after) or "same".
"""
_OF_IMAGES = """Cross-correlate images with a filter of shape (outputs, inputs / groups, height, width).

`padding` is a number, (height, width), ((top, bottom), (left, right)), or "same": an output of ceil(size / stride),
with any odd cell at the end.
"""
_OF_VOLUMES = """Cross-correlate volumes with a filter of shape (outputs, inputs / groups, depth, height, width).

The settings are those of `conv2d`, for three axes.
"""
_TRANSPOSED = """The transpose of `{}`, which enlarges by its stride. The filter is (inputs, outputs / groups, {}).

`padding` is cropped from the edges of the result, and `output_padding` is given back at the end of each axis.
"""
conv1d = for_rank(convolve, 1, "conv1d", _OF_SIGNALS)
conv2d = for_rank(convolve, 2, "conv2d", _OF_IMAGES)
conv3d = for_rank(convolve, 3, "conv3d", _OF_VOLUMES)
conv_transpose1d = for_rank(convolve_transposed, 1, "conv_transpose1d", _TRANSPOSED.format("conv1d", axis_names(1)))
conv_transpose2d = for_rank(convolve_transposed, 2, "conv_transpose2d", _TRANSPOSED.format("conv2d", axis_names(2)))
conv_transpose3d = for_rank(convolve_transposed, 3, "conv_transpose3d", _TRANSPOSED.format("conv3d", axis_names(3)))
