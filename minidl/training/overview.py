"""What a run took its data for and how it trains, in words. The command prints this, and the report keeps it."""

from collections.abc import Sequence

from minidl.data.dataset import Dataset
from minidl.distributed import size
from minidl.training.trainer import Trainer

MOST_NAMES = 100  # The command names no more columns of one role than this. The report has them all.

Lines = list[tuple[str, str]]  # Each has a heading, which is empty if the line continues the one before it.


def of_data(dataset: Dataset, trainer: Trainer) -> Lines:
    """Return lines on where the samples are from, how many there are, and the task."""
    description = trainer.classifier._description
    counts = [f"{len(dataset.training):,} training"]
    counts += [f"{len(dataset.validation):,} validation"] if dataset.validation else []
    held_out = f"{len(dataset.held_out):,} held-out {description.preparation.describe()}"
    lines = [("data", dataset.origin), ("", f"{', '.join(counts)} and {held_out}")]
    lines += [("", note) for note in dataset._notes]
    if labels := [column.name for column in description.columns if column.role == "label"]:
        lines.append(("label", ", ".join(labels)))
    return [*lines, ("task", f"{description.task.name}, with {description.task.describe()}")]


def of_columns(trainer: Trainer) -> Lines:
    """Return a line for each role but the label's, with its columns."""
    roles: dict[str, list[str]] = {}
    for column in trainer.classifier._description.columns:
        if column.role != "label":
            roles.setdefault(column.role, []).append(
                (column.name or "''") + f" ({column.detail})" * bool(column.detail)
            )
    return [("" if n else "columns", f"{role}: {_some(names)}") for n, (role, names) in enumerate(roles.items())]


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:MOST_NAMES]) + f", and {len(names) - MOST_NAMES:,} more" * (len(names) > MOST_NAMES)


def of_training(trainer: Trainer) -> Lines:
    """Return lines on the model, the recipe and the device."""
    recipe, device = trainer.recipe, trainer.classifier._device
    model = f"{recipe.model}{', pretrained' * bool(recipe.pretrained)}"
    steps = f"batches of {recipe.batch_size}, rate {recipe.lr:g}{', augmented' * bool(recipe.augment)}"
    steps += ", cropped" * bool(recipe.crop) + ", mirrored" * bool(recipe.mirror)
    if recipe.head_epochs:
        model += f", the head alone up to epoch {recipe.head_epochs} and then the body gently"
    loss = ", your own loss" * trainer.classifier._description.own_loss
    if trainer.validates:
        choice = "each epoch is scored on the validation samples, and the best is kept"
    else:
        choice = "each epoch is scored on the held-out samples, which decide nothing: the last is kept"
    return [
        ("model", f"{model}; {steps}{loss}, {recipe.precision}, seed {recipe.seed}"),
        ("", choice),
        ("device", f"{device} ({device.describe()})" + f", on the first of {size()} ranks" * (size() > 1)),
    ]
