"""From what a user names as data to a data set."""

import functools
import os
import re
import shlex
import warnings
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data import arrays, image_files, table
from minidl.data.dataset import (
    Dataset,
    Found,
    Reading,
    Samples,
    column_name,
    column_names,
    features,
    resized,
    task_named,
)
from minidl.data.formats import KINDS, fashion_mnist, read_path
from minidl.data.identity import fingerprint, identified
from minidl.data.images import Decoding
from minidl.data.lazy import Lazy, value_range
from minidl.data.splitting import described, split, without_copies
from minidl.data.table.rows import coded_like
from minidl.data.targets import relabelled
from minidl.support.arguments import flag, integer
from minidl.support.errors import ArgumentError, FileError
from minidl.support.text import listed

ROWS_TO_SHOW_A_LEAK = 20  # With fewer rows a class, a column may match the label by chance.
_MISSING = re.compile(r"NA|N/A|n/a|NaN|nan|None|NULL|null|<NA>|\?|#N/A|#[A-Z/0]+[!?]")


def load(
    source: Any = None,
    *,
    seed: int = 0,
    held_out: Any = None,
    label: str | None = None,
    task: str | None = None,
    group: str | None = None,
    ignore: str | Sequence[str] | None = None,
    skip_damaged: bool = False,
) -> Dataset:
    """A data set from a folder, a table, an NPZ file, "fashion-mnist", or by default the slice of that in minidl.

    The source may also be a pair (inputs, labels), a part of another data set, or any object with `__len__` and a
    `__getitem__` that gives (input, label). `held_out` is a second source; if there is none and the first has no such
    part, `seed` picks one. The rest are the flags of `minidl train`.
    """
    label, group = column_name("label", label), column_name("group", group)
    reading = Reading(label, task_named(task), group, column_names(ignore), flag("skip_damaged", skip_damaged))
    return loaded(source, reading, seed, held_out)


def loaded(source: Any, reading: Reading, seed: int, held_out: Any = None) -> Dataset:
    """Return a source read and split, as `load` does. The data set keeps the warnings, for a run's report."""
    seed = integer("a seed", seed, least=0)
    with recording_warnings() as warned:
        found = read(source, reading)
        if held_out is not None:
            found = _with_held_out(found, held_out, reading)
        training, validation, origin, only_copies = found.training, found.validation, found.origin, False
        _require_variety(training, origin)
        if training.task == "classification":
            _warn_of_copies_in_several_classes(training)
            _warn_of_the_label_among_the_features(found)
        if found.held_out is None:
            training, others = split(training, seed, origin, reading.version)
            origin = f"{origin}; {described(training, seed)}"
        else:
            validation, others = _parts_alike(found, found.held_out)
            if reading.version > 1:
                validation, unseen = without_copies(training, validation, others)
                others, only_copies = unseen or others, unseen is None
    if training.files is not None and (values := value_range(Lazy.of(training.inputs))):
        shape, decoding = training.inputs.shape[1:], Decoding(value_range=values)
        training, others = resized(training, shape, decoding), resized(others, shape, decoding)
        validation = validation and resized(validation, shape, decoding)
    return Dataset(
        training=training,
        held_out=others,
        origin=origin,
        columns=features(found.columns),
        validation=validation,
        _roles=found.columns,
        _reading=reading,
        _read_again=functools.partial(loaded, source, seed=seed, held_out=held_out),
        _notes=found.notes,
        _warnings=tuple(warned),
        _fingerprint=fingerprint(found, reading.version),
        _seed=seed if found.held_out is None else None,
        _only_copies_held_out=only_copies,
    )


@contextmanager
def recording_warnings() -> Iterator[list[str]]:
    """Fill the list with what the block tells the user. Its warnings are given as it ends."""
    texts: list[str] = []
    try:
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always", UserWarning)
            yield texts
    finally:
        for each in {str(each.message): each for each in caught}.values():
            texts += [str(each.message)] * (each.category is UserWarning)
            warnings.warn_explicit(each.message, each.category, each.filename, each.lineno)


def _with_held_out(found: Found, source: Any, reading: Reading) -> Found:
    """Return `found` with the samples of a second source as its held-out part."""
    task = "custom" if reading.task == "custom" else found.training.task
    classes, counters = found.training.class_names, found.training.counters
    other = read(source, replace(reading, task=task, columns=found.columns, classes=classes, counters=counters))
    origin = f"{found.origin}, with {other.origin} held out"
    return found._replace(held_out=other.held_out or other.training, origin=origin)


def _parts_alike(found: Found, held_out: Samples) -> tuple[Samples | None, Samples]:
    """Return the validation and the held-out samples, with the training samples' classes, codes and shape."""
    training = found.training

    def alike(part: Samples, name: str) -> Samples:
        part = relabelled(part, training.task, training.class_names, f"the {name} part of {found.origin}")
        return coded_like(part, training) if len(part.inputs.shape) == 2 else resized(part, training.inputs.shape[1:])

    return found.validation and alike(found.validation, "validation"), alike(held_out, "held-out")


def _require_variety(samples: Samples, origin: str) -> None:
    """Raise if all the samples have one label, and warn of classes that look like mistakes."""
    if samples.task == "regression" and (samples.labels == samples.labels[0]).all():
        raise FileError(f"every sample in {origin} has the label {samples.labels[0]}, so there is nothing to learn.")
    if samples.task != "classification":
        return
    if len(present := np.unique(samples.labels)) < 2:
        only = samples.class_names[present[0]]
        hint = "" if samples.files is None else " If their folders are further down, give the one that holds them."
        raise FileError(f"every sample in {origin} is of the class {only!r}. Training needs two classes.{hint}")
    _warn_of_odd_classes(samples, origin)


