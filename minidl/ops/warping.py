"""Moving pixels: between space and channels, and to the places that a grid names."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.core.conversion import operands
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import INT64, require_floats, widened
from minidl.ir.expr import Expr, call, const, where
from minidl.ops.creation import counting, linspace
from minidl.ops.gathering import gather
from minidl.ops.manipulation import moveaxis
from minidl.ops.pointwise import nearest_whole
from minidl.ops.resampling import cubic_weights
from minidl.support.arguments import flag, integer, one_of, sizes
from minidl.support.errors import ShapeError

TAPS = {"nearest": 1, "bilinear": 2, "bicubic": 4}  # The cells along each axis that a sample is made from.


def pixel_shuffle(x: Any, upscale_factor: int) -> Tensor:
    """From (..., channels * r * r, height, width) to (..., channels, height * r, width * r)."""
    (x,), r = operands(x), integer("upscale_factor", upscale_factor)
    if x.ndim < 3 or x.shape[-3] % (r * r):
        raise ShapeError(f"pixel_shuffle by {r} takes images with a multiple of {r * r} channels, not shape {x.shape}.")
    *batch, channels, height, width = x.shape
    blocks = moveaxis(x.reshape(*batch, channels // (r * r), r, r, height, width), (-4, -3), (-3, -1))
    return blocks.reshape(*batch, channels // (r * r), height * r, width * r)


def pixel_unshuffle(x: Any, downscale_factor: int) -> Tensor:
    """From (..., channels, height * r, width * r) to (..., channels * r * r, height, width)."""
    (x,), r = operands(x), integer("downscale_factor", downscale_factor)
    if x.ndim < 3 or x.shape[-2] % r or x.shape[-1] % r:
        raise ShapeError(f"pixel_unshuffle by {r} takes images whose sides are multiples of it, not shape {x.shape}.")
    *batch, channels, height, width = x.shape
    blocks = moveaxis(x.reshape(*batch, channels, height // r, r, width // r, r), (-3, -1), (-4, -3))
    return blocks.reshape(*batch, channels * r * r, height // r, width // r)


class _Sampling(NamedTuple):
    """How samples are taken along one axis. Its formulas take a place in the grid, a tap's number and the size."""

    taps: int
    padding: str
    align_corners: bool

    def _padded(self, at: Expr, size: Expr) -> Expr:
        if self.padding == "zeros":
            return at
        if self.padding == "reflection":
            low, span = (0.0, call("maximum", size - 1, 1)) if self.align_corners else (-0.5, size)
            phase = call("remainder", at - low, 2 * span)
            at = where(phase > span, 2 * span - phase, phase) + low
        return where(at <= 0, 0, where(at >= size - 1, size - 1, at))

    def _position(self, place: Expr, size: Expr) -> Expr:
        """Return a place in cells. Cubic interpolation pads each of its cells, and the others pad the place itself."""
        at = (place + 1) / 2 * (size - 1) if self.align_corners else ((place + 1) * size - 1) / 2
        return at if self.taps == 4 else self._padded(at, size)

    def cell(self, place: Expr, tap: Expr, size: Expr) -> Expr:
        """Return the cell that a tap reads, or -1 if that lies outside."""
        at = self._position(place, size)
        cell = (nearest_whole(at) if self.taps == 1 else call("floor", at)) + tap - (self.taps - 1) // 2
        cell = self._padded(cell, size) if self.taps == 4 else cell
        return where((cell >= 0) & (cell < size), cell, -1).cast(INT64)

    def weight(self, place: Expr, tap: Expr, size: Expr) -> Expr:
        at, step = self._position(place, size), tap - (self.taps - 1) // 2
        beyond = at - call("floor", at) - step
        distance = where(step > 0, -beyond, beyond)
        if self.taps == 4:
            return where((step >= 0) & (step <= 1), *cubic_weights(distance))
        return 1 - distance if self.taps == 2 else const(1, at.dtype)


