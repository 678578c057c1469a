"""Resizing and adaptive pooling: fixed linear maps along one axis at a time.

Each map is a sparse matrix whose entries lie near a straight line. So is its transpose, which makes the gradient the
same op again, and lets a kernel find its operands by index arithmetic and only look up their weights.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np

from minidl.core import shapes
from minidl.core.conversion import operands, placed
from minidl.core.dispatch import apply
from minidl.core.op import Call, Gradients, Op
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import Array, require_floats, widened
from minidl.ir.spec import Spec
from minidl.support.arguments import flag, integer, one_of, real
from minidl.support.errors import ArgumentError, ShapeError
from minidl.support.sizes import ceil_div

UPSAMPLING_MODES = ("nearest", "linear", "bilinear", "trilinear", "bicubic")
CUBIC_SLOPE = -0.75  # That of the cubic kernel at a distance of 1, as PyTorch and OpenCV have it.
LONGEST_AXIS = 2**26  # The weights for an axis are worked out on the host, at about 100 bytes a cell.
FUSED_TAPS = 2  # With more, computing the operand again for each costs more than storing it.

Entries = tuple[Array, Array, Array]  # Rows, columns and weights, of one length. The weights of one cell add up.


@dataclass(frozen=True)
class Stencil:
    """A matrix of `outputs` rows and `inputs` columns."""

    inputs: int
    outputs: int

    def entries(self) -> Entries:
        raise NotImplementedError


@dataclass(frozen=True)
class Transposed(Stencil):
    original: Stencil

    def entries(self) -> Entries:
        rows, columns, weights = self.original.entries()
        return columns, rows, weights


@dataclass(frozen=True)
class Nearest(Stencil):
    """Each output cell copies the input cell that it starts in."""

    step: float  # The input cells for each output cell.

    def entries(self) -> Entries:
        rows = np.arange(self.outputs)
        sources = np.floor(rows.astype(np.float32) * np.float32(self.step))  # PyTorch picks its cells in float32.
        return rows, np.minimum(sources.astype(int), self.inputs - 1), np.ones(self.outputs)


@dataclass(frozen=True)
class Interpolated(Stencil):
    """Each output cell is the linear interpolation of the two input cells around it."""

    step: float
    first: float  # Where the first output cell lies in the input.

    def entries(self) -> Entries:
        rows = np.arange(self.outputs)
        at = np.clip(self.first + rows * self.step, 0, self.inputs - 1)
        left = at.astype(int)
        return np.tile(rows, 2), np.append(left, left + 1), np.append(1 - (at - left), at - left)


def cubic_weights(distance: Any, slope: float = CUBIC_SLOPE) -> tuple[Any, Any]:
    """Return the two pieces of Keys's cubic kernel: for a distance up to 1, and for one from 1 to 2."""
    near = ((slope + 2) * distance - (slope + 3)) * distance * distance + 1
    return near, slope * (distance - 1) * (distance - 2) * (distance - 2)


@dataclass(frozen=True)
class Cubic(Interpolated):
    """Each output cell is the cubic interpolation of the four input cells around it. The edge's cell repeats."""

    def entries(self) -> Entries:
        rows = np.arange(self.outputs)
        at = (self.first + rows * self.step)[:, None]
        cells = np.floor(at).astype(int) + np.arange(-1, 3)
        weights = np.where(abs(cells - at) <= 1, *cubic_weights(abs(cells - at)))
        return np.repeat(rows, 4), cells.clip(0, self.inputs - 1).ravel(), weights.ravel()


def _windows(starts: Array, stops: Array, weights: Array) -> Entries:
    lengths = stops - starts
    rows = np.repeat(np.arange(len(starts)), lengths)
    return rows, np.arange(len(rows)) + (stops - np.cumsum(lengths))[rows], weights[rows]


@dataclass(frozen=True)
class Averages(Stencil):
    """Windows that cover the input as evenly as whole cells allow."""

    def entries(self) -> Entries:
        edges = np.arange(self.outputs + 1) * self.inputs
        starts, stops = edges[:-1] // self.outputs, ceil_div(edges[1:], self.outputs)
        return _windows(starts, stops, 1 / (stops - starts))


@dataclass(frozen=True)
class Neighbours(Stencil):
    """The sum of each cell and those around it."""

    before: int
    after: int

    def entries(self) -> Entries:
        rows = np.arange(self.outputs)
        stops = np.minimum(rows + min(self.after, self.inputs) + 1, self.inputs)
        return _windows(np.maximum(rows - min(self.before, self.inputs), 0), stops, np.ones(self.outputs))


class Band(NamedTuple):
    """Output `i` sums, over the taps `k`, `weights[i, k]` times input `(i * rise + phase) // run + shift + k`."""

    rise: int
    run: int
    phase: int
    shift: int
    weights: Array
    common_weight: float | None  # The weight of every tap inside the input, if they all have the same.

    def first(self, output: Any) -> Any:
        return (output * self.rise + self.phase) // self.run + self.shift

    @property
    def taps(self) -> int:
        return int(self.weights.shape[1])


