"""Reading and writing safetensors files, with a versioned header of minidl's own in their metadata."""

import json
import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from safetensors import SafetensorError, safe_open

from minidl.core import status
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import UINT8, Array, as_dtype
from minidl.ir.spec import Spec
from minidl.support.errors import FileError, FileInUseError
from minidl.support.files import Content, is_in_use, write_atomically

VERSION = 1  # A file has this version unless its header says otherwise.
NEWEST_VERSION = 2
PIECE_BYTES = 2**22  # So much of a tensor is fetched from its device at a time.
# One key holds the whole header, because safetensors writes several in an order that differs from run to run.
_KEY = "minidl"
# The format's names for the dtypes, in the order that it stores them in: widest first, so that each is aligned.
_DTYPES = {
    "uint64": "U64",
    "int64": "I64",
    "float64": "F64",
    "float32": "F32",
    "uint32": "U32",
    "int32": "I32",
    "bfloat16": "BF16",
    "float16": "F16",
    "uint16": "U16",
    "int16": "I16",
    "int8": "I8",
    "uint8": "U8",
    "bool": "BOOL",
}


class TensorFile(NamedTuple):
    """What a safetensors file holds."""

    arrays: Mapping[str, Any]  # NumPy arrays or, for `write`, tensors too
    header: Mapping[str, Any]  # It is empty if another program wrote the file.


def write(path: Path, content: TensorFile) -> None:
    """Write the file piece by piece. The library's own writer needs every array whole and row-major on the host."""
    values = {name: x if isinstance(x, Tensor) else np.asarray(x) for name, x in content.arrays.items()}
    names = sorted(values, key=lambda name: (list(_DTYPES).index(as_dtype(values[name].dtype).name), name))
    index: dict[str, Any] = {"__metadata__": {_KEY: json.dumps({"version": VERSION, **content.header})}}
    end = 0
    for name in names:
        x = values[name]
        start, end = end, end + x.size * x.dtype.itemsize
        index[name] = {"dtype": _DTYPES[x.dtype.name], "shape": x.shape, "data_offsets": (start, end)}
    text = json.dumps(index, ensure_ascii=False, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)

    def pieces() -> Iterator[bytes | memoryview]:
        yield len(text).to_bytes(8, "little") + text
        for x in map(values.__getitem__, names):
            for piece in _pieces_of(x) if isinstance(x, Tensor) else [x]:
                yield np.ascontiguousarray(piece, as_dtype(x.dtype)).reshape(-1).view(UINT8).data

    save_file(path, pieces())


def _pieces_of(x: Tensor) -> Iterator[Array]:
    """A tensor's values in row-major order, as copies of a few rows each."""
    status.raise_if_set(x.device)
    spec = Spec((x.size,), x.dtype) if x._spec.layout == "native" else x._spec
    if not spec.is_dense or spec.order[0] != 0:  # Its rows do not lie one after another.
        yield x.device.read(x._storage, spec)
        return
    count, *row = spec.shape
    row_bytes = math.prod(row) * x.dtype.itemsize
    step = max(PIECE_BYTES // max(row_bytes, 1), 1)
    for first in range(0, count, step):
        part = spec.resized((min(step, count - first), *row))
        yield x.device.read(x._storage.part(first * row_bytes, part.nbytes), part)


def save_file(path: Path, content: Content, durable: bool = True) -> None:
    """Write atomically to a path that the user chose."""
    try:
        if path.exists() and not path.is_file():  # The rename would replace a device or a pipe.
            raise FileError(f"cannot save to {path}, which is not an ordinary file. Give a file's name.")
        write_atomically(path, content, durable)
    except OSError as error:
        if is_in_use(error):
            raise FileInUseError(
                f"cannot replace {path}, which is open in a program or is read-only. Close it, or make it writable."
            ) from None
        raise FileError(
            f"cannot save to {path}: {error.strerror}. Its folder must exist, be writable and have room. "
            "Any earlier file is untouched."
        ) from None


def read(path: Path) -> TensorFile:
    """Return a file's arrays and header, or raise a FileError that says what is wrong with it."""
    try:
        if not path.is_file():
            found = "is not an ordinary file" if path.exists() else "does not exist"
            raise FileError(f"cannot load {path}, which {found}. Give the path of a safetensors file.")
        with safe_open(path, framework="np") as file:
            header, names = _header(path, (file.metadata() or {}).get(_KEY)), file.keys()
            for name in names:
                if (dtype := file.get_slice(name).get_dtype()) not in _DTYPES.values():
                    raise FileError(f"{path} holds {name} as {dtype}, which minidl lacks. Convert it to float32.")
            return TensorFile({name: file.get_tensor(name) for name in names}, header)
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror or error}. Check its permissions.") from None
    except (SafetensorError, ValueError) as error:  # NumPy raises the second for a shape that it cannot hold.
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
    if header["version"] > NEWEST_VERSION:
        raise FileError(
            f"{path} has format version {header['version']}, but this minidl reads up to {NEWEST_VERSION}. "
            "Upgrade minidl."
        )
    return header
