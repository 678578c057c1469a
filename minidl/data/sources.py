"""From what a user names as data to a data set."""

import functools
import itertools
import os
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.core.arguments import integer
from minidl.core.errors import ArgumentError, FileError
from minidl.core.spec import Array
from minidl.data import (
    archives,
    arrays,
    cifar,
    fashion_mnist,
    idx_folder,
    image_files,
    image_folder,
    mask_folder,
    table,
    table_folder,
)
from minidl.data.dataset import Dataset, Found, Lazy, Reading, Samples, features, folded, listed, resized
from minidl.data.identity import identified, units
from minidl.data.images import Decoding
from minidl.data.lazy import value_range
from minidl.data.splitting import described, split, without_copies
from minidl.data.table.rows import coded_like
from minidl.data.targets import relabelled

KINDS = (
    "a folder or a zip file with a subfolder of images for each class, or with images and labels.csv or masks, "
    "a folder of IDX or CIFAR-10 files, a table or an NPZ file"
)
_NOTES = re.compile(r"(read_?me|licen[cs]e|copying|citation|notes?\b).*|.*\.(md|pdf|html?|docx?|rtf|url|zip)")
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
    return loaded(source, Reading.checked(label, task, group, ignore, skip_damaged), seed, held_out)


def loaded(source: Any, reading: Reading, seed: int, held_out: Any = None) -> Dataset:
    seed = integer("a seed", seed, least=0)
    with recording_warnings() as warned:
        found = read(source, reading)
        if held_out is not None:
            found = _with_held_out(found, held_out, reading)
        training, validation, origin, only_copies = found.training, found.validation, found.origin, False
        _require_variety(training, origin)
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
    task = "custom" if reading.task == "custom" else found.training.task
    other = read(source, replace(reading, task=task, columns=found.columns, classes=found.training.class_names))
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
    """Each may be meant, but is more often a gap, a row of totals, a measurement or a slip of the shift key."""
    names, spellings = samples.class_names, Counter(map(str.casefold, samples.class_names))
    odd = {
        "look like missing values": list(filter(_MISSING.fullmatch, names)),
        "differ only in letter case": [name for name in names if spellings[name.casefold()] > 1],
        "have a single sample": [names[n] for n in np.flatnonzero(np.bincount(samples.labels) == 1)],
    }
    for what, found in odd.items():
        if found:
            warnings.warn(f"{origin} has classes that {what}: {listed(found)}. Check its labels.", stacklevel=3)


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
    if source is None or (isinstance(source, str) and source == "fashion-mnist"):
        found = _read_path(fashion_mnist.folder() if source else fashion_mnist.SLICE_FOLDER, reading)
        names = fashion_mnist.CLASSES[: len(found.training.class_names)]
        training, others = replace(found.training, class_names=names), found.held_out
        origin = found.origin if source else "minidl's slice of Fashion-MNIST"
        return Found(training, others and replace(others, class_names=names), origin)
    if isinstance(source, str | os.PathLike) and str(source) and "\0" not in str(source):
        found = _read_path(Path(source), reading)
    elif table.is_frame(source):
        found = table.read_table(source, reading)
    elif isinstance(source, Samples) and len(source) and (source.class_names or source.task != "classification"):
        inputs = source.inputs if isinstance(source.inputs, Lazy) else arrays.as_inputs(source.inputs, "the samples")
        found = Found(replace(source, inputs=inputs), None, "the samples")
    elif isinstance(source, tuple | list) and len(source) == 2 and not isinstance(source[0], tuple):
        found = Found(arrays.from_pair(source[0], source[1], "the pair of arrays", reading), None, "arrays")
    elif hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, str | Mapping):
        origin = f"the {type(source).__name__}"
        found = Found(arrays.from_items(source, origin, reading), None, origin)
    else:
        raise ArgumentError(f"the data is {KINDS}, (inputs, labels) or a sequence of pairs, but got {source!r:.80}.")
    return found


def _read_path(path: Path, reading: Reading) -> Found:
    instead = ""
    try:
        if path.is_dir():
            if found := _read_folder(path if reading.version == 1 else _unwrapped(path, reading), reading):
                return found
            if suffixes := sorted({Path(file).suffix for file in itertools.islice(image_files.files_in(path), 1000)}):
                instead = f": its files end in {listed(suffixes)}"
        elif path.stat() and path.is_file():
            if table.is_table(path):
                return table.read_table(path, reading)
            if path.suffix.lower() == ".npz":
                return arrays.read_npz(path, reading)
            if path.suffix.lower() == ".zip":
                return _read_path(archives.unpacked(path), reading)
    except OSError as error:
        raise FileError(f"cannot read {error.filename or path}: {error.strerror}. Give {KINDS}.") from None
    raise FileError(f"{path} holds no data that minidl can read{instead}. Give {KINDS}, or fashion-mnist.")


def _unwrapped(folder: Path, reading: Reading) -> Path:
    """Return the folder that holds the data, where archives and those who unpack them have put others round it."""
    classes = set(map(folded, reading.classes))
    while len(below := image_files.subfolders(folder)) == 1 and not below[0].is_symlink():
        beside = (name.lower() for name in image_files.shown(os.listdir(folder)) if name != below[0].name)
        if folded(below[0].name) in classes or not all(map(_NOTES.fullmatch, beside)):
            break
        inside = image_files.shown(os.listdir(below[0]))
        if not image_files.subfolders(below[0]) and not any(map(table.is_table, inside)):
            break  # This is the only class.
        folder = below[0]
    return folder


def _read_folder(folder: Path, reading: Reading) -> Found | None:
    return (
        idx_folder.read_folder(folder)
        or cifar.read_folder(folder)
        or mask_folder.read_folder(folder, reading)
        or table_folder.read_folder(folder, reading)
        or image_folder.read_folder(folder, reading)
    )


def fingerprint(found: Found, version: int = 2) -> str:
    """Return a checksum of the labels, and of the values or the files' names. It is the same for a moved folder."""
    checksum = 0
    for samples in filter(None, (found.training, found.held_out, found.validation)):
        names = [] if samples.files is None else map(os.path.basename, samples.files)
        checksum = zlib.crc32(os.fsencode("\0".join([*samples.class_names, *names])), checksum)
        for array, dtype in _checked_arrays(samples, version):
            for part in np.array_split(array, array.nbytes // 2**24 + 1):
                checksum = zlib.crc32(part.astype(dtype, copy=False).tobytes(), checksum)
    return f"{checksum:08x}"


def _checked_arrays(samples: Samples, version: int) -> list[tuple[Array, Any]]:
    """Return the arrays that a fingerprint covers, each with the type in which it does."""
    in_memory = isinstance(samples.inputs, np.ndarray)
    if version == 1:
        return [(samples.labels, "<i8"), *([(samples.images, samples.inputs.dtype)] if in_memory else [])]
    # A damaged file may be replaced before a run resumes, as long as the split stays the same.
    arrays = [(samples.digests if in_memory else None, "<u8"), (units(samples), "<i8"), (samples.labels, "<f4")]
    return [(array, dtype) for array, dtype in arrays if isinstance(array, np.ndarray)]