def grid_sample(
    x: Any, grid: Any, mode: str = "bilinear", padding_mode: str = "zeros", align_corners: bool = False
) -> Tensor:
    """The images `x` read at the places of a (batch, height, width, 2) grid, or volumes at those of a grid of triples.

    A place is (x, y) or (x, y, z), from -1 to 1 across the input. `mode` is "bilinear", "nearest" or "bicubic".
    `padding_mode` is "zeros", "border" or "reflection". `align_corners` is that of `upsample`.
    """
    x, grid = operands(x, grid)
    require_floats("grid_sample", x.dtype)
    require_floats("a grid", grid.dtype)
    if x.ndim < 3 or grid.ndim != x.ndim or (len(grid), grid.shape[-1]) != (len(x), x.ndim - 2) or 0 in x.shape[2:]:
        raise ShapeError(
            "grid_sample takes (batch, channels, height, width) with a grid of (batch, height, width, 2), or the like, "
            f"but got shapes {x.shape} and {grid.shape}."
        )
    padding = one_of("padding_mode", padding_mode, ("zeros", "border", "reflection"))
    way = _Sampling(TAPS[one_of("mode", mode, TAPS)], padding, flag("align_corners", align_corners))
    (batch, channels, *sides), count, rank = x.shape, math.prod(grid.shape[1:-1]), x.ndim - 2
    places = grid.reshape(batch, count, *(1,) * rank, rank).astype(widened(grid.dtype))
    cells, weights = [], []
    for axis, size in enumerate(sides):
        taps = counting(way.taps, x._device).reshape(way.taps, *(1,) * (rank - axis - 1))
        cells.append(compute(way.cell, places[..., -1 - axis], taps, float(size)))
        weights.append(compute(way.weight, places[..., -1 - axis], taps, float(size)))

    def flat_cell(outer: Expr, size: Expr, inner: Expr) -> Expr:
        return where((outer < 0) | (inner < 0), -1, outer * size + inner)

    def term(cell: Expr, weight: Expr, value: Expr) -> Expr:
        return where(cell < 0, 0, weight * value)

    cell, terms = cells[0], (batch, count, way.taps**rank, 1)
    for size, inner in zip(sides[1:], cells[1:], strict=True):
        cell = compute(flat_cell, cell, size, inner)
    pixels = moveaxis(x, 1, -1).reshape(batch, math.prod(sides), channels)
    values = gather(pixels, (1,), cell.reshape(batch, count * terms[2], 1)).reshape(*terms[:3], channels)
    weight = functools.reduce(Tensor.__mul__, weights).reshape(terms)
    y = compute(term, cell.reshape(terms), weight, values, dtype=widened(x.dtype), masks=True).sum(2).astype(x.dtype)
    return moveaxis(y.reshape(*grid.shape[:-1], channels), -1, 1)


def affine_grid(theta: Any, size: Sequence[int], align_corners: bool = False) -> Tensor:
    """The grid with which `grid_sample` applies (batch, 2, 3) affine maps, or (batch, 3, 4), to give shape `size`."""
    (theta,), shape = operands(theta), sizes("size", size)
    require_floats("affine_grid", theta.dtype)
    rank, wide = len(shape) - 2, widened(theta.dtype)
    if rank < 1 or theta.shape != (shape[0], rank, rank + 1):
        raise ShapeError(f"a result of shape {shape} needs maps of shape (batch, n, n + 1), but got {theta.shape}.")
    maps = theta.astype(wide).reshape(len(theta), *(1,) * rank, rank, rank + 1)
    grid: Tensor = maps[..., rank]
    for axis, side in enumerate(shape[:1:-1]):
        end = float(side > 1) if flag("align_corners", align_corners) else 1 - 1 / max(side, 1)
        places = linspace(-end, end, side, dtype=wide, like=theta)
        grid = grid + maps[..., axis] * places.reshape(side, *(1,) * (axis + 1))
    return grid.astype(theta.dtype)
