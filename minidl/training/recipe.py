"""How a model is trained: what the user chose, and defaults that suit the data for the rest."""

import math
from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

import msgspec

from minidl.data.dataset import batches, column_name, column_names, task_named
from minidl.data.images import checked_size
from minidl.optim import SGD, AdamW, OneCycle, Optimizer
from minidl.support.arguments import flag, integer, real
from minidl.support.errors import ArgumentError

MOMENTUM, WEIGHT_DECAY, LR = 0.9, 5e-4, 0.03
MOST_EPOCHS = 10**9  # The count of steps must fit the schedule's 64 bits.

_CHECKS: dict[str, Callable[[Any], Any]] = {
    "image_size": checked_size,
    "epochs": partial(integer, "the number of epochs"),
    "batch_size": partial(integer, "the batch size", least=2),  # Batch norm cannot train on one sample.
    "lr": partial(real, "the learning rate"),
    "seed": partial(integer, "a seed", least=0),
    "head_epochs": partial(integer, "the number of head epochs", least=0),
    "task": task_named,
    "ignore": column_names,
    **{name: partial(column_name, name) for name in ("label", "group")},
    **{name: partial(flag, name) for name in ("augment", "mirror", "crop", "validate", "skip_damaged")},
}


class Recipe(msgspec.Struct, frozen=True, kw_only=True):
    """The flags that a run keeps. `lr` is the peak of the schedule. None stands for what has not been decided yet."""

    model: str | None = None
    pretrained: str | bool | None = None
    image_size: tuple[int, int] | None = None
    epochs: int | None = None
    batch_size: int | None = None
    lr: float | None = None
    seed: int | None = None
    augment: bool | None = None
    mirror: bool | None = None
    crop: bool | None = None
    head_epochs: int | None = None  # In these, only a pretrained model's head trains.
    label: str | None = None
    task: str | None = None
    group: str | None = None
    ignore: tuple[str, ...] | None = None
    validate: bool | None = None  # Whether a tenth of the training samples is set aside to choose the epoch.
    skip_damaged: bool | None = None
    precision: str | None = None
    deterministic: bool | None = None

    def checked(self) -> "Recipe":
        """Return the recipe with every choice in its plain Python type, or raise at one that is not allowed."""
        recipe = Recipe(**{name: _CHECKS[name](v) if name in _CHECKS else v for name, v in self.chosen().items()})
        if (recipe.epochs or 0) > MOST_EPOCHS:
            raise ArgumentError(f"the number of epochs must be at most {MOST_EPOCHS:,}, but got {self.epochs}.")
        if recipe.pretrained == "" or not isinstance(recipe.pretrained, str | bool | None):
            raise ArgumentError(f"pretrained is True, a name on the hub or a file, but got {self.pretrained!r:.80}.")
        if recipe.lr == 0:
            raise ArgumentError("a learning rate of 0 would learn nothing. Use one above 0, such as 0.03.")
        return recipe

    def chosen(self) -> dict[str, Any]:
        """Return what has been decided, by name."""
        return {name: value for name, value in msgspec.structs.asdict(self).items() if value is not None}

    def completed(self, **defaults: Any) -> "Recipe":
        """Return the recipe with the `defaults` for whatever has not been decided."""
        return Recipe(**defaults | self.chosen())

    def optimizer(self, parameters: Iterable[Any], steps_per_epoch: int, adam: bool) -> Optimizer:
        """Return AdamW, or else SGD with momentum, under one cycle that peaks at `lr`."""
        assert self.lr and self.epochs
        schedule = OneCycle(self.lr, self.epochs * steps_per_epoch)
        return AdamW(parameters, schedule) if adam else SGD(parameters, schedule, MOMENTUM, WEIGHT_DECAY, nesterov=True)

    def require_no_image_flags(self) -> None:
        if self.image_size or self.augment or self.mirror or self.crop or self.pretrained or self.head_epochs:
            raise ArgumentError("an image size, augmentation and pretrained weights are for images, not for a table.")

    def continuing(self, saved: "Recipe", run: object) -> "Recipe":
        """Return the recipe of a resumed run. Only its length, its arithmetic and its model's path may change."""
        for name, value in self.chosen().items():
            free = name in ("epochs", "precision", "deterministic") or (name == "model" and "." in value)
            if not free and value != (before := getattr(saved, name)):
                raise ArgumentError(
                    f"{run} began with {name.replace('_', '-')} {before!r}, so it cannot go on with {value!r}. "
                    "Leave that out, or start a new run."
                )
        return self.completed(**saved.chosen())


def batch_size_for(count: int, largest: int) -> int:
    """Return a power of two. A small set gets smaller batches, so that it still has enough steps."""
    return int(min(2 ** max(count // 16, 8).bit_length() // 2, largest))


def epochs_for(count: int, batch_size: int, fewest: int, steps: int, most: int) -> int:
    """Return the epochs that come to `steps`, within the bounds."""
    return min(max(fewest, math.ceil(steps / len(batches(count, batch_size)))), most)
