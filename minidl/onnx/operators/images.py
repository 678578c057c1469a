"""Convolution, pooling and resizing."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.bounds import of_dtype
from minidl.ir.dtypes import FLOAT64, FLOATS, Array
from minidl.onnx.operators.table import among, enter, operator, unrolled
from minidl.ops.conv_functions import convolve, convolve_transposed
from minidl.ops.dense import with_bias
from minidl.ops.manipulation import along
from minidl.ops.pooling import average_pool, max_pool
from minidl.ops.resampling import Entries, Interpolated, Nearest, Stencil, cubic_weights, resample
from minidl.ops.spatial import rank_of
from minidl.support.arguments import axis_numbers, integer
from minidl.support.errors import ShapeError
from minidl.support.sizes import ceil_div

MOST_ENTRIES = 2**24  # The table of weights that resizes or averages one axis has at most this many.

Sizes = Sequence[int]
AUTO_PAD = among("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")
_ROUNDINGS: dict[str, Any] = {
    "floor": np.floor,
    "ceil": np.ceil,
    "round_prefer_floor": lambda at: np.ceil(at - 0.5),
    "round_prefer_ceil": lambda at: np.floor(at + 0.5),
}

enter(
    AffineGrid=lambda theta, *, size, align_corners: ops.affine_grid(theta, size, bool(align_corners)),
    GlobalAveragePool=lambda x: x.mean(tuple(range(2, x.ndim)), keepdims=True),
    GlobalLpPool=lambda x, *, p: ops.vector_norm(x, axis=range(2, x.ndim), keepdims=True, ord=p).astype(x.dtype),
    GlobalMaxPool=lambda x: x.max(tuple(range(2, x.ndim)), keepdims=True),
)


@dataclass(frozen=True)
class Sliding(Stencil):
    """A window along one axis. As a stencil it averages."""

    kernel: int
    stride: int
    dilation: int
    before: int
    after: int
    count_include_pad: bool = False

    def entries(self) -> Entries:
        unrolled(self.outputs * self.kernel * self.dilation, "weights", MOST_ENTRIES)
        cells = np.arange(self.outputs)[:, None] * self.stride + np.arange(self.kernel) * self.dilation - self.before
        inside = (cells >= 0) & (cells < self.inputs)
        counts = (cells < self.inputs + self.after if self.count_include_pad else inside).sum(1)
        rows = np.nonzero(inside)[0]
        return rows, cells[inside], 1 / counts[rows]

    @property
    def overhang(self) -> int:
        """How far the last window reaches beyond the input."""
        return (self.outputs - 1) * self.stride + (self.kernel - 1) * self.dilation + 1 - self.before - self.inputs


def _same_padding(total: int, auto_pad: str) -> tuple[int, ...]:
    return (total // 2, total - total // 2)[:: 1 if auto_pad == "SAME_UPPER" else -1]


def _windows(
    x: Tensor,
    kernel: Sizes,
    strides: Sizes,
    dilations: Sizes,
    pads: Sizes,
    auto_pad: str,
    ceil_mode: int = 0,
    counted: int = 0,
) -> list[Sliding]:
    """Return the window along each spatial axis, from a node's attributes."""
    rank, found = x.ndim - 2, []
    pads = pads or [0] * 2 * rank
    axes = zip(
        x.shape[2:], kernel, strides or [1] * rank, dilations or [1] * rank, pads[:rank], pads[rank:], strict=True
    )
    for size, k, s, d, before, after in axes:
        span = (integer("a kernel's size", k) - 1) * integer("a dilation", d) + 1
        if auto_pad.startswith("SAME"):
            before, after = _same_padding(max((ceil_div(size, s) - 1) * s + span - size, 0), auto_pad)
        count = (size + before + after - span + (s - 1) * ceil_mode) // integer("a stride", s) + 1
        count -= bool(ceil_mode and (count - 1) * s >= size + before)
        if count < 1:
            raise ShapeError(f"a window of {tuple(kernel)} does not fit shape {x.shape}. Use larger inputs.")
        found.append(Sliding(size, count, k, s, d, before, after, bool(counted)))
    return found


@operator("Conv", auto_pad=AUTO_PAD)
def convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
) -> Tensor:
    edges = [(each.before, each.after) for each in _windows(x, weight.shape[2:], strides, dilations, pads, auto_pad)]
    return convolve(rank_of(x.shape), x, weight, bias, strides or 1, edges, dilations or 1, group)


