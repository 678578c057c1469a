"""The element types of tensors, and how they combine."""

from collections.abc import Iterable
from typing import Any

import ml_dtypes
import numpy as np
import numpy.typing as npt

from minidl.support.errors import DTypeError

DType = np.dtype[Any]
Array = npt.NDArray[Any]

BOOL, UINT8, UINT64, INT32, INT64 = (np.dtype(name) for name in ("bool", "uint8", "uint64", "int32", "int64"))
FLOAT16, FLOAT32, FLOAT64 = (np.dtype(name) for name in ("float16", "float32", "float64"))
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)

HALVES = frozenset({FLOAT16, BFLOAT16})
FLOATS = HALVES | {FLOAT32, FLOAT64}
INTEGERS = frozenset(np.dtype(f"{sign}int{bits}") for sign in ("", "u") for bits in (8, 16, 32, 64))
DTYPES = FLOATS | INTEGERS | {BOOL}


def as_dtype(name: Any) -> DType:
    """Return the supported dtype that `name` means, in this machine's byte order."""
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
    """Raise unless `dtype` is a float type. `what` names the op for the message."""
    if dtype not in FLOATS:
        raise DTypeError(f"{what} needs floats, but got {dtype}. Try astype('float32').")


def widened(dtype: DType) -> DType:
    """Return the type in which arithmetic on `dtype` is done: float32 for the 16-bit floats, and otherwise itself."""
    return FLOAT32 if dtype in HALVES else dtype


def promoted(dtypes: Iterable[DType]) -> DType:
    """Return the result type by PyTorch's rules: any float beats any integer, and within a kind the wider wins."""
    distinct = set(dtypes)
    if floats := distinct & FLOATS:
        if len(floats) == 1:
            return floats.pop()
        return FLOAT64 if FLOAT64 in floats else FLOAT32
    result = np.result_type(*distinct)
    return INT64 if result in FLOATS else result  # NumPy promotes uint64 with a signed integer to float64.
