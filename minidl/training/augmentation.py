"""Crops, shifts and flips, written in ops so that they run on the device as part of a compiled step."""

from minidl import ops
from minidl.core.shapes import full
from minidl.core.spec import Shape
from minidl.core.tensor import Tensor

PLACES = 5  # for a crop along each axis
LARGEST_SHIFT = PLACES // 2  # pixels, in each direction


def with_margin(shape: Shape) -> Shape:
    """The size at which to read photographs that are to be cropped to `shape`: 256 for 224."""
    return (shape[0], *(side + side // 28 * (PLACES - 1) for side in shape[1:]))


def augmented(images: Tensor, draws: Tensor, shape: Shape) -> Tensor:
    """Each image cropped to `shape`, and mirrored left to right half of the time, as its own draw decides.

    Along an axis with no margin to crop, it is shifted instead, with zeros moving in.
    """
    draws = draws.reshape(-1, 1, 1, 1)
    images = _cropped(_cropped(images, 2, shape[1], draws % PLACES), 3, shape[2], draws // PLACES % PLACES)
    return ops.where(draws // PLACES**2 % 2 == 1, images[:, :, :, ::-1], images)


def _cropped(images: Tensor, axis: int, size: int, place: Tensor) -> Tensor:
    """Each sample chooses among all the crops, which keeps every read contiguous."""
    if images.shape[axis] == size:
        border = full((*images.shape[:axis], LARGEST_SHIFT, *images.shape[axis + 1 :]), 0, images.dtype, images.device)
        images = ops.concatenate([border, images, border], axis)
    step = (images.shape[axis] - size) // (PLACES - 1)
    chosen, *others = (images[(*[slice(None)] * axis, slice(n * step, n * step + size))] for n in range(PLACES))
    for number, crop in enumerate(others, 1):
        chosen = ops.where(place == number, crop, chosen)
    return chosen