@operator("ConvTranspose", auto_pad=AUTO_PAD)
def _transposed_convolution(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    output_padding: Sizes = (),
    output_shape: Sizes = (),
) -> Tensor:
    rank = rank_of(x.shape)
    strides, dilations, extra = strides or [1] * rank, dilations or [1] * rank, output_padding or [0] * rank
    edges: list[tuple[int, ...]] = list(zip(pads[:rank], pads[rank:], strict=True)) or [(0, 0)] * rank
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-rank:] or np.multiply(x.shape[2:], strides).tolist()
        axes = zip(x.shape[2:], weight.shape[2:], strides, dilations, extra, wanted, strict=True)
        totals = [(n - 1) * s + (k - 1) * d + 1 + more - size for n, k, s, d, more, size in axes]
        edges = [_same_padding(total, auto_pad) if total > 0 else (0, total) for total in totals]
    cropped = [(before, max(after, 0)) for before, after in edges]
    y = convolve_transposed(rank, x, weight, None, strides, cropped, extra, group, dilations)
    return with_bias(ops.pad(y, [(0, 0), (0, 0), *((0, max(-after, 0)) for _, after in edges)]), bias)


def _native_settings(x: Tensor, windows: list[Sliding]) -> tuple[list[int], list[int], list[int], bool] | None:
    """Return the kernel, stride, padding and ceil mode with which minidl's pooling has these windows, if any do."""
    if x.dtype not in FLOATS:
        return None
    if any(w.dilation > 1 or 2 * w.before > w.kernel or (w.count_include_pad and w.before != w.after) for w in windows):
        return None
    kernel, stride, padding = ([getattr(w, name) for w in windows] for name in ("kernel", "stride", "before"))
    for ceil_mode in (False, True):
        if all(w.inputs + 2 * w.before >= w.kernel for w in windows):
            native = _windows(x, kernel, stride, (), padding * 2, "NOTSET", ceil_mode)
            if [w.outputs for w in native] == [w.outputs for w in windows]:
                return kernel, stride, padding, ceil_mode
    return None


def _cells_of(windows: list[Sliding]) -> Array:
    """Return the flat position of each cell of each window, as (*outputs, cells), with -1 for padding."""
    rank, sizes = len(windows), [w.inputs for w in windows]
    unrolled(math.prod(w.outputs * w.kernel for w in windows), "cells in all windows", 4 * MOST_ENTRIES)
    grid = np.ix_(*(np.arange(w.outputs) for w in windows), *(np.arange(w.kernel) for w in windows))
    at = [grid[n] * w.stride + grid[rank + n] * w.dilation - w.before for n, w in enumerate(windows)]
    inside = functools.reduce(np.logical_and, ((each >= 0) & (each < n) for each, n in zip(at, sizes, strict=True)))
    cells = np.where(inside, np.ravel_multi_index(at, sizes, "clip"), -1)
    return cells.reshape(*cells.shape[:rank], -1)


def _maxima_and_positions(x: Tensor, windows: list[Sliding], column_major: bool) -> tuple[Tensor, Tensor]:
    """Return each window's first maximum, and its position in the whole flattened batch."""
    cells, area = _cells_of(windows), math.prod(x.shape[2:])
    cells = np.where(cells < 0, np.where(cells < 0, area, cells).min(-1, keepdims=True), cells)  # It wins any tie.
    values = ops.take(x.reshape(*x.shape[:2], area), cells, 2)
    best = values.argmax(-1, keepdims=True)
    if column_major:
        cells = np.ravel_multi_index(np.unravel_index(cells, x.shape[2:]), x.shape[2:], order="F")
    planes = ops.arange(math.prod(x.shape[:2]), like=x).reshape(*x.shape[:2], *(1,) * cells.ndim)
    maxima, positions = (ops.take_along_axis(each, best, -1)[..., 0] for each in (values, planes * area + cells))
    return maxima, positions


