"""Element types, and the Spec: all that is known of a tensor without its values."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import Any, Literal, NamedTuple

import ml_dtypes
import numpy as np
import numpy.typing as npt

from minidl.core.errors import DTypeError

Shape = tuple[int, ...]
DType = np.dtype[Any]
Array = npt.NDArray[Any]

BOOL, UINT8, INT32, INT64 = (np.dtype(name) for name in ("bool", "uint8", "int32", "int64"))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("float16", "float32", "float64"))
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = FLOATS | INTEGERS | {BOOL}


def as_dtype(name: Any) -> DType:
    """The supported dtype that `name` means, in this machine's byte order."""
    try:
        dtype: DType = np.dtype(name)
    except (TypeError, ValueError):
        raise DTypeError(f"{name!r} is not a dtype. Try 'float32', 'bfloat16' or 'int64'.") from None
    if not dtype.isnative:
        dtype = dtype.newbyteorder("=")
    if name is None or dtype not in DTYPES:
        got = name if name is None else dtype
        raise DTypeError(f"tensors hold floats of 16 to 64 bits, integers or bools, but got {got}.")
    return dtype


def require_floats(what: str, dtype: DType) -> None:
    if dtype not in FLOATS:
        raise DTypeError(f"{what} needs floats, but got {dtype}. Try astype('float32').")


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` is done in: 16-bit floats are only a way to store float32."""
    return FLOAT32 if dtype in HALVES else dtype


def promoted(dtypes: Iterable[DType]) -> DType:
    """PyTorch's promotion: any float beats any integer, and within a kind the wider type wins."""
    distinct = set(dtypes)
    if floats := distinct & FLOATS:
        return floats.pop() if len(floats) == 1 else FLOAT64 if FLOAT64 in floats else FLOAT32
    result = np.result_type(*distinct)
    return INT64 if result in FLOATS else result


Layout = Literal["native", "row_major", "bits"]
_CHANNELS_LAST = (0, 2, 3, 1)


class Spec(NamedTuple):
    """A shape, an element type and a layout in memory.

    The `native` layout is channels-last for four dimensions and row-major for any other number; ops produce no other.
    `row_major` marks a four-dimensional array that came from outside. `bits` is a native mask at eight cells a byte,
    which only fused kernels pass to each other.
    """

    shape: Shape
    dtype: DType
    layout: Layout = "native"

    @classmethod
    def row_major(cls, shape: Shape, dtype: DType) -> Spec:
        """The spec of a C-ordered array. Where both layouts are the same bytes, it is the native one."""
        differs = len(shape) == 4 and shape[1] > 1 and shape[2] * shape[3] > 1 and shape[0] > 0
        return cls(shape, dtype, "row_major" if differs else "native")

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size // 8 if self.layout == "bits" else self.size * self.dtype.itemsize

    @property
    def order(self) -> tuple[int, ...]:
        """The axes as they nest in memory, outermost first."""
        return _CHANNELS_LAST if len(self.shape) == 4 and self.layout != "row_major" else tuple(range(len(self.shape)))

    @property
    def strides(self) -> tuple[int, ...]:
        """The distance between neighbours along each axis, in elements."""
        strides, step = [0] * len(self.shape), 1
        for axis in reversed(self.order):
            strides[axis] = step
            step *= self.shape[axis]
        return tuple(strides)

    def zeros(self) -> Array:
        """One zero, repeated without taking memory, which a device can write without copying."""
        return np.broadcast_to(np.zeros((), self.dtype), self.shape)

    def __str__(self) -> str:
        return f"{self.dtype}[{'×'.join(map(str, self.shape))}]"
