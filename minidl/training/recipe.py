"""How a model is trained: what the user chose, and defaults that suit the data for the rest."""

import math
from typing import Any

import msgspec

from minidl.core.arguments import flag, integer, real
from minidl.core.errors import ArgumentError
from minidl.core.spec import UINT8, Shape
from minidl.data.dataset import Samples, batches
from minidl.data.image_files import PHOTOGRAPH, SMALL_SIDE
from minidl.data.images import checked_size

MOMENTUM, WEIGHT_DECAY, LR = 0.9, 5e-4, 0.03
MOST_EPOCHS = 10**9  # so that the count of steps fits the schedule's 64 bits
_LARGEST_SIDES = {"small_cnn": SMALL_SIDE, "resnet18_32px": 32}  # by default, of images that have to be resized anyway


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """Nesterov SGD under a one-cycle schedule that peaks at `lr`. None stands for what has not been decided yet."""

    model: str | None = None
    pretrained: str | bool | None = None
    image_size: tuple[int, int] | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seed: int | None = None
    augment: bool | None = None
    label: str | None = None
    skip_damaged: bool | None = None
    precision: str | None = None
    deterministic: bool | None = None

    def checked(self) -> "Recipe":
        """With every choice in its plain Python type."""
        checks: dict[str, Any] = {
            "image_size": checked_size,
            "epochs": lambda value: integer("the number of epochs", value),
            "batch_size": lambda value: integer("the batch size", value, least=2),  # batch norm cannot train on one
            "lr": lambda value: real("the learning rate", value),
            "seed": lambda value: integer("a seed", value, least=0),
            "augment": lambda value: flag("augment", value),
            "skip_damaged": lambda value: flag("skip_damaged", value),
        }
        recipe = Recipe(**{name: checks[name](v) if name in checks else v for name, v in self.chosen().items()})
        if (recipe.epochs or 0) > MOST_EPOCHS:
            raise ArgumentError(f"the number of epochs must be at most {MOST_EPOCHS:,}, but got {self.epochs}.")
        if recipe.pretrained == "" or not isinstance(recipe.pretrained, str | bool | None):
            raise ArgumentError(f"pretrained is True, a name on the hub or a file, but got {self.pretrained!r:.80}.")
        if not isinstance(recipe.label, str | None):
            raise ArgumentError(f"label is the name of a CSV file's column, but got {self.label!r:.80}.")
        if recipe.lr == 0:
            raise ArgumentError("a learning rate of 0 would learn nothing. Use one above 0, such as 0.03.")
        return recipe

    def chosen(self) -> dict[str, Any]:
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def completed(self, **defaults: Any) -> "Recipe":
        return Recipe(**defaults | self.chosen())

    def continuing(self, saved: "Recipe", run: object) -> "Recipe":
        """A resumed run keeps what it began with, but for its length, its arithmetic and where its model's file is."""
        for name, value in self.chosen().items():
            free = name in ("epochs", "precision", "deterministic") or (name == "model" and "." in value)
            if not free and value != (before := getattr(saved, name)):
                raise ArgumentError(
                    f"{run} began with {name.replace('_', '-')} {before!r}, so it cannot go on with {value!r}. "
                    "Leave that out, or start a new run."
                )
        return self.completed(**saved.chosen())


def default_model(recipe: Recipe, samples: Samples) -> str:
    shape = samples.inputs.shape[1:]
    if len(shape) == 1:
        return "dense"
    size = recipe.image_size or (shape[1:] if samples.files is None else (SMALL_SIDE,))
    return "resnet18" if recipe.pretrained or max(size) > SMALL_SIDE else "small_cnn"


def input_shape(recipe: Recipe, samples: Samples, pretrained: bool) -> Shape:
    shape = samples.inputs.shape[1:]
    if len(shape) == 1:
        if recipe.image_size or recipe.augment or pretrained:
            raise ArgumentError("an image size, augmentation and pretrained weights are for images, not for a table.")
        return shape
    if pretrained and samples.inputs.dtype != UINT8:
        raise ArgumentError("pretrained weights need 8-bit images. Give them as uint8, from 0 to 255.")
    if pretrained:
        return (3, *(recipe.image_size or PHOTOGRAPH[1:]))
    if samples.files is not None and shape == PHOTOGRAPH:
        shape = (3, *[_LARGEST_SIDES.get(recipe.model or "", shape[1])] * 2)
    return (shape[0], *(recipe.image_size or shape[1:]))


def suited(recipe: Recipe, samples: Samples, shape: Shape, pretrained: bool) -> Recipe:
    """With the rest decided. A small set gets smaller batches and more epochs, so that it still has enough steps."""
    photographs = len(shape) == 3 and min(shape[1:]) > SMALL_SIDE
    largest = 32 if photographs or pretrained else 128
    batch_size = recipe.batch_size or min(2 ** max(len(samples) // 16, 8).bit_length() // 2, largest)
    # The fewest epochs, the steps to aim for, and the most epochs.
    fewest, steps, most = (
        (10, 1000, 100) if len(shape) == 1
        else (3, 100, 10) if pretrained
        else (10, 300, 30) if shape[0] > 1
        else (2, 80, 20)
    )  # fmt: skip
    epochs = min(max(fewest, -(-steps // len(batches(len(samples), batch_size)))), most)
    lr = LR * min(math.sqrt(batch_size / largest), 1) if len(shape) == 3 else LR
    if recipe.model == "small_cnn":  # its dense layer grows with the image, and the stable rate shrinks to match
        lr = LR * min(batch_size / 128, 1) * min(32 * 32 / math.prod(shape[1:]), 1)
    return recipe.completed(
        pretrained=False,
        image_size=shape[1:] or None,
        epochs=epochs,
        batch_size=batch_size,
        lr=float(f"{lr:.2g}"),
        augment=len(shape) == 3 and samples.files is not None and samples.inputs.shape[1:] == PHOTOGRAPH,
        skip_damaged=False,
    )