@operator("MaxPool", outputs=2, auto_pad=AUTO_PAD)
def _max_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    ceil_mode: int = 0,
    storage_order: int = 0,
    count: int,
) -> Tensor | tuple[Tensor, Tensor]:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode)
    if count == 2:
        return _maxima_and_positions(x, windows, bool(storage_order))
    if settings := _native_settings(x, windows):
        return max_pool(len(windows), x, *settings)
    widths = [(0, 0), (0, 0), *((w.before, max(w.overhang, 0)) for w in windows)]
    x = ops.pad(x, widths, constant_values=of_dtype(x.dtype).low)
    for axis, w in enumerate(windows, 2):
        starts = [tap * w.dilation for tap in range(unrolled(w.kernel, "cells in a window", 256))]
        x = functools.reduce(
            ops.maximum, [along(x, axis, at, at + (w.outputs - 1) * w.stride + 1, w.stride) for at in starts]
        )
    return x


@operator("Col2Im")
def _fold(
    x: Tensor, *, image_shape: Sizes, block_shape: Sizes, strides: Sizes = (), dilations: Sizes = (), pads: Sizes = ()
) -> Tensor:
    images = ops.zeros((len(x), x.shape[1] // math.prod(block_shape), *image_shape), x.dtype, like=x)
    cells = _cells_of(_windows(images, block_shape, strides, dilations, pads, "NOTSET")).reshape(x.shape[2], -1).T
    flat = ops.pad(images.reshape(*images.shape[:2], -1), [(0, 0), (0, 0), (0, 1)])  # The last cell takes the padding.
    return flat.at[:, :, cells].add(x.reshape(*images.shape[:2], *cells.shape))[..., :-1].reshape(images.shape)


@operator("AveragePool", auto_pad=AUTO_PAD)
def _average_pool(
    x: Tensor,
    *,
    auto_pad: str,
    kernel_shape: Sizes,
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
    ceil_mode: int = 0,
    count_include_pad: int = 0,
) -> Tensor:
    windows = _windows(x, kernel_shape, strides, dilations, pads, auto_pad, ceil_mode, count_include_pad)
    if settings := _native_settings(x, windows):
        return average_pool(len(windows), x, *settings, bool(count_include_pad))
    for axis, window in enumerate(windows, 2):
        x = resample(x, axis, window)
    return x


@dataclass(frozen=True)
class Interpolation(Stencil):
    """Output `i` lies at `first + i * step` in the input. `mode` is "linear", "cubic" or a rounding to the nearest."""

    step: float
    first: float
    mode: str
    cubic: float
    width: float  # The filter's width, which is above 1 to antialias.
    exclude_outside: bool

    def entries(self) -> Entries:
        rows = np.arange(self.outputs)
        at = np.round(self.first + rows * self.step, 9)  # Rounding makes a tie exact.
        if self.mode in _ROUNDINGS:
            return rows, np.clip(_ROUNDINGS[self.mode](at), 0, self.inputs - 1).astype(int), np.ones(self.outputs)
        reach = math.ceil(self.width * (2 if self.mode == "cubic" else 1))
        cells: Array = np.floor(at).astype(int)[:, None] + np.arange(1 - reach, reach + 1)
        d = abs(cells - at[:, None]) / self.width
        weights = np.maximum(1 - d, 0)
        if self.mode == "cubic":
            weights = np.where(d <= 1, *cubic_weights(d, self.cubic)) * (d < 2)
        if self.exclude_outside:
            weights = weights * ((cells >= 0) & (cells < self.inputs))
        weights = weights / weights.sum(1, keepdims=True)
        return np.repeat(rows, 2 * reach), np.clip(cells, 0, self.inputs - 1).ravel(), weights.ravel()


def _as_meant(scale: float) -> float:
    """Return the simple fraction that a float32 scale is the rounding of, such as 1/3, or else the scale itself.

    Positions that lie exactly on a cell, or half way between two, would otherwise all fall to one side.
    """
    fractions = (float(Fraction(scale).limit_denominator(most)) for most in (2**4, 2**8, 2**12))
    return next((each for each in fractions if np.float32(each) == np.float32(scale)), scale)


def _placing(
    transformation: str, inputs: int, outputs: int, scale: float, region: tuple[float, float]
) -> tuple[float, float]:
    """Return the step from one output cell to the next, and where the first lies, both in the input's cells."""
    if transformation == "tf_crop_and_resize":
        start, end = (edge * (inputs - 1) for edge in region)
        return ((end - start) / (outputs - 1), start) if outputs > 1 else (0, (start + end) / 2)
    if transformation == "align_corners":
        return (inputs - 1) / max(outputs - 1, 1), 0
    if transformation == "asymmetric" or (transformation == "pytorch_half_pixel" and outputs == 1):
        return 1 / scale, 0
    if transformation == "tf_half_pixel_for_nn":
        return 1 / scale, 0.5 / scale
    centring = (inputs - outputs / scale) / 2 if transformation == "half_pixel_symmetric" else 0
    return 1 / scale, (1 / scale - 1) / 2 + centring


@operator(
    *("Resize", "Upsample"),
    mode=among("nearest", "linear", "cubic"),
    nearest_mode=among(*_ROUNDINGS),
    keep_aspect_ratio_policy=among("stretch", "not_larger", "not_smaller"),
    coordinate_transformation_mode=among(
        *("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "tf_half_pixel_for_nn"),
        *("align_corners", "asymmetric", "tf_crop_and_resize"),
    ),
)
def _resize(
    x: Tensor,
    *,
    roi: Sequence[float] = (),
    scales: Sequence[float] = (),
    sizes: Sizes = (),
    axes: Sizes | None = None,
    mode: str,
    coordinate_transformation_mode: str = "asymmetric",
    nearest_mode: str = "",
    cubic_coeff_a: float = 0,
    antialias: int = 0,
    exclude_outside: int = 0,
    extrapolation_value: float = 0,
    keep_aspect_ratio_policy: str = "stretch",
) -> Tensor:
    over = axis_numbers(axes, x.ndim)
    if not sizes:
        sizes = [math.floor(np.float32(x.shape[axis] * scale)) for axis, scale in zip(over, scales, strict=True)]
        scales = list(map(_as_meant, scales))
    else:
        scales = [size / x.shape[axis] for axis, size in zip(over, sizes, strict=True)]
        if keep_aspect_ratio_policy != "stretch":
            scales = [(min if keep_aspect_ratio_policy == "not_larger" else max)(scales)] * len(over)
            sizes = [math.floor(round(x.shape[axis] * scales[0], 9) + 0.5) for axis in over]
    y = x if x.dtype in FLOATS or mode == "nearest" else x.astype(FLOAT64)
    crops, outside = coordinate_transformation_mode == "tf_crop_and_resize", []
    for number, (axis, outputs, scale) in enumerate(zip(over, sizes, scales, strict=True)):
        inputs, width = x.shape[axis], max(1 / scale, 1) if antialias else 1
        region = (roi[number], roi[number + len(over)]) if crops else (0, 1)
        if (inputs, scale, region) == (outputs, 1, (0, 1)):
            continue
        unrolled(4 * integer("a resized axis", outputs) * math.ceil(width), "weights", MOST_ENTRIES)
        step, first = _placing(coordinate_transformation_mode, inputs, outputs, scale, region)
        if crops:
            at = np.round(first + np.arange(outputs) * step, 9)
            outside.append(((at < 0) | (at > inputs - 1)).reshape(-1, *(1,) * (x.ndim - axis - 1)))
        way = mode if mode != "nearest" else nearest_mode or ("floor" if scale >= 1 else "ceil")
        stencil = Interpolation(inputs, outputs, step, first, way, cubic_coeff_a, width, bool(exclude_outside))
        if y.dtype not in FLOATS:
            y = ops.take(y, stencil.entries()[1], axis)
        elif way == "linear" and width == 1:
            y = resample(y, axis, Interpolated(inputs, outputs, step, first))
        elif (way, first) == ("floor", 0) and step in (0.5, 0.25, 0.125):  # Float32 holds these exactly.
            y = resample(y, axis, Nearest(inputs, outputs, step))
        else:
            y = resample(y, axis, stencil)
    for mask in outside:
        y = ops.where(mask, extrapolation_value, y).astype(y.dtype)
    if y.dtype != x.dtype:  # Integers are rounded, and a cubic's overshoot must not wrap around.
        y = ops.clip(ops.round(y), *map(float, of_dtype(x.dtype)))
    return y.astype(x.dtype)


@operator(
    "GridSample",
    mode=among("nearest", "linear", "cubic", "bilinear", "bicubic"),
    padding_mode=among("zeros", "border", "reflection"),
)
def _grid_sample(x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int) -> Tensor:
    way = f"bi{mode}" if mode in ("linear", "cubic") else mode
    y = ops.grid_sample(x if x.dtype in FLOATS else x.astype(FLOAT64), grid, way, padding_mode, bool(align_corners))
    return y.astype(x.dtype)
