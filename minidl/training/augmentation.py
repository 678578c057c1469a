"""Random shifts and flips, written in ops so that they run on the device as part of a compiled step."""

from minidl import ops
from minidl.core.shapes import full
from minidl.core.tensor import Tensor

LARGEST_SHIFT = 2  # pixels, in each direction


def augmented(images: Tensor) -> Tensor:
    """Each image shifted along both axes, with zeros moving in, and mirrored left to right half of the time."""
    down, across, flip = ops.random_uniform((3, len(images), 1, 1, 1), device=images.device)
    images = _shifted(_shifted(images, 2, down), 3, across)
    return ops.where(flip < 0.5, images[:, :, :, ::-1], images)


def _shifted(images: Tensor, axis: int, draw: Tensor) -> Tensor:
    """No op takes an offset for each sample, so each sample chooses among all the shifted copies."""
    border = full((*images.shape[:axis], LARGEST_SHIFT, *images.shape[axis + 1 :]), 0, images.dtype, images.device)
    padded, count = ops.concatenate([border, images, border], axis), 2 * LARGEST_SHIFT + 1
    chosen, *others = (padded[(*[slice(None)] * axis, slice(n, n + images.shape[axis]))] for n in range(count))
    for number, copy in enumerate(others, 1):
        chosen = ops.where(draw >= number / count, copy, chosen)
    return chosen
