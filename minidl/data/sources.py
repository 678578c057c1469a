"""From what a user names as data to a data set."""

import itertools
import os
import re
import warnings
import zlib
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.core.arguments import integer
from minidl.core.errors import ArgumentError, FileError
from minidl.data import archives, arrays, cifar, fashion_mnist, idx_folder, image_files, image_folder, table
from minidl.data.dataset import Dataset, Found, Lazy, Reading, Samples, listed, relabelled, resized, split

KINDS = "a folder with a subfolder of images for each class, a folder of IDX or CIFAR-10 files, a CSV or NPZ file"
_MISSING = re.compile(r"NA|N/A|n/a|NaN|nan|None|NULL|null|<NA>|\?|#N/A|#[A-Z/0]+[!?]")


def load(
    source: Any = None, *, seed: int = 0, held_out: Any = None, label: str | None = None, skip_damaged: bool = False
) -> Dataset:
    """A data set from a folder, a CSV or NPZ file, "fashion-mnist", or by default the slice of that in minidl.

    The source may also be a pair (inputs, labels), a part of another data set, or any object with `__len__` and a
    `__getitem__` that gives (input, label). `held_out` is a second source; if there is none and the first has no such
    part, `seed` picks one. `label` names a CSV file's column of classes. `skip_damaged` leaves out images that cannot
    be decoded.
    """
    seed, found = integer("a seed", seed, least=0), read(source, label, skip_damaged)
    if held_out is not None:
        other = read(held_out, label, skip_damaged, found.columns)
        origin = f"{found.origin}, with {other.origin} held out"
        found = found._replace(held_out=other.held_out or other.training, origin=origin)
    training, others, origin, columns = found[:4]
    if len(present := np.unique(training.labels)) < 2:
        only = training.class_names[present[0]]
        hint = "" if training.files is None else " If their folders are further down, give the one that holds them."
        raise FileError(f"every sample in {origin} is of the class {only!r}. Training needs two classes.{hint}")
    _warn_of_odd_classes(training, origin)
    if others is None:
        training, others = split(training, seed)
        if not len(others):
            raise FileError(f"{origin} has one sample a class, which leaves none to hold out. Check its labels.")
        origin = f"{origin}; about a tenth of each class is held out (seed {seed})"
    others = relabelled(others, training.class_names, f"the held-out part of {origin}")
    others = resized(others, training.inputs.shape[1:])
    return Dataset(training, others, origin, columns, fingerprint(found), seed if found.held_out is None else None)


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


def read(source: Any, label: str | None = None, skip_damaged: bool = False, features: Sequence[str] = ()) -> Found:
    """All that a source holds. `features` are the columns to take from a table."""
    if not isinstance(label, str | None):
        raise ArgumentError(f"label is the name of a CSV file's column, but got {label!r:.80}.")
    if source is None or (isinstance(source, str) and source == "fashion-mnist"):
        found = _read_path(fashion_mnist.folder() if source else fashion_mnist.SLICE_FOLDER, label, features)
        names = fashion_mnist.CLASSES[: len(found.training.class_names)]
        training, others = replace(found.training, class_names=names), found.held_out
        origin = found.origin if source else "minidl's slice of Fashion-MNIST"
        return Found(training, others and replace(others, class_names=names), origin)
    if isinstance(source, str | os.PathLike) and str(source) and "\0" not in str(source):
        found = _read_path(Path(source), label, features)
    elif isinstance(source, Samples) and len(source) and source.class_names:
        inputs = source.inputs if isinstance(source.inputs, Lazy) else arrays.as_inputs(source.inputs, "the samples")
        found = Found(replace(source, inputs=inputs), None, "the samples")
    elif isinstance(source, tuple | list) and len(source) == 2 and not isinstance(source[0], tuple):
        found = Found(arrays.from_pair(source[0], source[1], "the pair of arrays", Reading()), None, "arrays")
    elif hasattr(source, "__len__") and hasattr(source, "__getitem__") and not isinstance(source, str | Mapping):
        origin = f"the {type(source).__name__}"
        found = Found(arrays.from_items(source, origin, Reading()), None, origin)
    else:
        raise ArgumentError(f"the data is {KINDS}, (inputs, labels) or a sequence of pairs, but got {source!r:.80}.")
    if skip_damaged:
        training, others = image_files.without_damaged(found.training), found.held_out
        return found._replace(training=training, held_out=others and image_files.without_damaged(others))
    return found


def _read_path(path: Path, label: str | None, features: Sequence[str]) -> Found:
    instead = ""
    try:
        if path.is_dir():
            if (
                found := idx_folder.read_folder(path)
                or cifar.read_folder(path)
                or image_folder.read_folder(path, Reading(label))
            ):
                return found
            if suffixes := sorted({Path(file).suffix for file in itertools.islice(image_files.files_in(path), 1000)}):
                instead = f": its files end in {listed(suffixes)}"
        elif path.stat() and path.is_file():
            if path.suffix.lower() in table.SUFFIXES:
                return table.read_table(path, label, features)
            if path.suffix.lower() == ".npz":
                return arrays.read_npz(path, Reading())
            if path.suffix.lower() == ".zip":
                return _read_path(archives.unpacked(path), label, features)
    except OSError as error:
        raise FileError(f"cannot read {error.filename or path}: {error.strerror}. Give {KINDS}.") from None
    raise FileError(f"{path} holds no data that minidl can read{instead}. Give {KINDS}, or fashion-mnist.")


def fingerprint(found: Found) -> str:
    """A checksum of the labels, and of the values in memory or the files' names. It is the same for a moved folder."""
    checksum = 0
    for samples in filter(None, found[:2]):
        names = [] if samples.files is None else map(os.path.basename, samples.files)
        checksum = zlib.crc32(os.fsencode("\0".join([*samples.class_names, *names])), checksum)
        checksum = zlib.crc32(samples.labels.astype("<i8").data, checksum)
        if isinstance(samples.inputs, np.ndarray):
            for part in np.array_split(samples.inputs, samples.inputs.nbytes // 2**24 + 1):
                checksum = zlib.crc32(part.tobytes(), checksum)
    return f"{checksum:08x}"
