"""The types that every source of data is read into, and the seeded way to divide samples into batches."""

from __future__ import annotations

import itertools
import re
import unicodedata
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, Protocol

import msgspec
import numpy as np

from minidl.data.images import Decoding
from minidl.data.lazy import Lazy, LazyMasks
from minidl.ir.dtypes import UINT8, Array
from minidl.ir.spec import Shape
from minidl.support.errors import ArgumentError, DTypeError, ShapeError
from minidl.support.text import listed, tidied

TASKS = ("classification", "regression", "multilabel", "segmentation")
MOST_CLASSES = 2**16
LARGEST_BYTES = 16 * 2**30  # No file may hold a larger array.
FEATURE_ROLES = ("number", "category", "boolean", "date")
_OTHER_NAMES = {"classes": TASKS[0], "quantity": TASKS[1], "labels": TASKS[2], "multi-label": TASKS[2]}


class Column(msgspec.Struct, frozen=True):
    """What a column is taken for: one of `FEATURE_ROLES`, or label, group, identifier, image, ignored or unused."""

    name: str
    role: str
    detail: str = ""  # This is for the user, such as "12% missing".
    format: str = ""  # This makes the column of a later file be read in the same way.


def features(columns: Sequence[Column]) -> tuple[str, ...]:
    """Return the names of the columns that a model takes."""
    return tuple(column.name for column in columns if column.role in FEATURE_ROLES)


@dataclass(frozen=True)
class Reading:
    """How a source is to be read: what the user asked for, and what a trained model needs."""

    label: str | None = None
    task: str | None = None
    group: str | None = None
    ignore: tuple[str, ...] = ()
    skip_damaged: bool = False
    columns: tuple[Column, ...] = ()  # If there are any, these are the roles, and none is guessed.
    counters: tuple[int, ...] | None = None  # These columns of an array number its rows. None has them guessed.
    classes: tuple[str, ...] = ()
    labelled: bool = True  # Without labels, every row is kept, so that each gets a prediction.
    workers: int | None = None  # This many images are decoded at once.
    version: int = 2  # A run of version 1 must find the samples that it began with.


def column_name(what: str, name: Any) -> str | None:
    if not isinstance(name, str | None):
        raise ArgumentError(f"{what} is the name of a table's column, but got {name!r:.80}.")
    return name


def column_names(ignore: Any) -> tuple[str, ...]:
    """Return the columns that `ignore` names, which is None, one name or several."""
    names = () if ignore is None else ignore if isinstance(ignore, list | tuple) else [ignore]
    if not all(isinstance(name, str) for name in names):
        raise ArgumentError(f"ignore is a list of the names of a table's columns, but got {ignore!r:.80}.")
    return tuple(names)


def task_named(name: Any) -> str | None:
    """Return the task that a user means by a name, in any letter case."""
    task = _OTHER_NAMES.get(name.lower(), name.lower()) if isinstance(name, str) else name
    if not isinstance(task, str | None) or task not in (None, *TASKS):
        raise ArgumentError(f"the task is one of {', '.join(TASKS)}, but got {name!r:.80}.")
    return task


class Records(Protocol):
    """A table's rows as the user wrote them."""

    def __getitem__(self, rows: Array | slice) -> Records: ...

    def name(self, row: int) -> str:
        """Return what lets a user find the row again: its number, and any identifier."""

    def hashes(self) -> Array:
        """Return uint64 (rows, features). Equal values have equal hashes, in any file and any release."""


