"""Images, of 8 bits or floats."""

import json
from typing import Self

import numpy as np

from minidl.core.device import Device
from minidl.core.tensor import Tensor
from minidl.data import images, lazy
from minidl.data.dataset import Samples, resized
from minidl.data.image_files import SMALL_SIDE
from minidl.data.images import Decoding
from minidl.data.lazy import Lazy
from minidl.ir.dtypes import UINT8, Array
from minidl.layers import Layer
from minidl.optim import Optimizer
from minidl.support.errors import ArgumentError
from minidl.training.preparations import augmentation, fine_tuning, image_defaults
from minidl.training.preparations.base import Floats, Normalised, Preparation, of_another_kind, some_inputs, statistics
from minidl.training.recipe import Recipe
from minidl.training.tasks import Loss


class Images(Preparation, frozen=True, tag="images"):
    """The model takes (input - mean) / std, with 8-bit images first in [0, 1]. Deep files become 8-bit images."""

    eight_bit: bool
    mean: Floats  # There is one for each channel, or none.
    std: Floats
    decoding: Decoding = images.WHOLE
    adam: bool = False  # The rate at which SGD is stable depends on the loss, and is known only for classes.

    def __post_init__(self) -> None:
        if len(self.shape) != 3 or len(self.mean) != len(self.std) or len(self.mean) not in (0, self.shape[0]):
            raise ValueError("its shape, mean and std do not fit each other")
        if self.eight_bit:
            images.checked_size(self.shape[1:])

    @classmethod
    def default_model(cls, recipe: Recipe, training: Samples) -> str:
        return image_defaults.model_for(training, recipe)

    @classmethod
    def fitted(cls, training: Samples, recipe: Recipe, model: Layer) -> Self:
        inputs, expected = training.inputs, getattr(model, "input_statistics", None)
        channels, size = inputs.shape[1], image_defaults.size_for(training, recipe, model)
        if recipe.crop and training.task == "segmentation":
            raise ArgumentError("a mask covers its whole image, so segmentation cannot crop. Leave that out.")
        rgba = channels == 4 and inputs.dtype == UINT8 and training.files is None
        if expected and channels not in (1, 3) and not rgba:
            raise ArgumentError(f"pretrained weights are for grey or colour images, but these have {channels} bands.")
        fit = image_defaults.fit_for(recipe, model)
        adam = training.task in image_defaults.ADAM_LR or image_defaults.needs_adam(model)
        if inputs.dtype != UINT8 and not expected and size == inputs.shape[2:]:
            return cls((channels, *size), False, *statistics(some_inputs(training)), Decoding(fit), adam)
        decoding, (mean, std) = Decoding(fit, lazy.value_range(Lazy.of(inputs))), expected or ((), ())
        return cls((3 if expected else channels, *size), True, mean, std, decoding, adam)

    def with_defaults(self, recipe: Recipe, training: Samples, model: Layer) -> Recipe:
        return image_defaults.with_defaults(recipe, training, model, self.shape)

    def usual_precision(self, device: Device) -> str:
        return "bf16" if device.asynchronous and "bf16" in device.precisions else "fp32"

    def conformed(self, samples: Samples) -> Samples:
        if (samples.inputs.dtype == UINT8) != self.eight_bit and not self.decoding.value_range:
            if self.eight_bit:
                raise of_another_kind(samples, "8-bit images", "image files, or images in an array of uint8")
            raise of_another_kind(samples, f"floats of shape {self.shape}")
        return resized(samples, self.shape, self.decoding)

    def network(self, model: Layer) -> Layer:
        return Normalised(model, self.mean, self.std, self.shape)

    def remarks(self, samples: Samples) -> list[str]:
        inputs = samples.inputs
        if not self.eight_bit or (isinstance(inputs, np.ndarray) and inputs.dtype == UINT8):
            return super().remarks(samples)
        inputs = Lazy.of(inputs)
        return [self._remark(inputs.extremes(key)) for key in inputs.keys.tolist()]

    def _remark(self, extremes: Array | None) -> str:
        if extremes is None:
            return ""
        least, darkest, brightest, greatest = extremes
        values = f"its values run from {least:.4g} to {greatest:.4g}"
        if self.decoding.value_range is None:
            return "" if self.decoding.pillow_only else f"{values}, but the training images had 8 bits"
        low, high = self.decoding.value_range
        beyond = darkest < low - (high - low) / 2 or brightest > high + (high - low) / 2
        flattened = 0 < greatest - least < (high - low) / 255
        return f"{values}, but those of the training images from {low:.4g} to {high:.4g}" * bool(beyond or flattened)

    def mask(self, probabilities: Array, path: str | None) -> Array:
        """Return the likeliest class of each pixel of the image at `path`, at that image's own size."""
        from PIL import Image

        size = probabilities.shape[1:] if path is None else images.shape_of(path)[1:]
        best, mask = np.full(size, -np.inf, np.float32), np.zeros(size, UINT8)
        for number, plane in enumerate(probabilities[:, *images.placed(size, probabilities.shape[1:])]):
            image = Image.fromarray(plane.astype(np.float32)).resize((size[1], size[0]), Image.Resampling.BILINEAR)
            mask[(enlarged := np.asarray(image)) > best] = number
            np.maximum(best, enlarged, out=best)
        return mask

    def for_training(self, samples: Samples, recipe: Recipe) -> Samples:
        training = self.conformed(samples)
        small = samples.inputs.shape[1:] == self.shape and max(self.shape) <= SMALL_SIDE
        if recipe.augment and recipe.crop and isinstance(training.inputs, Lazy) and self.eight_bit and not small:
            return resized(training, augmentation.with_margin(self.shape))
        return training

    def training_loss(
        self, network: Layer, inputs: Tensor, labels: Tensor, draws: Tensor, loss: Loss, recipe: Recipe
    ) -> Tensor:
        masks = labels.ndim == 3
        if recipe.augment and recipe.crop:
            inputs = augmentation.cropped(inputs, draws, self.shape[1:])
        elif recipe.augment:
            inputs = augmentation.moved(inputs, draws)
            labels = augmentation.moved_masks(labels, draws) if masks else labels
        if recipe.mirror:
            inputs = augmentation.mirrored(inputs, draws)
            labels = augmentation.mirrored(labels, draws) if masks else labels
        return loss(network(inputs), labels)

    def optimizer(self, model: Layer, recipe: Recipe, steps_per_epoch: int) -> Optimizer:
        assert recipe.lr and recipe.epochs
        steps, groups = recipe.epochs * steps_per_epoch, [{"params": model.parameters()}]
        if recipe.head_epochs is not None:
            body_lr = recipe.lr * fine_tuning.BODY_SHARE
            groups = fine_tuning.groups(model, body_lr, recipe.head_epochs * steps_per_epoch, steps)
        return recipe.optimizer(groups, steps_per_epoch, self.adam)

    def begin_epoch(self, model: Layer, recipe: Recipe, epoch: int) -> None:
        if recipe.head_epochs is not None:
            fine_tuning.choose_what_trains(model, head_only=epoch <= recipe.head_epochs)

    def describe(self) -> str:
        scaled = ""
        if self.decoding.value_range:
            scaled = ", scaled from {:.6g} (black) to {:.6g} (white)".format(*self.decoding.value_range)
        return f"images of {'×'.join(map(str, self.shape))}{scaled}"

    def explanation(self) -> str:
        values = "values as in the training data"
        if self.eight_bit:
            options = ", grey=True" * (self.shape[0] == 1) + ", crop=True" * (self.decoding.fit == "crop")
            options += f", value_range={self.decoding.value_range}" * bool(self.decoding.value_range)
            values = f"pixels in [0, 1], as minidl.data.read_image(path, {self.shape[1:]}{options}) gives them"
            if self.decoding.fit == "stretch":
                values = "pixels in [0, 1], of the whole image stretched to that size by bilinear interpolation"
        return f"float32 (batch, {', '.join(map(str, self.shape))}), {values}"

    def metadata(self) -> dict[str, str]:
        found = {"fit": self.decoding.fit} if self.eight_bit else {}
        return found | ({"value_range": json.dumps(self.decoding.value_range)} if self.decoding.value_range else {})
