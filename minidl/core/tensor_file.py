"""Reading and writing safetensors files, with a versioned header of minidl's own in their metadata."""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from safetensors import SafetensorError, safe_open

from minidl.core.errors import FileError
from minidl.core.files import write_atomically
from minidl.core.spec import Array

VERSION = 1
# One key holds the whole header, because safetensors writes several in an order that differs from run to run.
_KEY = "minidl"
_DTYPES = {"BOOL", "BF16", "F16", "F32", "F64", *(f"{sign}{bits}" for sign in "IU" for bits in (8, 16, 32, 64))}


class TensorFile(NamedTuple):
    arrays: Mapping[str, Array]
    header: Mapping[str, Any]  # empty for a file that another program wrote


def write(path: Path, content: TensorFile) -> None:
    arrays = {name: np.asarray(array, order="C") for name, array in content.arrays.items()}
    data = safetensors.numpy.save(arrays, {_KEY: json.dumps({"version": VERSION, **content.header})})
    save_file(path, data)


def save_file(path: Path, data: bytes, durable: bool = True) -> None:
    """Write atomically to a path that the user chose."""
    try:
        if path.exists() and not path.is_file():  # the rename would replace a device or a pipe
            raise FileError(f"cannot save to {path}, which is not an ordinary file. Give a file's name.")
        write_atomically(path, data, durable)
    except OSError as error:
        raise FileError(
            f"cannot save to {path}: {error.strerror}. Its folder must exist, be writable and have room. "
            "Any earlier file is untouched."
        ) from None


def read(path: Path) -> TensorFile:
    try:
        if not path.is_file():
            found = "is not an ordinary file" if path.exists() else "does not exist"
            raise FileError(f"cannot load {path}, which {found}. Give the path of a safetensors file.")
        with safe_open(path, framework="np") as file:
            header, names = _header(path, (file.metadata() or {}).get(_KEY)), file.keys()
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()) not in _DTYPES:
                    raise FileError(f"{path} holds {name} as {dtype}, which minidl lacks. Convert it to float32.")
            return TensorFile({name: file.get_tensor(name) for name in names}, header)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}. Check its permissions.") from None
    except (SafetensorError, ValueError) as error:  # the second is NumPy's, for a shape that it cannot hold
        raise FileError(
            f"{path} is damaged, or is not a safetensors file ({error}). Copy it again or, if it is a pickle such as "
            "PyTorch's .pt, convert it to safetensors."
        ) from None


def _header(path: Path, text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    try:
        header = json.loads(text)
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict) or type(header.get("version")) is not int or header["version"] < 1:
        raise FileError(f"{path} is damaged: its metadata should give a format version, but is {text[:80]!r}.")
    if header["version"] > VERSION:
        raise FileError(
            f"{path} has format version {header['version']}, but this minidl reads up to {VERSION}. Upgrade minidl."
        )
    return header