@functools.lru_cache(maxsize=256)
def band_of(stencil: Stencil) -> Band:
    """Return a stencil as weights along the straight line that keeps its taps fewest."""
    rows, columns, values = stencil.entries()
    rows, columns, values = (each[values != 0] for each in (rows, columns, values))
    # Kernels count in 32 bits, which a fraction of large terms would overflow.
    slope = Fraction(stencil.inputs, stencil.outputs).limit_denominator(max(2**29 // stencil.inputs, 1))
    rise, run = slope.numerator, slope.denominator
    phase = min(range(0, run, ceil_div(run, 8)), key=lambda phase: int(np.ptp(columns - (rows * rise + phase) // run)))
    taps = columns - (rows * rise + phase) // run
    weights = np.zeros((stencil.outputs, np.ptp(taps) + 1))
    np.add.at(weights, (rows, taps - taps.min()), values)
    band = Band(rise, run, phase, int(taps.min()), weights, None)
    sources = band.first(np.arange(stencil.outputs))[:, None] + np.arange(band.taps)
    distinct = np.unique(weights[(sources >= 0) & (sources < stencil.inputs)])
    return band._replace(common_weight=float(distinct[0])) if len(distinct) == 1 else band


@functools.lru_cache(maxsize=256)
def _reads_every_cell(stencil: Stencil) -> bool:
    _, columns, weights = stencil.entries()
    return len(np.unique(columns[weights != 0])) == stencil.inputs


@dataclass(frozen=True)
class Resample(Op):
    """A stencil applied along an axis. The second input is its band's weights. A weight of 0 reads nothing."""

    family = "pool"
    takes_views = True
    axis: int
    stencil: Stencil

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x = inputs[0]
        return (x.resized((*x.shape[: self.axis], self.stencil.outputs, *x.shape[self.axis + 1 :])),)

    def needs_in_memory(self, position: int, *inputs: Spec) -> bool:
        return band_of(self.stencil).taps > FUSED_TAPS

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return later or not _reads_every_cell(self.stencil)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        transposed = Transposed(self.stencil.outputs, self.stencil.inputs, self.stencil)
        return [resample(outputs[0], self.axis, transposed), None]


def resample(x: Tensor, axis: int, stencil: Stencil) -> Tensor:
    """Return `x` with a stencil applied along an axis."""
    if max(stencil.inputs, stencil.outputs) > LONGEST_AXIS:
        raise ShapeError(
            f"an axis of size {stencil.inputs} cannot be resized to {stencil.outputs} cells: the limit for both is "
            f"{LONGEST_AXIS:,}. Cut it into pieces."
        )
    band = band_of(stencil)
    (y,) = apply(Resample(axis, stencil), x, placed(band.weights, x._device, widened(x.dtype)))
    return shapes.stored(y) if band.taps > 2 * FUSED_TAPS else y


def _signals(what: str, x: Any) -> Tensor:
    (tensor,) = operands(x)
    if tensor.ndim < 3 or not all(tensor.shape[2:]):
        raise ShapeError(f"{what} takes (batch, channels, height, width) or the like, but got shape {tensor.shape}.")
    require_floats(what, tensor.dtype)
    return tensor


def _per_axis(name: str, value: Any, x: Tensor) -> list[Any]:
    listed = list(value) if isinstance(value, list | tuple) else [value] * (x.ndim - 2)
    if len(listed) != x.ndim - 2:
        raise ShapeError(f"{name} is one number, or {x.ndim - 2} for shape {x.shape}, but got {value!r}.")
    return listed


def check_upsampling(size: Any, scale_factor: Any, mode: str, align_corners: bool) -> None:
    """Raise unless these are sound arguments of `upsample`."""
    if (size is None) == (scale_factor is None):
        raise ArgumentError("upsampling takes either size= or scale_factor=, such as scale_factor=2.")
    given = scale_factor if size is None else size
    for each in given if isinstance(given, list | tuple) else [given]:
        real("scale_factor", each) if size is None else integer("size", each)
    one_of("mode", mode, UPSAMPLING_MODES)
    if flag("align_corners", align_corners) and mode == "nearest":
        raise ArgumentError("align_corners is for interpolation. Use mode='bilinear', or leave it out.")


def upsample(
    x: Any,
    *,
    size: int | Sequence[int] | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool = False,
) -> Tensor:
    """Resize the axes after (batch, channels) to a size or by a factor, up or down: PyTorch's `interpolate`.

    `mode` is "nearest", "bicubic", or "linear", "bilinear" and "trilinear", which mean the same for any number of
    axes. With `align_corners` the centres of the corner cells keep their places; without it, the outer edges do.
    """
    check_upsampling(size, scale_factor, mode, align_corners)
    y = _signals("upsampling", x)
    asked = _per_axis("scale_factor", scale_factor, y) if size is None else _per_axis("size", size, y)
    for axis, (inputs, each) in enumerate(zip(y.shape[2:], asked, strict=True), 2):
        outputs = math.floor(min(inputs * each, 2**63)) if size is None else int(each)
        if outputs < 1:
            raise ShapeError(f"an axis of size {inputs} cannot be resized to {outputs} cells.")
        step, kind = 1 / each if size is None else inputs / outputs, Cubic if mode == "bicubic" else Interpolated
        if outputs == inputs and (kind is Interpolated or step == 1):
            continue
        if mode == "nearest":
            y = resample(y, axis, Nearest(inputs, outputs, step))
        elif align_corners:
            y = resample(y, axis, kind(inputs, outputs, (inputs - 1) / max(outputs - 1, 1), 0))
        else:
            y = resample(y, axis, kind(inputs, outputs, step, (step - 1) / 2))
    return y


def adaptive_average_pool(x: Any, output_size: int | Sequence[int | None]) -> Tensor:
    """Average the axes after (batch, channels) down to a size, whatever theirs. None leaves an axis as it is."""
    y = _signals("adaptive pooling", x)
    asked = zip(y.shape[2:], _per_axis("output_size", output_size, y), strict=True)
    target = [own if size is None else integer("output_size", size) for own, size in asked]
    if whole := tuple(axis for axis, size in enumerate(target, 2) if size == 1):
        y = y.mean(whole, keepdims=True).astype(y.dtype)
    for axis, size in enumerate(target, 2):
        if size != y.shape[axis]:
            y = resample(y, axis, Averages(y.shape[axis], size))
    return y
