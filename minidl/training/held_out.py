"""Which of some data's samples can give a trained model an honest score."""

import warnings
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from minidl.data import sources
from minidl.data.dataset import Dataset, Found, Samples, features, folded
from minidl.data.identity import Seen, fingerprint
from minidl.data.splitting import set_aside
from minidl.support.errors import ArgumentError, FileError
from minidl.support.text import listed
from minidl.training import run_folder
from minidl.training.description import Description

CHOSEN_ON_HELD_OUT = "this run's epoch was chosen on its held-out samples, so their score is too high."
ALL_TRAINED_ON = "all these samples were trained on, so the score says nothing of new ones."


class Chosen(NamedTuple):
    """The samples to score, where they are from in words, and any reasons to distrust their score."""

    samples: Samples
    origin: str
    left_out: int  # So many other samples were trained on.
    doubts: tuple[str, ...]


def samples_of(data: Any, description: Description, run: Path, label: str | None, skip_damaged: bool) -> Chosen:
    """Return the held-out part of `data` if it has one, or else all of it, less the samples that were trained on."""
    if isinstance(data, Dataset):
        if not description.read_alike(data) or description.task.name == "custom":
            data = data._read_again(description.reading())
        _require_columns(data, description)
        if _has_other_formats(data, description):
            data = data._read_again(replace(data._reading, columns=description.columns))
        samples, origin = data.held_out, f"the held-out part of {data.origin}"
        own = data._fingerprint == description.fingerprint and data._seed in (None, description.seed)
        kept_apart = own and not data._only_copies_held_out
    else:
        found = _own_data(description, run, label) if data is None else _read(data, description, label, skip_damaged)
        samples, origin = found.held_out or found.training, f"the held-out part of {found.origin}"
        own = data is None or fingerprint(found, description.began_in) == description.fingerprint
        if kept_apart := own and (found.held_out is None or description.split):
            samples = found.training.take(set_aside(found.training, description.seed, version=description.began_in))
            origin += ", for which part of the training samples stood in" * (found.held_out is not None)
        elif found.held_out is None:
            origin = f"all of {found.origin}"
    doubts: tuple[str, ...] = (CHOSEN_ON_HELD_OUT,) * (own and description.chosen_on_held_out)
    if kept_apart and description.began_in > 1:
        return Chosen(samples, origin, 0, doubts)
    if (seen := run_folder.read_seen(run) or _seen_again(description, run)) is None:
        unknown = f"{run} has no {run_folder.SEEN}, so any samples that were trained on could not be left out."
        return Chosen(samples, origin, 0, doubts if own else (unknown,))
    trained_on = seen.among(samples)
    if own and description.began_in == 1 and trained_on.any():  # Its held-out part stays the one that it reported.
        copies = f"{trained_on.sum():,} of these samples are copies of training samples, so the score is too high."
        return Chosen(samples, origin, 0, (*doubts, copies))
    if trained_on.all():
        return Chosen(samples, f"{origin}, which the model was trained on", 0, (ALL_TRAINED_ON,))
    if trained_on.any():
        samples, origin = samples.take(~trained_on), f"what was not trained on of {origin.removeprefix('all of ')}"
    return Chosen(samples, origin, int(trained_on.sum()), doubts)


def _require_columns(dataset: Dataset, description: Description) -> None:
    taken = features(description.columns)
    if taken and dataset.columns and list(map(folded, dataset.columns)) != list(map(folded, taken)):
        raise ArgumentError(
            f"the model takes the columns {listed(taken)}, but the data set has {listed(dataset.columns)}. "
            "Give the file's path instead, so that they are found by name."
        )


def _has_other_formats(dataset: Dataset, description: Description) -> bool:
    """Return whether a column is written otherwise than in training, as with 5% in the place of 0.05."""
    trained = {folded(column.name): column.format for column in description.columns if column.format}
    return any(trained.get(folded(column.name), column.format) != column.format for column in dataset._roles)


def _read(data: Any, description: Description, label: str | None, skip_damaged: bool) -> Found:
    """Return what `data` holds, read as the training data was."""
    reading = replace(description.reading(), label=label or description.label, skip_damaged=skip_damaged)
    if reading.group is not None:
        try:
            return sources.read(data, reading)
        except (FileError, ArgumentError):  # New data need not have the groups. Any other fault is met again below.
            pass
    found = sources.read(data, replace(reading, group=None))
    if reading.group is not None:
        warnings.warn(f"{found.origin} has no groups by {reading.group!r}, so all count as new.", stacklevel=2)
    return found


def _own_data(description: Description, run: Path, label: str | None = None) -> Found:
    """Return the data that a run was trained on, or raise if that has changed or gone."""
    settings = run_folder.read_settings(run)
    source, recipe = run_folder.recorded_data(settings, run), settings.recipe
    reading = replace(description.reading(), ignore=recipe.ignore or (), skip_damaged=bool(recipe.skip_damaged))
    found = sources.read(source, replace(reading, label=label or reading.label))
    if fingerprint(found, description.began_in) != description.fingerprint:
        raise FileError(f"{run} was trained on data that has changed, or came from Python. Name the data.")
    return found


def _seen_again(description: Description, run: Path) -> Seen | None:
    """Work out what a run without a record of it was trained on, if its data is still where it was."""
    try:
        found = _own_data(description, run)
    except FileError:
        return None
    training = found.training
    if found.held_out is None or description.split:
        training = training.take(~set_aside(training, description.seed, version=description.began_in))
    return Seen.of(training, found.validation)
