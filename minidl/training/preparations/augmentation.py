"""Random changes to training images, written in ops so that they run on the device as part of a compiled step.

Each sample's draw decides what happens to it, so a mask that is given its image's draw moves with the image.
"""

import numpy as np

from minidl import ops
from minidl.core.shapes import full
from minidl.core.tensor import Tensor
from minidl.data.images.masks import IGNORED
from minidl.data.lazy import nearest
from minidl.ir.dtypes import FLOAT32, UINT8
from minidl.ir.spec import Shape

PLACES = 5  # An image can lie at so many places along each axis.
LARGEST_SHIFT = PLACES // 2  # This is in pixels, in each direction.
UNMOVED_ONE_IN = 3  # These images stay just as the model will later get them.


def with_margin(shape: Shape) -> Shape:
    """Return the size at which to read photographs that are to be cropped to `shape`: 256 for 224."""
    return (shape[0], *(side + side // 28 * (PLACES - 1) for side in shape[1:]))


def cropped(images: Tensor, draws: Tensor, size: Shape) -> Tensor:
    """Return each image cropped to (height, width). Along an axis with no margin it is shifted, and zeros move in."""
    for axis, side in enumerate(size, 2):
        if images.shape[axis] == side:
            images = _bordered(images, axis, LARGEST_SHIFT, full((), 0, images.dtype, images.device))
    return _windows(images, draws, size)


def mirrored(images: Tensor, draws: Tensor) -> Tensor:
    """Return the images or masks, half of them mirrored left to right."""
    return ops.where(_for_each(draws, images) // PLACES**2 % 2 == 1, images[..., ::-1], images)


def moved(images: Tensor, draws: Tensor) -> Tensor:
    """Return the images made about an eighth smaller and moved within their frames, so that nothing is cut off."""
    values = images.astype(FLOAT32)
    smaller = ops.upsample(values, size=_smaller(images.shape[2:]), mode="bilinear")
    colours = values.mean((2, 3), keepdims=True)
    if images.dtype == UINT8:
        smaller, colours = smaller + 0.5, colours + 0.5  # The conversion rounds down.
    return _moved(images, smaller.astype(images.dtype), colours.astype(images.dtype), draws)


def moved_masks(masks: Tensor, draws: Tensor) -> Tensor:
    """Return (batch, height, width) masks as `moved` leaves their images. The frame counts for no class."""
    smaller = masks
    for axis, side in enumerate(_smaller(masks.shape[1:]), 1):
        smaller = ops.take(smaller, nearest(masks.shape[axis], side).astype(np.int32), axis)
    return _moved(masks, smaller, full((), IGNORED, masks.dtype, masks.device), draws)


def _smaller(size: Shape) -> Shape:
    return tuple(side - (PLACES - 1) * max(round(side / 32), side > 2 * PLACES) for side in size)


def _moved(whole: Tensor, smaller: Tensor, fill: Tensor, draws: Tensor) -> Tensor:
    for axis in (whole.ndim - 2, whole.ndim - 1):
        if room := whole.shape[axis] - smaller.shape[axis]:
            smaller = _bordered(smaller, axis, room, fill)
    stays = _for_each(draws, whole) // (2 * PLACES**2) % UNMOVED_ONE_IN == 0
    return ops.where(stays, whole, _windows(smaller, draws, whole.shape[-2:]))


def _for_each(draws: Tensor, images: Tensor) -> Tensor:
    return draws.reshape(-1, *[1] * (images.ndim - 1))


def _bordered(images: Tensor, axis: int, width: int, fill: Tensor) -> Tensor:
    border = ops.broadcast_to(fill, (*images.shape[:axis], width, *images.shape[axis + 1 :]))
    return ops.concatenate([border, images, border], axis)


def _windows(images: Tensor, draws: Tensor, size: Shape) -> Tensor:
    """Each sample chooses among all the windows of this size, which keeps every read contiguous."""
    draws = _for_each(draws, images)
    for axis, side, place in zip(
        range(images.ndim)[-2:], size, (draws % PLACES, draws // PLACES % PLACES), strict=True
    ):
        if step := (images.shape[axis] - side) // (PLACES - 1):
            images, *others = [images[(*[slice(None)] * axis, slice(n * step, n * step + side))] for n in range(PLACES)]
            for number, window in enumerate(others, 1):
                images = ops.where(place == number, window, images)
    return images
