"""From what the user gave `fit` to all that a run needs: its samples, its task, its model and its recipe."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

import msgspec

from minidl.core import random
from minidl.core.device import Device
from minidl.data import sources
from minidl.data.dataset import Dataset, Reading
from minidl.data.splitting import described, set_aside, split
from minidl.models.encoders import VisionTransformer
from minidl.support.errors import ArgumentError, FileError
from minidl.training import networks, preparations, run_folder
from minidl.training.classifier import Classifier
from minidl.training.description import Description, Settings
from minidl.training.recipe import Recipe
from minidl.training.tasks import Custom, Loss, task_for


def planned(
    data: Any,
    given: Any,
    loss: Loss | None,
    recipe: Recipe,
    saved: Settings | None,
    folder: Path,
    device: Device,
    workers: int | None,
) -> tuple[Dataset, Settings, Classifier]:
    """Return a run's data, its settings with every default filled in, and its model.

    `given` is the user's model. A resumed run keeps all that was decided when it began, which is in `saved`.
    """
    random.seed(recipe.seed or 0)
    if saved and saved.description.own_loss != (loss is not None):
        began = "a loss of your own. Give fit that again" if loss is None else "its task's loss. Leave yours out"
        raise ArgumentError(f"{folder} began with {began}, or start a new run.")
    with sources.recording_warnings() as warned:
        dataset = _dataset(data, recipe, saved, loss is not None, workers)
        if dataset._only_copies_held_out:
            dataset = _split_anew(dataset, saved.description.seed if saved else recipe.seed or 0)
        if saved:
            classifier = _resumed(dataset, given, loss, recipe, saved.description, folder, device)
        else:
            recipe, classifier = _begun(dataset, given, loss, recipe, folder, device)
    classifier._require_fit()
    if recipe.validate and dataset.validation is None:
        dataset = _with_validation(dataset, classifier._description.seed)
    told = dict.fromkeys([*(saved.warnings if saved else ()), *dataset._warnings, *warned])
    source = saved.data if saved else None
    if isinstance(data, str | os.PathLike):
        source = "fashion-mnist" if data == "fashion-mnist" else os.path.abspath(data)
    completed = recipe.completed(precision=classifier._preparation.usual_precision(device))
    chosen = Settings(source, completed, classifier._description, tuple(told), recipe.precision is None)
    return dataset, chosen, classifier


def _dataset(data: Any, recipe: Recipe, saved: Settings | None, own_loss: bool, workers: int | None) -> Dataset:
    """Return the data, read as the recipe says or, for a resumed run, as it was when that began."""
    if isinstance(data, Dataset):
        for name in () if saved else ("task", "group", "ignore"):
            if getattr(recipe, name) not in (None, getattr(data._reading, name), data.training.task):
                raise ArgumentError(f"this data set has been read and split already. Give {name} to data.load instead.")
        if own_loss and data._reading.task is None and data.training.task != "classification":
            return data._read_again(replace(data._reading, task="custom"))  # The loss gets its labels unchanged.
        if saved and not saved.description.read_alike(data):
            return data._read_again(saved.description.reading())
        return data
    reading = saved.description.reading() if saved else Reading(recipe.label, recipe.task, recipe.group)
    reading = replace(reading, ignore=recipe.ignore or (), skip_damaged=bool(recipe.skip_damaged), workers=workers)
    if own_loss and recipe.task is None:
        reading = replace(reading, task="custom")
    return sources.loaded(data, reading, saved.description.seed if saved else recipe.seed or 0)


def _begun(
    dataset: Dataset, given: Any, loss: Loss | None, recipe: Recipe, folder: Path, device: Device
) -> tuple[Recipe, Classifier]:
    """Return a new run's whole recipe, and its model with a task and a preparation fitted to the training samples."""
    training, task = dataset.training, task_for(dataset.training, loss is not None)
    own = recipe.model is not None and recipe.model not in networks.NAMES
    model = networks.make(recipe.model or "", given, task.outputs, recipe.pretrained or False) if own else None
    kind = preparations.kind_for(training, recipe, model)
    name = recipe.model or kind.default_model(recipe, training)
    if model is None:
        model = networks.make(name, None, task.outputs, recipe.pretrained or False)
    recipe = recipe.completed(model=name)
    preparation = kind.fitted(training, recipe, model)
    if loss is not None:  # The user's loss may not allow for images and masks that have moved.
        recipe = recipe.completed(augment=False)
    recipe = preparation.with_defaults(recipe, training, model)
    description = Description(
        model=name,
        config=model._config if isinstance(model, VisionTransformer) else None,
        task=task,
        preparation=preparation,
        own_loss=loss is not None,
        columns=dataset._roles,
        label=recipe.label or dataset._reading.label,
        group=dataset._reading.group,
        seed=(recipe.seed or 0) if dataset._seed is None else dataset._seed,
        split=dataset._seed is not None,
        fingerprint=dataset._fingerprint,
    )
    classifier = Classifier(model, description, device, folder, loss)
    if loss is not None and recipe.task is None and not task.fits(classifier._output_shape(), preparation.shape):
        # The outputs mean something that only the user's loss knows, so that is the score too.
        description = msgspec.structs.replace(description, task=Custom.fitted(training, own_loss=True))
        classifier = Classifier(model, description, device, folder, loss)
    off = dict.fromkeys(("pretrained", "augment", "validate", "skip_damaged"), False)
    return recipe.completed(**off), classifier


def _resumed(
    dataset: Dataset, given: Any, loss: Loss | None, recipe: Recipe, saved: Description, folder: Path, device: Device
) -> Classifier:
    """Return a resumed run's model, having checked that the data is what it began with."""
    if dataset._fingerprint != saved.fingerprint or dataset._seed not in (None, saved.seed):
        raise FileError(f"this is not the data that {folder} began with: {dataset.origin}. Give that, or start anew.")
    name, restoring = recipe.model or saved.model, (folder / run_folder.CHECKPOINT).exists()
    model = networks.make(name, given, saved.task.outputs, not restoring and (recipe.pretrained or False), saved.config)
    return Classifier(model, msgspec.structs.replace(saved, model=name, chosen_on_held_out=False), device, folder, loss)


def _split_anew(dataset: Dataset, seed: int) -> Dataset:
    """Return the data set with some training samples held out in the place of its own part, unless it has too few."""
    if not set_aside(dataset.training, seed).any():
        return dataset
    training, held_out = split(dataset.training, seed, dataset.origin)
    origin = f"{dataset.origin}, which has nothing new; instead, {described(training, seed)}"
    return replace(dataset, training=training, held_out=held_out, validation=None, origin=origin, _seed=seed)


def _with_validation(dataset: Dataset, seed: int) -> Dataset:
    """Return the data set with a tenth of its training samples set aside, unless it has too few."""
    aside = set_aside(dataset.training, seed + 1)
    if not aside.any():
        return dataset
    return replace(dataset, training=dataset.training.take(~aside), validation=dataset.training.take(aside))
