"""All that is needed to use a run's weights, beside the model's code."""

from typing import Annotated

import msgspec
import numpy as np

from minidl.core.spec import FLOAT32, FLOAT64, UINT8
from minidl.data import images
from minidl.data.dataset import Samples

_MEASURED_VALUES = 2**24  # at most, for the mean and deviation


class Task(msgspec.Struct, frozen=True):
    """What is stored beside the weights. The model takes (input - mean) / std, with 8-bit images first in [0, 1]."""

    model: str
    classes: tuple[str, ...]
    shape: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]  # of one sample
    eight_bit: bool
    mean: tuple[float, ...]  # for each channel or feature; empty for none
    std: tuple[float, ...]
    columns: tuple[str, ...]
    label: str | None
    seed: int  # of any split
    fingerprint: str  # of the data

    def __post_init__(self) -> None:
        if len(self.shape) not in (1, 3) or len(self.mean) != len(self.std) or len(self.mean) not in (0, self.shape[0]):
            raise ValueError("its shape, mean and std do not fit each other")
        if self.eight_bit:
            images.checked_size(self.shape[1:])

    @property
    def inputs(self) -> str:
        shape = self.shape
        return f"images of {'×'.join(map(str, shape))}" if shape[1:] else f"rows of {shape[0]:,} features"


def statistics(samples: Samples) -> tuple[tuple[float, ...], tuple[float, ...]]:
    """Each feature's or channel's mean and deviation. 8-bit images have a known range, and need none."""
    if samples.inputs.dtype == UINT8:
        return (), ()
    values = np.asarray(samples.inputs[:: int(np.prod(samples.inputs.shape)) // _MEASURED_VALUES + 1])
    axes = (0, *range(2, values.ndim))
    deviations = values.std(axes, FLOAT64).astype(FLOAT32)
    return tuple(values.mean(axes, FLOAT64).tolist()), tuple(np.where(deviations > 0, deviations, 1).tolist())
