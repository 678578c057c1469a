"""A convolution in any direction as kernels on tensor cores see it: tiles of one operand, over boxes of another.

kernels/few_channels.cuh explains the terms.
"""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from minidl.ir.operation import Problem
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, Convolve
from minidl.support.sizes import ceil_div
from minidl.tuning.planar import planar

LONGEST_SIDE = 64  # of a tile
NARROWEST = 4  # The rows of a narrower tile are too short to be fetched quickly.


@functools.lru_cache(maxsize=256)
def _ends_of(reaches: tuple[tuple[int | None, ...], ...]) -> tuple[int, int]:
    """Return the first and the last place in a window at which a tap lies."""
    places = [reach for each in reaches for reach in each if reach is not None]
    return min(places, default=0), max(places, default=0)


class Axis(NamedTuple):
    """A spatial axis. `tiled` is the size of the output or, for the input's gradient, of the input."""

    tiled: int
    windowed: int
    step: int  # From one cell's window to the next.
    reaches: tuple[tuple[int | None, ...], ...]  # For each phase, where each tap lies in a window, if it has a part.

    @property
    def start(self) -> int:
        return _ends_of(self.reaches)[0]

    def box(self, cells: int) -> int:
        """Return how many cells of the windowed operand lie under so many of the tiled one."""
        start, end = _ends_of(self.reaches)
        return (cells - 1) * self.step + end - start + 1

    def tiles(self, cells: int) -> int:
        return ceil_div(self.tiled, cells * len(self.reaches))


class Volume(NamedTuple):
    """A convolution with three spatial axes. A batch of images is one sample, with a plane for each image.

    Its inputs are the channels of the windowed operand.
    """

    samples: int
    axes: tuple[Axis, ...]
    inputs: int
    outputs: int
    groups: int
    taps: int
    by_filter: bool

    @classmethod
    def of(cls, problem: Problem) -> "Volume":
        op, inputs = planar(problem.core)
        assert isinstance(op, Convolve)
        (x, w, y), geometry, axes = op.shapes(*inputs), op.geometry, []
        by_data = isinstance(op, ConvBackwardData)
        for size, output, taps, stride, (before, _), dilation in zip(x[2:], y[2:], w[2:], *geometry[:3], strict=True):
            reaches = [tap * dilation - before for tap in range(taps)]
            if by_data:
                phases = ([None if (n - r) % stride else (n - r) // stride for r in reaches] for n in range(stride))
                axes.append(Axis(size, output, 1, tuple(map(tuple, phases))))
            else:
                axes.append(Axis(output, size, stride, (tuple(reaches),)))
        samples, planes = (x[0], []) if len(axes) == 3 else (1, [Axis(x[0], x[0], 1, ((0,),))])
        channels = (y[1], x[1]) if by_data else (x[1], y[1])
        by_filter = isinstance(op, ConvBackwardFilter)
        return cls(samples, (*planes, *axes), *channels, geometry.groups, math.prod(w[2:]), by_filter)

    @property
    def phases(self) -> int:
        return math.prod(len(axis.reaches) for axis in self.axes)

    def box(self, tile: Sequence[int]) -> tuple[int, ...]:
        return tuple(axis.box(cells) for axis, cells in zip(self.axes, tile, strict=True))

    def tiles(self, tile: Sequence[int]) -> int:
        return self.samples * math.prod(axis.tiles(cells) for axis, cells in zip(self.axes, tile, strict=True))

    def offsets(self, tile: Sequence[int]) -> tuple[int, ...]:
        """Return, for each phase and tap, the cell of a box that the tile's first cell meets, or -1."""
        (_, height, width), found = self.box(tile), []
        for phase in itertools.product(*(axis.reaches for axis in self.axes)):
            for tap in itertools.product(*phase):
                cell = [reach - axis.start for reach, axis in zip(tap, self.axes, strict=True) if reach is not None]
                found.append((cell[0] * height + cell[1]) * width + cell[2] if len(cell) == 3 else -1)
        return tuple(found)

    def constants(self, tile: Sequence[int]) -> dict[str, int | tuple[int, ...]]:
        """Return what a kernel must know of the convolution and its tiles. The depth is given at launch."""
        constants: dict[str, int | tuple[int, ...]] = {}
        for name, axis, cells in zip("DHW", self.axes, tile, strict=True):
            own = {"TILE": cells, "BOX": axis.box(cells), "STEP": axis.step, "START": axis.start}
            sizes = {} if name == "D" else {"TILED": axis.tiled, "WINDOWED": axis.windowed}
            constants |= {f"{what}_{name}": n for what, n in (own | sizes | {"PHASES": len(axis.reaches)}).items()}
        channels = {"GROUPS": self.groups, "IN_CHANNELS": self.inputs, "OUT_CHANNELS": self.outputs}
        return constants | channels | {"OFFSETS": self.offsets(tile), "TAPS": self.taps}


@functools.lru_cache(maxsize=256)
def best_tile(volume: Volume, cells: int) -> tuple[int, ...]:
    """Return the tile of at most so many cells that covers the volume with the least work."""

    def sides(axis: Axis) -> set[int]:
        size = axis.tiles(1)
        return {min(side, size) for side in (4, 8, 16)} | {
            side for side in range(1, min(size, LONGEST_SIDE) + 1) if ceil_div(size, ceil_div(size, side)) == side
        }

    def work(tile: tuple[int, ...]) -> float:
        return volume.tiles(tile) * (cells * (1 if tile[-1] % 8 == 0 else 1.15) + math.prod(volume.box(tile)) / 2)

    planes = volume.axes[0].tiles(1)
    heights, widths = map(sides, volume.axes[1:])
    widths = {width for width in widths if width >= min(NARROWEST, max(widths))}
    faces = [face for face in itertools.product(heights, widths) if math.prod(face) <= cells]
    return min(((min(cells // math.prod(face), planes), *face) for face in faces), key=work)
