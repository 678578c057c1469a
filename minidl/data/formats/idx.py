"""The IDX format of MNIST: two zero bytes, a type code, the rank, each size in 32 bits, and the values; big-endian."""

import gzip
import io
import math
import os
import struct
import zlib
from pathlib import Path

import numpy as np

from minidl.data.dataset import LARGEST_BYTES
from minidl.ir.dtypes import Array, DType
from minidl.ir.spec import Shape
from minidl.support.errors import FileError
from minidl.support.sizes import format_bytes

LARGEST_RANK = 8
GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)

_TYPES = {0x08: ">u1", 0x09: ">i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
_GZIP_MAGIC = b"\x1f\x8b"
_BEST_COMPRESSION = 1032  # Deflate's format allows no higher ratio.
_CHUNK_BYTES = 2**20
_ADVICE = "The file is damaged or incomplete: copy or download it again."


def read_idx(path: Path) -> Array:
    """Return the array in an IDX file, plain or gzipped, of up to 16 GiB."""
    try:
        with path.open("rb") as raw:
            packed = raw.peek(2).startswith(_GZIP_MAGIC)  # Browsers unpack files but keep the .gz in the name.
            file: io.BufferedIOBase = gzip.GzipFile(fileobj=raw) if packed else raw
            shape, dtype = _header(path, file)
            size = os.fstat(raw.fileno()).st_size
            _check_claim(path, shape, dtype, size if packed else size - raw.tell(), packed)
            data = _values(path, file, shape, dtype)
    except GZIP_ERRORS as error:
        raise FileError(f"{path} cannot be unpacked ({error}). {_ADVICE}") from None
    except OSError as error:
        raise FileError(f"cannot read {path}: {error.strerror}. Give the path of a readable IDX file.") from None
    except MemoryError:
        raise FileError(f"{path} does not fit in memory. Use a file with fewer samples.") from None
    return np.frombuffer(data, dtype).reshape(shape).astype(dtype.newbyteorder("="), copy=False)


def _header(path: Path, file: io.BufferedIOBase) -> tuple[Shape, DType]:
    magic = file.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES or not 1 <= magic[3] <= LARGEST_RANK:
        found = f"starts with {magic!r}" if magic else "is empty"
        raise FileError(
            f"{path} {found}, but an IDX file starts with two zero bytes, a type code and a rank of 1 to "
            f"{LARGEST_RANK}. Copy or download it again, and unpack any archive but gzip."
        )
    rank, sizes = magic[3], file.read(4 * magic[3])
    if len(sizes) < 4 * rank:
        raise FileError(f"{path} needs a header of {4 + 4 * rank} bytes, but has {4 + len(sizes)}. {_ADVICE}")
    return struct.unpack(f">{rank}I", sizes), np.dtype(_TYPES[magic[2]])


def _claim(path: Path, shape: Shape, dtype: DType) -> str:
    return f"{path} claims {' × '.join(map(str, shape))} values, which is {math.prod(shape) * dtype.itemsize:,} bytes"


def _check_claim(path: Path, shape: Shape, dtype: DType, stored: int, packed: bool) -> None:
    """Raise unless the `stored` bytes can hold what the header claims, and that is within the limit."""
    claimed, claim = math.prod(shape) * dtype.itemsize, _claim(path, shape, dtype)
    if packed and claimed > stored * _BEST_COMPRESSION:
        raise FileError(f"{claim}, but its {stored:,} bytes of gzip cannot hold that many. {_ADVICE}")
    if not packed and claimed != stored:
        raise FileError(f"{claim}, but holds {stored:,}. {_ADVICE}")
    if math.prod(filter(None, shape)) * dtype.itemsize > LARGEST_BYTES:  # A size of 0 must not hide absurd others.
        raise FileError(f"{claim}, but the limit is {format_bytes(LARGEST_BYTES)}. Use a file with fewer samples.")


def _values(path: Path, file: io.BufferedIOBase, shape: Shape, dtype: DType) -> bytearray:
    """Return the values' bytes. Memory grows with what really arrives, and reading stops one byte past the claim."""
    claimed, data = math.prod(shape) * dtype.itemsize, bytearray()
    while chunk := file.read(min(_CHUNK_BYTES, claimed + 1 - len(data))):
        data += chunk
    if len(data) != claimed:
        held = "more" if len(data) > claimed else f"{len(data):,}"
        raise FileError(f"{_claim(path, shape, dtype)}, but holds {held}. {_ADVICE}")
    return data
