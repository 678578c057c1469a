"""An NPZ file of inputs and labels."""

import math
import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path

import numpy as np

from minidl.data.arrays import as_inputs, from_pair
from minidl.data.dataset import LARGEST_BYTES, Found, Reading, Samples
from minidl.data.parts import HELD_OUT, TEST, TRAINING, VALIDATION
from minidl.ir.dtypes import INT64, Array
from minidl.support.errors import FileError
from minidl.support.sizes import format_bytes
from minidl.support.text import some_of

_INPUTS = ("arr_0", "data", "features", "image", "images", "inputs", "x")  # Of several, the first is taken.
_LABELS = ("arr_1", "label", "labels", "target", "targets", "y")
_PART = "|".join(sorted(TRAINING + HELD_OUT, reverse=True))  # This tries `training` before `train`.
_MEMBER = re.compile(rf"(?:(?P<before>{_PART})_?)?(?P<role>.+?)(?:_?(?P<after>{_PART}))?\.npy")


def read_npz(path: Path, reading: Reading) -> Found:
    """Return the samples in an NPZ file, in the parts that its arrays' names give."""
    try:
        with zipfile.ZipFile(path) as archive:
            training = _part(path, archive, (*TRAINING, ""), reading)
            later = replace(reading, task=training.task, counters=training.counters) if training else reading
            validation, test = (_part(path, archive, names, later) for names in (VALIDATION, TEST))
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise FileError(f"{path} is damaged, or is no NPZ file ({error}). Write it with numpy.savez.") from None
    if training and validation and test and reading.version > 1 and reading.labelled:
        return Found(training, test, str(path), validation=validation)
    if first := training or validation or test:
        return Found(first, training and (validation or test), str(path))
    held = some_of([member.removesuffix(".npy") for member in archive.namelist()]) or "nothing"
    raise FileError(f"{path} holds {held}. Name its arrays x and y, or x_train, y_train, x_test and y_test.")


def _part(path: Path, archive: zipfile.ZipFile, names: tuple[str, ...], reading: Reading) -> Samples | None:
    """Return the samples of the part that has one of these names, or None if there is no such part."""
    matches = {member: _MEMBER.fullmatch(member.lower()) for member in archive.namelist()}
    members = {(m["before"] or m["after"] or "", m["role"]): member for member, m in matches.items() if m}
    for name in names:
        inputs = next((members[name, role] for role in _INPUTS if (name, role) in members), None)
        labels = next((members[name, role] for role in _LABELS if (name, role) in members), None)
        origin = f"{inputs} in {path}"
        if inputs and not reading.labelled:
            rows = as_inputs(_member(path, archive, inputs), origin, FileError, finite=False)
            return Samples(rows, np.zeros(len(rows), INT64))
        if inputs and labels:
            return from_pair(_member(path, archive, inputs), _member(path, archive, labels), origin, reading, FileError)
    return None


def _member(path: Path, archive: zipfile.ZipFile, name: str) -> Array:
    """Return one of an archive's arrays. NumPy would allocate whatever its header claims, so that is checked first."""
    formats = np.lib.format
    with archive.open(name) as file:
        old = formats.read_magic(file) == (1, 0)
        shape, _, dtype = formats.read_array_header_1_0(file) if old else formats.read_array_header_2_0(file)
        claimed, stored = math.prod(shape) * dtype.itemsize, archive.getinfo(name).file_size - file.tell()
        if dtype.hasobject:
            raise FileError(f"{name} in {path} is a pickle, which could run code. Save numbers or strings instead.")
        if claimed != stored or math.prod(filter(None, shape)) * max(dtype.itemsize, 1) > LARGEST_BYTES:
            truth = f"holds {stored:,}" if claimed != stored else f"the limit is {format_bytes(LARGEST_BYTES)}"
            raise FileError(f"{name} in {path} claims {claimed:,} bytes, but {truth}. Write it again, or smaller.")
        file.seek(0)
        return formats.read_array(file, allow_pickle=False)
