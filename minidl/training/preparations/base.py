"""What every kind of input offers to training, to prediction and to export."""

import math
from collections.abc import Sequence
from typing import Annotated, Any, Self

import msgspec
import numpy as np

from minidl import ops
from minidl.core.device import Device
from minidl.core.tensor import Tensor
from minidl.data.dataset import Samples
from minidl.ir.dtypes import FLOAT32, FLOAT64, UINT8, Array, DType
from minidl.ir.spec import Shape
from minidl.layers import Layer
from minidl.optim import Optimizer
from minidl.support.errors import ArgumentError
from minidl.training.recipe import Recipe
from minidl.training.tasks import Loss

MEASURED_VALUES = 2**24  # A mean and a deviation are measured on no more values than this.

Floats = tuple[float, ...]


class Preparation(msgspec.Struct, frozen=True, tag_field="kind"):
    """The part of a run that depends on the kind of input. It is fitted on training samples, and stored with weights.

    Samples are prepared in two steps. `conformed` runs on the host. `network` adds the rest in ops, so that it is
    compiled into each step and exported with the model.
    """

    shape: tuple[Annotated[int, msgspec.Meta(ge=1)], ...]  # One sample has this shape once it is conformed.

    # These begin a run.

    @classmethod
    def default_model(cls, recipe: Recipe, training: Samples) -> str:
        raise NotImplementedError

    @classmethod
    def fitted(cls, training: Samples, recipe: Recipe, model: Layer) -> Self:
        raise NotImplementedError

    def with_defaults(self, recipe: Recipe, training: Samples, model: Layer) -> Recipe:
        """Return the recipe with defaults for whatever the user left open."""
        raise NotImplementedError

    # These prepare samples.

    @property
    def dtype(self) -> DType:
        """The type of the exported model's input."""
        return FLOAT32

    def conformed(self, samples: Samples) -> Samples:
        """Return the samples with inputs of `shape`, or refuse them if they are of another kind."""
        raise NotImplementedError

    def network(self, model: Layer) -> Layer:
        """Return the model behind its preprocessing. This comes before any weights are made or restored."""
        return model

    def faults(self, samples: Samples) -> dict[int, str]:
        """Return the positions of the samples, not yet conformed, that can get no prediction, each with the reason."""
        if not isinstance(inputs := samples.inputs, np.ndarray) or inputs.dtype == UINT8:
            return {}
        rows = np.flatnonzero(~np.isfinite(inputs).reshape(len(inputs), -1).all(1))
        return dict.fromkeys(rows.tolist(), "it has NaN or infinity. Fill in the value")

    def remarks(self, samples: Samples) -> list[str]:
        """Return for each sample, not yet conformed, why its prediction may not be trusted, or else ""."""
        return [""] * len(samples)

    # These train.

    def usual_precision(self, device: Device) -> str:
        """Return the precision to train in on this device, unless the user names one."""
        return "fp32"

    def for_training(self, samples: Samples, recipe: Recipe) -> Samples:
        return self.conformed(samples)

    def training_loss(
        self, network: Layer, inputs: Tensor, labels: Tensor, draws: Tensor, loss: Loss, recipe: Recipe
    ) -> Tensor:
        """Return a batch's loss, inside the compiled step. `draws` has a random int32 for each sample."""
        return loss(network(inputs), labels)

    def optimizer(self, model: Layer, recipe: Recipe, steps_per_epoch: int) -> Optimizer:
        raise NotImplementedError

    def begin_epoch(self, model: Layer, recipe: Recipe, epoch: int) -> None:
        """Choose what trains in this epoch. A resumed run calls it again, perhaps halfway through the epoch."""

    # These tell a user.

    def describe(self) -> str:
        """Name the samples in the plural, such as "images of 3×224×224"."""
        raise NotImplementedError

    def explanation(self) -> str:
        """Say what the exported model takes."""
        return f"{self.dtype} (batch, {', '.join(map(str, self.shape))}), values as in the training data"

    def metadata(self) -> dict[str, str]:
        """Return what a user of the exported model needs, beside the model, to prepare its input."""
        return {}


class Normalised(Layer):
    """A model that gets `(x - mean) / std`, with a value for each position along `axis`. 8-bit images are in [0, 1].

    It gets zeros at the flat positions `zeroed`, so that an input keeps its width though those columns are no features.
    """

    def __init__(
        self, model: Layer, mean: Floats, std: Floats, shape: Shape, axis: int = 0, zeroed: Sequence[int] = ()
    ) -> None:
        super().__init__()
        spread = (1, *(-1 if each == axis else 1 for each in range(len(shape))))
        self.model, self.mean, self.std = model, *(np.array(x, FLOAT32).reshape(spread) for x in (mean, std))
        self.zeroed = np.isin(np.arange(math.prod(shape)), zeroed).reshape(shape) if zeroed else None

    def forward(self, x: Tensor) -> Any:
        x = x.astype(FLOAT32) / 255 if x.dtype == UINT8 else x
        x = x if self.zeroed is None else ops.where(self.zeroed, 0, x)
        return self.model((x - self.mean) / self.std if self.mean.size else x)


def of_another_kind(
    samples: Samples, taken: str, advice: str = "samples of the kind that it was trained on"
) -> ArgumentError:
    """Return the error for samples that a model cannot take, as it was trained on what `taken` says."""
    inputs = samples.inputs
    got = f"{inputs.dtype} of shape {inputs.shape[1:]}" if samples.files is None else "image files"
    return ArgumentError(f"this model was trained on {taken}, but got {got}. Give it {advice}.")


def some_inputs(samples: Samples) -> Array:
    """Return the inputs or, of very many, an evenly spaced selection."""
    return np.asarray(samples.inputs[:: int(np.prod(samples.inputs.shape)) // MEASURED_VALUES + 1])


def statistics(values: Array, axis: int = 0) -> tuple[Floats, Floats]:
    """Return the mean and the deviation at each position along this axis of a sample."""
    others = tuple(each for each in range(values.ndim) if each != axis + 1)
    deviations = values.std(others, FLOAT64).astype(FLOAT32)
    return tuple(values.mean(others, FLOAT64).tolist()), tuple(np.where(deviations > 0, deviations, 1).tolist())
