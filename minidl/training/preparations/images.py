"""Images."""

import math
from collections.abc import Sequence
from typing import Self

from minidl.core.device import Device
from minidl.core.errors import ArgumentError
from minidl.core.spec import UINT8, Shape
from minidl.core.tensor import Tensor
from minidl.data.dataset import Column, Lazy, Samples, resized
from minidl.data.image_files import PHOTOGRAPH, SMALL_SIDE
from minidl.data.images import checked_size
from minidl.layers import Layer
from minidl.training.augmentation import augmented, with_margin
from minidl.training.preparations.base import Floats, Normalised, Preparation, some_inputs, statistics
from minidl.training.recipe import LR, Recipe, batch_size_for, epochs_for
from minidl.training.tasks import Loss

_LARGEST_SIDES = {"small_cnn": SMALL_SIDE, "resnet18_32px": 32}  # by default, of images that have to be resized anyway


class Images(Preparation, frozen=True, tag="images"):
    """The model takes (input - mean) / std, with 8-bit images first in [0, 1]."""

    eight_bit: bool
    mean: Floats  # There is one for each channel, or none.
    std: Floats

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or len(self.mean) != len(self.std) or len(self.mean) not in (0, self.shape[0]):
            raise ValueError("its shape, mean and std do not fit each other")
        if self.eight_bit:
            checked_size(self.shape[1:])

    @classmethod
    def default_model(cls, recipe: Recipe, training: Samples) -> str:
        size = recipe.image_size or (training.inputs.shape[2:] if training.files is None else (SMALL_SIDE,))
        return "resnet18" if recipe.pretrained or max(size) > SMALL_SIDE else "small_cnn"

    @classmethod
    def fitted(cls, training: Samples, recipe: Recipe, model: Layer, columns: Sequence[Column]) -> Self:
        shape, eight_bit = training.inputs.shape[1:], training.inputs.dtype == UINT8
        if expected := getattr(model, "input_statistics", None):
            if not eight_bit:
                raise ArgumentError("pretrained weights need 8-bit images. Give them as uint8, from 0 to 255.")
            return cls((3, *(recipe.image_size or PHOTOGRAPH[1:])), eight_bit, *expected)
        if training.files is not None and shape == PHOTOGRAPH:
            shape = (3, *[_LARGEST_SIDES.get(recipe.model or "", shape[1])] * 2)
        mean, std = ((), ()) if eight_bit else statistics(some_inputs(training))
        return cls((shape[0], *(recipe.image_size or shape[1:])), eight_bit, mean, std)

    @classmethod
    def of_version_1(cls, shape: Shape, eight_bit: bool, mean: Floats, std: Floats, columns: Sequence[str]) -> Self:
        return cls(shape, eight_bit, mean, std)

    def suited(self, recipe: Recipe, training: Samples, model: Layer, device: Device) -> Recipe:
        shape, pretrained = self.shape, bool(getattr(model, "input_statistics", None))
        largest = 32 if min(shape[1:]) > SMALL_SIDE or pretrained else 128
        batch_size = recipe.batch_size or batch_size_for(len(training), largest)
        fewest, steps, most = (3, 100, 10) if pretrained else (10, 300, 30) if shape[0] > 1 else (2, 80, 20)
        lr = LR * min(math.sqrt(batch_size / largest), 1)
        if recipe.model == "small_cnn":  # its dense layer grows with the image, and the stable rate shrinks to match
            lr = LR * min(batch_size / 128, 1) * min(32 * 32 / math.prod(shape[1:]), 1)
        return recipe.completed(
            image_size=shape[1:],
            epochs=epochs_for(len(training), batch_size, fewest, steps, most),
            batch_size=batch_size,
            lr=float(f"{lr:.2g}"),
            augment=training.files is not None and training.inputs.shape[1:] == PHOTOGRAPH,
        )

    def conformed(self, samples: Samples) -> Samples:
        if (samples.inputs.dtype == UINT8) != self.eight_bit:
            taken = "8-bit images" if self.eight_bit else f"floats of shape {self.shape}"
            raise ArgumentError(
                f"this model was trained on {taken}, but got {samples.inputs.dtype} of shape "
                f"{samples.inputs.shape[1:]}. Give it samples of the kind that it was trained on."
            )
        return resized(samples, self.shape)

    def network(self, model: Layer) -> Layer:
        return Normalised(model, self.mean, self.std, len(self.shape))

    def for_training(self, samples: Samples, recipe: Recipe) -> Samples:
        training = self.conformed(samples)
        small = training is samples and max(self.shape) <= SMALL_SIDE
        if recipe.augment and isinstance(training.inputs, Lazy) and self.eight_bit and not small:
            return resized(training, with_margin(self.shape))
        return training

    def training_loss(
        self, network: Layer, inputs: Tensor, labels: Tensor, draws: Tensor, loss: Loss, recipe: Recipe
    ) -> Tensor:
        return loss(network(augmented(inputs, draws, self.shape) if recipe.augment else inputs), labels)

    def describe(self) -> str:
        return f"images of {'×'.join(map(str, self.shape))}"

    def explanation(self) -> str:
        values = "pixels in [0, 1]" if self.eight_bit else "values as in the training data"
        return f"float32 (batch, {', '.join(map(str, self.shape))}), {values}"
