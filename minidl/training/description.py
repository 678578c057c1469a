"""What a run records of itself: all that is needed to use its weights, and to go on training them."""

from typing import Any, Literal

import msgspec

from minidl.data.dataset import Column, Dataset, Reading
from minidl.training.preparations import AnyPreparation, Arrays
from minidl.training.recipe import Recipe
from minidl.training.tasks import AnyTask


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """All that is needed to use a run's weights, beside the model's code. It is stored in their files."""

    model: str
    config: dict[str, Any] | None = None  # A published model was made from this.
    task: AnyTask
    preparation: AnyPreparation
    own_loss: bool = False
    # These say how the data was read and divided.
    columns: tuple[Column, ...] = ()
    label: str | None = None
    group: str | None = None
    seed: int
    split: bool = False  # If so, the seed picked the held-out samples, even if the source has such a part.
    fingerprint: str
    began_in: Literal[1, 2] = 2  # The run keeps to this version's rules of reading and splitting.
    chosen_on_held_out: bool = False  # Version 1 chose the best epoch on the samples that it reported.

    def reading(self) -> Reading:
        """Return how to read more data as the training data was read."""
        return Reading(
            label=self.label,
            task=self.task.name,
            group=self.group,
            columns=self.columns,
            counters=self.preparation.counters if isinstance(self.preparation, Arrays) else (),
            classes=self.task.classes,
            version=self.began_in,
        )

    def read_alike(self, dataset: Dataset) -> bool:
        """Return whether a data set was read by the rules that this run keeps to."""
        return self.began_in > 1 and dataset.training.counters == self.reading().counters


class Settings(msgspec.Struct, frozen=True):
    """A run's settings.json."""

    data: str | None  # This is None for the slice of Fashion-MNIST, and for data from Python.
    recipe: Recipe
    description: Description
    warnings: tuple[str, ...] = ()
    precision_by_device: bool = False  # The user named none, so each device that the run goes on with gets its own.

    def __post_init__(self) -> None:
        if None in (self.recipe.model, self.recipe.epochs, self.recipe.batch_size, self.recipe.lr):
            raise ValueError("its recipe needs a model, epochs, a batch size and a rate")

    def kept_recipe(self) -> Recipe:
        """Return the choices that hold when the run is resumed."""
        return msgspec.structs.replace(self.recipe, precision=None) if self.precision_by_device else self.recipe