def _warn_of_odd_classes(samples: Samples, origin: str) -> None:
    """Warn of classes that may be meant, but are more often a gap, a row of totals or a slip of the shift key."""
    names, spellings = samples.class_names, Counter(map(str.casefold, samples.class_names))
    odd = {
        "look like missing values": list(filter(_MISSING.fullmatch, names)),
        "differ only in letter case": [name for name in names if spellings[name.casefold()] > 1],
        "have a single sample": [names[n] for n in np.flatnonzero(np.bincount(samples.labels) == 1)],
    }
    for what, found in odd.items():
        if found:
            warnings.warn(f"{origin} has classes that {what}: {listed(found)}. Check its labels.", stacklevel=3)


def _warn_of_copies_in_several_classes(samples: Samples) -> None:
    if samples.files is None or samples.digests is None:
        return
    _, first, kind = np.unique(samples.digests, return_index=True, return_inverse=True)
    if len(rivals := np.flatnonzero(samples.labels != samples.labels[first[kind]])):
        pair = (first[kind[rivals[0]]], rivals[0])
        shown = " and ".join(f"{samples.name(int(n))} ({samples.class_names[samples.labels[n]]})" for n in pair)
        warnings.warn(
            f"{len(rivals):,} of the images repeat one of another class, such as {shown}. Remove the wrong ones or, if "
            "an image has several labels, give them in one cell of a table, as a;b.",
            stacklevel=3,
        )


def _warn_of_the_label_among_the_features(found: Found) -> None:
    """Warn of a table's column that has one value for each class, as `alive` has beside `survived`."""
    samples = found.training
    classes, first, labels = np.unique(samples.labels, return_index=True, return_inverse=True)
    if len(samples) < ROWS_TO_SHOW_A_LEAK * len(classes):
        return
    for position, name in enumerate(features(found.columns)):
        column = samples.images[:, position]
        if len(set(column[first])) == len(classes) and (column == column[first][labels]).all():
            warnings.warn(
                f"the column {name!r} of {found.origin} is the label in other words, so the score will be perfect. "
                f"Unless new rows have it too, leave it out with --ignore {shlex.quote(name)}.",
                stacklevel=3,
            )


def read(source: Any, reading: Reading = Reading()) -> Found:  # noqa: B008 - A Reading is immutable.
    """Return all that a source holds, with the digests by which its samples can be recognised."""
    found = _found(source, reading)
    parts = {name: part for name in ("training", "validation", "held_out") if (part := getattr(found, name))}
    if reading.group is not None and found.training.groups is None:
        raise ArgumentError(
            f"{found.origin} has no groups by {reading.group!r}. They need a table or a folder of images."
        )
    if reading.ignore and not found.columns:
        raise ArgumentError(f"{found.origin} is no table, so it has no columns to ignore.")
    if reading.task not in (None, "custom", found.training.task):
        raise ArgumentError(f"the labels of {found.origin} are for {found.training.task}, not for {reading.task}.")
    if reading.skip_damaged:
        parts = {name: image_files.without_damaged(part, reading.version) for name, part in parts.items()}
    return found._replace(**{name: identified(part, reading.workers) for name, part in parts.items()})  # type: ignore[arg-type]


def _found(source: Any, reading: Reading) -> Found:
    """Return what a source holds, by the reader for its type."""
    if source is None or (isinstance(source, str) and source == "fashion-mnist"):
        found = read_path(fashion_mnist.folder() if source else fashion_mnist.SLICE_FOLDER, reading)
        names = fashion_mnist.CLASSES[: len(found.training.class_names)]
        training, others = replace(found.training, class_names=names), found.held_out
        origin = found.origin if source else "minidl's slice of Fashion-MNIST"
        return Found(training, others and replace(others, class_names=names), origin)
    if isinstance(source, str | os.PathLike) and str(source) and "\0" not in str(source):
        found = read_path(Path(source), reading)
    elif table.is_frame(source):
        found = table.read_table(source, reading)
    elif isinstance(source, Samples) and len(source) and (source.class_names or source.task != "classification"):
        found = Found(_as_given(source, reading), None, "the samples")
    elif isinstance(source, Samples):  # These have no names for their classes, so their labels are read as a pair's.
        samples = arrays.from_pair(source.inputs, source.labels, "the samples", reading)
        found = Found(replace(samples, groups=source.groups), None, "the samples")
    elif isinstance(source, tuple | list) and len(source) == 2 and not isinstance(source[0], tuple):
        found = Found(arrays.from_pair(source[0], source[1], "the pair of arrays", reading), None, "arrays")
    elif hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, str | Mapping):
        origin = f"the {type(source).__name__}"
        found = Found(arrays.from_items(source, origin, reading), None, origin)
    else:
        raise ArgumentError(f"the data is {KINDS}, (inputs, labels) or a sequence of pairs, but got {source!r:.80}.")
    return found


def _as_given(source: Samples, reading: Reading) -> Samples:
    """Return a user's Samples, checked. Those from another data set have been searched for counters already."""
    inputs = source.inputs if isinstance(source.inputs, Lazy) else arrays.as_inputs(source.inputs, "the samples")
    samples = replace(source, inputs=inputs)
    if source.records is not None or (source.digests is not None and reading.counters in (None, source.counters)):
        return samples
    return arrays.with_counters(replace(samples, digests=None), source.inputs, reading)