@dataclass(frozen=True, eq=False)
class Samples:
    """Images (count, channels, height, width) or features (count, columns), and a label for each.

    By the `task`, a label is a position in `class_names`, a quantity, a 0 or 1 for each class, or a mask of positions.
    Where `load` reads the `inputs` only as needed, they are not an array, but still have a `shape` and a `dtype`.
    """

    inputs: Array | Lazy  # These are uint8 images, or float32.
    labels: Any  # This is an array, but masks may be Lazy.
    class_names: tuple[str, ...] = ()
    task: str = "classification"
    groups: Array | None = None  # Samples with the same name here stay on one side of a split.
    records: Records | None = None
    digests: Array | None = None  # See `identity.identified`.
    sketches: Array | None = None  # See `copies.sketches`.
    positions: Array | None = None  # These say where each sample stood in its source.
    counters: tuple[int, ...] = ()  # These columns of `inputs` number the rows, and are no features.

    def __post_init__(self) -> None:
        arrays = all(isinstance(each, np.ndarray | Lazy) for each in (self.inputs, self.labels))
        if not arrays or self.labels.shape[:1] != self.inputs.shape[:1]:
            raise ShapeError("samples are two arrays of the same length. Try data.load((inputs, labels)).")
        if self.inputs.dtype.kind not in "buif" or self.labels.dtype.kind not in "buif":
            raise DTypeError(
                f"samples and their labels are numbers, but got {self.inputs.dtype} and {self.labels.dtype}. "
                "Try data.load((inputs, labels))."
            )
        if self.groups is not None and (not isinstance(self.groups, np.ndarray) or self.groups.shape != (len(self),)):
            raise ShapeError(f"groups is an array with a name for each of the {len(self):,} samples. Try np.array.")
        if self.class_names and self.task == "classification":
            labels, count = self.labels, len(self.class_names)
            if labels.ndim != 1 or labels.dtype.kind not in "ui" or ((labels < 0) | (labels >= count)).any():
                raise ArgumentError(
                    f"each label must be the position of one of the classes {listed(self.class_names)}."
                )

    @property
    def images(self) -> Array:
        """The inputs as one array in memory."""
        return np.asarray(self.inputs)

    @property
    def files(self) -> Array | None:
        """The samples' paths, if they are image files."""
        return self.inputs.keys if isinstance(self.inputs, Lazy) and self.inputs.get is None else None

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array | slice) -> Samples:
        """Some of the samples, by a slice, an array of positions or a mask."""
        aligned = {
            name: getattr(self, name) for name in ("inputs", "labels", "groups", "records", "digests", "sketches")
        }
        aligned["positions"] = np.arange(len(self)) if self.positions is None else self.positions
        return replace(self, **{name: each[rows] for name, each in aligned.items() if each is not None})

    def name(self, row: int) -> str:
        """A sample's name in messages and reports: its file, or its row's number and identifier."""
        if self.files is not None:
            return str(self.files[row])
        if self.records is not None:
            return self.records.name(row)
        return f"the sample at index {row if self.positions is None else self.positions[row]}"


def resized(samples: Samples, shape: Shape, decoding: Decoding | None = None) -> Samples:
    """Return the samples with 8-bit images, and any masks, brought to (channels, height, width) as they are read.

    With a `decoding` that has a range of values, deeper images become 8-bit ones too.
    """
    inputs, labels = samples.inputs, samples.labels
    scalable = inputs.dtype == UINT8 or bool(decoding and decoding.value_range)
    dtype = UINT8 if scalable else inputs.dtype
    if (inputs.shape[1:], inputs.dtype) == (shape, dtype) and not (decoding and isinstance(inputs, Lazy)):
        return samples
    if inputs.shape[1:] != shape:
        if not (scalable and len(shape) == len(inputs.shape) - 1 == 3 and shape[0] in (1, 3, inputs.shape[1])):
            raise ShapeError(
                f"the samples are {inputs.dtype} of shape {inputs.shape[1:]}, but the model takes {shape}."
                + " Only 8-bit images can be resized." * (not scalable)
            )
        if samples.task == "segmentation":
            masks = Lazy.of(labels)
            labels = LazyMasks(masks.keys, shape[1:], UINT8, masks.get, masks.foreign)
    inputs = Lazy.of(inputs)
    inputs = replace(inputs, sample=shape, dtype=dtype, decoding=decoding or inputs.decoding)
    return replace(samples, inputs=inputs, labels=labels)


def folded(name: str) -> str:
    """Return one text for names that a spreadsheet or a file system may make of each other: Cat and cat, 1.0 and 1."""
    return re.sub(r"^(-?\d+)[.,]0+$", r"\1", unicodedata.normalize("NFKC", tidied(name)).casefold())


class Found(NamedTuple):
    """What a source holds, before any split."""

    training: Samples
    held_out: Samples | None
    origin: str
    columns: tuple[Column, ...] = ()
    validation: Samples | None = None  # This chooses the epoch, and `held_out` gives the final score.
    notes: tuple[str, ...] = ()  # These tell the user what was decided in reading.


@dataclass(frozen=True, eq=False)
class Dataset:
    """What `load` gives: `training` and `held_out` samples, their `origin` in words, and a table's `columns`.

    `validation` has the samples that choose the epoch, if the source sets some apart for that, and is otherwise None.
    """

    training: Samples
    held_out: Samples
    origin: str
    columns: tuple[str, ...]  # These name the features.
    validation: Samples | None
    _roles: tuple[Column, ...]
    _reading: Reading
    _read_again: Callable[[Reading], Dataset]  # A stored run may need the source read by its own rules.
    _notes: tuple[str, ...]
    _warnings: tuple[str, ...]
    _fingerprint: str  # This tells whether a run meets the same source again.
    _seed: int | None  # This picked the held-out samples, unless the source set them apart.
    _only_copies_held_out: bool


def batches(count: int, batch_size: int) -> list[slice]:
    """Return slices that cover `count` rows. One left over joins the batch before it, as batch norm needs two."""
    edges = [*range(0, max(count - (batch_size > 1), 1), batch_size), count]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def shuffled_batches(count: int, batch_size: int, seed: int, epoch: int) -> list[Array]:
    """Return the rows of each of an epoch's batches. Only the arguments decide them, so a run can resume anywhere."""
    order = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[epoch])).permutation(count)
    return [order[rows] for rows in batches(count, batch_size)]
