"""Layers that join, split, reshape, pad and resize."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.layers.calling import require_tensor
from minidl.layers.layer import Layer
from minidl.ops.padding import PADDING_MODES
from minidl.ops.resampling import check_upsampling
from minidl.support.arguments import integer, one_of, real, sizes
from minidl.support.errors import ArgumentError, ShapeError


def _listed(inputs: tuple[Any, ...]) -> Sequence[Tensor]:
    """Tensors given one by one or, as a Sequential hands them on, in one list."""
    parts = inputs[0] if len(inputs) == 1 and isinstance(inputs[0], list | tuple) else inputs
    if not parts:
        raise ArgumentError("expected at least one input, but got none.")
    return list(map(require_tensor, parts))


class Identity(Layer):
    """Returns its input. It stands in for a layer that is left out."""

    def forward(self, x: Any) -> Any:
        return x


class Concatenate(Layer):
    """Joins its inputs along an axis, by default the channels."""

    def __init__(self, axis: int = 1) -> None:
        super().__init__()
        self.axis = integer("axis", axis, least=-64)

    def forward(self, *inputs: Any) -> Tensor:
        return ops.concatenate(_listed(inputs), self.axis)


class Add(Layer):
    """The sum of its inputs."""

    def forward(self, *inputs: Any) -> Tensor:
        return functools.reduce(operator.add, _listed(inputs))


class Split(Layer):
    """Cuts its input along an axis into a number of equal parts, or before each of the listed positions."""

    def __init__(self, indices_or_sections: int | Sequence[int], axis: int = 1) -> None:
        super().__init__()
        listed = isinstance(indices_or_sections, list | tuple)
        self.indices_or_sections = indices_or_sections if listed else integer("the parts", indices_or_sections)
        self.axis = integer("axis", axis, least=-64)

    def forward(self, x: Tensor) -> list[Tensor]:
        return ops.split(x, self.indices_or_sections, self.axis)


class Flatten(Layer):
    """Each sample as one row, in (channel, height, width) order."""

    def forward(self, x: Tensor) -> Tensor:
        shape = require_tensor(x).shape
        return x.reshape(*shape[:1], math.prod(shape[1:]))


class Reshape(Layer):
    """Gives each sample another shape, in which one size may be -1. The batch axis stays."""

    def __init__(self, shape: int | Sequence[int]) -> None:
        super().__init__()
        self.shape = sizes("a sample's shape", shape, least=-1)
        if self.shape.count(-1) > 1:
            raise ShapeError(f"only one size may be -1, but got {shape}. Leave out the batch axis.")

    def forward(self, x: Tensor) -> Tensor:
        # An empty batch would leave -1 open, so it is worked out from one sample's size.
        missing = math.prod(require_tensor(x).shape[1:]) // max(-math.prod(self.shape), 1)
        return x.reshape(*x.shape[:1], *(missing if size == -1 else size for size in self.shape))


class Padding(Layer):
    """Adds cells around each sample's axes after the channels.

    `padding` is one number, or for each such axis a number or a (before, after) pair: for images (height, width) or
    ((top, bottom), (left, right)). `mode` is "constant", "reflect", "edge" or "wrap".
    """

    def __init__(self, padding: int | Sequence[Any], mode: str = "constant", value: float = 0) -> None:
        super().__init__()
        listed = isinstance(padding, list | tuple)
        self.padding: Any = tuple(map(self._edges, padding)) if listed else integer("padding", padding, 0)  # type: ignore[arg-type]
        self.mode = one_of("mode", mode, PADDING_MODES)
        self.value = value if isinstance(value, float) and math.isinf(value) else real("value", value, least=-math.inf)

    @staticmethod
    def _edges(padding: Any) -> tuple[int, ...]:
        edges = sizes("padding", padding)
        if len(edges) not in (1, 2):
            raise ArgumentError(f"an axis is padded by a number or a (before, after) pair, but got {padding!r}.")
        return edges[0], edges[-1]

    def forward(self, x: Tensor) -> Tensor:
        axes = require_tensor(x).ndim - 2
        edges = self.padding if isinstance(self.padding, tuple) else [(self.padding,) * 2] * axes
        if axes < 1 or len(edges) != axes:
            raise ShapeError(
                f"the padding {self.padding} does not fit shape {x.shape}. It has one entry for each axis after the "
                "channels, as in ((top, bottom), (left, right))."
            )
        return ops.pad(x, [(0, 0), (0, 0), *edges], self.mode, self.value)


class Upsampling(Layer):
    """Resizes the spatial axes by a factor or to a size, by the `mode` that `ops.upsample` describes."""

    def __init__(
        self,
        scale_factor: float | Sequence[float] | None = None,
        *,
        size: int | Sequence[int] | None = None,
        mode: str = "nearest",
        align_corners: bool = False,
    ) -> None:
        super().__init__()
        check_upsampling(size, scale_factor, mode, align_corners)
        self.scale_factor, self.size, self.mode, self.align_corners = scale_factor, size, mode, align_corners

    def forward(self, x: Tensor) -> Tensor:
        return ops.upsample(
            x, size=self.size, scale_factor=self.scale_factor, mode=self.mode, align_corners=self.align_corners
        )


class PixelShuffle(Layer):
    """Makes images `upscale_factor` times as high and as wide, with `upscale_factor²` times fewer channels."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = integer("upscale_factor", upscale_factor)

    def forward(self, x: Tensor) -> Tensor:
        return ops.pixel_shuffle(x, self.upscale_factor)


class PixelUnshuffle(Layer):
    """Undoes `PixelShuffle`: each square of pixels with a side of `downscale_factor` becomes channels."""

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = integer("downscale_factor", downscale_factor)

    def forward(self, x: Tensor) -> Tensor:
        return ops.pixel_unshuffle(x, self.downscale_factor)
