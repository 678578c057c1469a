"""DLPack for an AMD GPU's memory, with no array library of its own.

NumPy makes and takes the capsules, as if the memory were the host's. It never reads the elements, and the capsule's
device is rewritten on the way.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.ir.dtypes import BFLOAT16, Array, DType

_HOST, _ROCM = 1, 10  # DLPack's kinds of device
_UNSIGNED, _BFLOAT = 1, 4  # and of element. NumPy has no bfloat16, so that passes as uint16.


class _Header(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_kind", ctypes.c_int32),
        ("device_index", ctypes.c_int32),
        ("rank", ctypes.c_int32),
        ("element_kind", ctypes.c_uint8),
    )


def _header(capsule: Any) -> _Header:
    prototype = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    return _Header.from_address(prototype(("PyCapsule_GetPointer", ctypes.pythonapi))(capsule, b"dltensor"))


@dataclass
class Addressed:
    """Bytes at an address, for `np.asarray`. The array then keeps `owner` alive."""

    address: int
    nbytes: int
    owner: object

    @property
    def __array_interface__(self) -> dict[str, Any]:
        return {"version": 3, "typestr": "|u1", "shape": (self.nbytes,), "data": (self.address, False)}


class Exported:
    """A GPU's array, for another library. `array` describes it, but the host must not read its elements."""

    def __init__(self, array: Array, index: int) -> None:
        self._array, self._index = array, index

    def __dlpack_device__(self) -> tuple[int, int]:
        return _ROCM, self._index

    def __dlpack__(self, *, dl_device: Any = None, copy: bool | None = None, **options: Any) -> Any:
        if copy or (dl_device is not None and tuple(dl_device) != self.__dlpack_device__()):
            raise BufferError("an AMD GPU's tensor is shared only where it lies. For a copy, use .numpy().")
        is_bfloat = self._array.dtype == BFLOAT16
        capsule = (self._array.view(np.uint16) if is_bfloat else self._array).__dlpack__()
        header = _header(capsule)
        header.device_kind, header.device_index = self.__dlpack_device__()
        if is_bfloat:
            header.element_kind = _BFLOAT
        return capsule


@dataclass
class _Disguised:
    capsule: Any

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule


def imported(foreign: Any, stream: int) -> Array:
    """Return an array that describes an exporter's memory and keeps it alive. The stream waits for its values."""
    capsule = foreign.__dlpack__(stream=stream)
    header = _header(capsule)
    dtype: DType | None = BFLOAT16 if header.element_kind == _BFLOAT else None
    header.device_kind, header.device_index = _HOST, 0
    if dtype is not None:
        header.element_kind = _UNSIGNED
    array = np.from_dlpack(_Disguised(capsule))
    return array if dtype is None else array.view(dtype)
