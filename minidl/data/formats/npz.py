"""An NPZ file of inputs and labels."""

import math
import re
import zipfile
import zlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data.arrays import as_inputs, from_pair
from minidl.data.dataset import LARGEST_BYTES, Found, Reading, Samples
from minidl.data.parts import HELD_OUT, TEST, TRAINING, VALIDATION
from minidl.ir.dtypes import INT64, Array
from minidl.support.errors import FileError
from minidl.support.sizes import format_bytes

_INPUTS = {"x", "images", "image", "inputs", "features", "data", "arr_0"}
_LABELS = {"y", "labels", "label", "targets", "target", "arr_1"}


def read_npz(path: Path, reading: Reading) -> Found:
    def part(names: tuple[str, ...], reading: Reading) -> Samples | None:
        for name in names:
            inputs, labels = (next((roles[name, r] for r in kind if (name, r) in roles), None) for kind in kinds)
            if inputs and not reading.labelled:
                rows = as_inputs(_member(path, archive, inputs), f"{inputs} in {path}", FileError, finite=False)
                return Samples(rows, np.zeros(len(rows), INT64), ("",))
            if inputs and labels:
                arrays = (_member(path, archive, member) for member in (inputs, labels))
                return from_pair(next(arrays), next(arrays), f"{inputs} in {path}", reading, FileError)
        return None

    kinds, parts = (sorted(_INPUTS), sorted(_LABELS)), "|".join(sorted(TRAINING + HELD_OUT, reverse=True))
    try:
        with zipfile.ZipFile(path) as archive:
            pattern = rf"(?:({parts})_?)?(.+?)(?:_?({parts}))?\.npy"
            matches = {member: re.fullmatch(pattern, member.lower()) for member in archive.namelist()}
            roles = {(m[1] or m[3] or "", m[2]): member for member, m in matches.items() if m}
            training = part((*TRAINING, ""), reading)
            later = replace(reading, task=training.task, counters=training.counters) if training else reading
            validation, test = part(VALIDATION, later), part(TEST, later)
    except (zipfile.BadZipFile, zlib.error, EOFError, ValueError, RuntimeError) as error:
        raise FileError(f"{path} is damaged, or is no NPZ file ({error}). Write it with numpy.savez.") from None
    if training and validation and test and reading.version > 1 and reading.labelled:
        return Found(training, test, str(path), validation=validation)
    if first := training or validation or test:
        return Found(first, training and (validation or test), str(path))
    held = ", ".join(member.removesuffix(".npy") for member in list(matches)[:10]) or "nothing"
    raise FileError(f"{path} holds {held}. Name its arrays x and y, or x_train, y_train, x_test and y_test.")


def _member(path: Path, archive: Any, name: str) -> Array:
    """NumPy would allocate whatever the header claims, so that is checked first."""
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
