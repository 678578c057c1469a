"""The records in a run folder of version 1, each of which can be `migrated` to what version 2 stores."""

import msgspec

from minidl.data import images
from minidl.data.dataset import Column
from minidl.training.description import Description, Settings
from minidl.training.preparations import AnyPreparation, Arrays, Images, Table
from minidl.training.preparations.table_encoding import Feature, Scale
from minidl.training.progress import Kept, Metrics, Progress
from minidl.training.recipe import Recipe
from minidl.training.tasks import Classification


class OldDescription(msgspec.Struct, frozen=True):
    """What was stored as `task`. The model took (input - mean) / std, with 8-bit images first in [0, 1]."""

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

    def migrated(self) -> Description:
        return Description(
            model=self.model,
            task=Classification(self.classes),
            preparation=self._preparation(),
            columns=tuple(Column(name, "number") for name in self.columns),
            label=self.label,
            seed=self.seed,
            fingerprint=self.fingerprint,
            began_in=1,
            chosen_on_held_out=True,
        )

    def _preparation(self) -> AnyPreparation:
        if len(self.shape) not in (1, 3) or min(self.shape) < 1:
            raise ValueError(f"{self.shape} is no shape of a sample")
        if self.columns:
            columns = zip(self.columns, self.mean, self.std, strict=True)
            features = (Feature(name, "number", scales=(Scale(mean, std),)) for name, mean, std in columns)
            return Table(self.shape, tuple(features))
        if len(self.shape) == 3:
            return Images(self.shape, self.eight_bit, self.mean, self.std, images.FIRST_RELEASE)
        return Arrays(self.shape, self.mean, self.std)


class OldSettings(msgspec.Struct, frozen=True):
    data: str | None
    recipe: Recipe
    task: OldDescription

    def migrated(self) -> Settings:
        recipe = self.recipe.completed(crop=len(self.task.shape) == 3, mirror=self.recipe.augment)
        return Settings(self.data, recipe, self.task.migrated())


class _Metrics(msgspec.Struct):
    epoch: int
    loss: float
    accuracy: float
    seconds: float


class _Best(msgspec.Struct):
    metrics: _Metrics


class OldProgress(Progress):
    history: tuple[_Metrics, ...] = ()  # type: ignore[assignment]
    best: _Best | None = None

    def migrated(self) -> Progress:
        history = [Metrics(each.epoch, each.loss, {"accuracy": each.accuracy}, each.seconds) for each in self.history]
        kept = Kept(self.best.metrics.epoch) if self.best else None
        return Progress(history, kept, self.steps, self.samples, self.loss, self.seconds, self.spent)
