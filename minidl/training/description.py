"""All that is needed to use a run's weights, beside the model's code."""

from typing import Any, Literal

import msgspec

from minidl.data.dataset import Column, Dataset, Reading
from minidl.training.preparations import AnyPreparation, Arrays, Images, Table
from minidl.training.tasks import AnyTask, Classification


class Description(msgspec.Struct, frozen=True, kw_only=True):
    """What is stored beside the weights."""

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
    split: bool = False  # Whether the seed picked the held-out samples, even if the source has such a part.
    fingerprint: str
    began_in: Literal[1, 2] = 2  # The version whose rules of reading and splitting the run keeps to.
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


class DescriptionOfVersion1(msgspec.Struct, frozen=True):
    """What version 1 stored as `task`. The model took (input - mean) / std, with 8-bit images first in [0, 1]."""

    model: str
    classes: tuple[str, ...]
    shape: tuple[int, ...]
    eight_bit: bool
    mean: tuple[float, ...]
    std: tuple[float, ...]
    columns: tuple[str, ...]
    label: str | None
    seed: int
    fingerprint: str

    def __post_init__(self) -> None:
        if len(self.shape) not in (1, 3) or min(self.shape) < 1:
            raise ValueError(f"{self.shape} is no shape of a sample")
        self.migrated()  # Whatever else is amiss then shows while the file is being read.

    def migrated(self) -> Description:
        kind = Table if self.columns else Images if len(self.shape) == 3 else Arrays
        return Description(
            model=self.model,
            task=Classification(self.classes),
            preparation=kind.of_version_1(self.shape, self.eight_bit, self.mean, self.std, self.columns),
            columns=tuple(Column(name, "number") for name in self.columns),
            label=self.label,
            seed=self.seed,
            fingerprint=self.fingerprint,
            began_in=1,
            chosen_on_held_out=True,
        )
