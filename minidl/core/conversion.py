"""How NumPy arrays, Python numbers and other libraries' tensors become Tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.dispatch import apply, common_device, note_on_tapes, open_tapes
from minidl.core.fill import Fill
from minidl.core.movement import Reshape
from minidl.core.op import Call, Gradients, Op
from minidl.core.sharing import raw_copy
from minidl.core.tensor import Tensor, Variable, upload
from minidl.core.trace import tracing
from minidl.ir.dtypes import BFLOAT16, FLOAT32, FLOAT64, FLOATS, Array, DType, as_dtype, widened
from minidl.ir.expr import const
from minidl.ir.graph import Value
from minidl.ir.spec import Spec
from minidl.support import tree
from minidl.support.errors import DeviceError, DTypeError

# DLPack's kinds of memory. The host's may be pinned.
_DLPACK_HOSTS, _DLPACK_GPUS = (1, 3), {2: "cuda", 10: "hip"}


def _is_float_tensor(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype in FLOATS


def as_array(value: Any, dtype: DType | None = None) -> Array:
    """Return a value as a NumPy array. An array keeps its dtype, and Python floats, alone or in lists, are float32."""
    if isinstance(value, list | tuple) and open_tapes.get() and any(map(_is_float_tensor, tree.leaves_of(value))):
        raise DTypeError("a list of tensors would be read as an array, which has no gradient. Join it with ops.stack.")
    if is_foreign(value) and str(getattr(value, "dtype", None)) == "torch.bfloat16":  # PyTorch gives NumPy none.
        return as_array(value.float(), BFLOAT16 if dtype is None else dtype)
    try:
        array = np.asarray(value)
    except (ValueError, TypeError, RuntimeError) as error:
        raise DTypeError(f"a {type(value).__name__} could not be read as an array: {error}") from None
    if array.dtype == object:
        raise DTypeError(f"expected a tensor, an array or numbers, but got {type(value).__name__}.")
    own = as_dtype(array.dtype)
    if dtype is None:
        dtype = FLOAT32 if own == FLOAT64 and type(value) in (float, list, tuple) else own
    if dtype != own and own.kind in "iu" and dtype.kind in "iu" and type(value) in (int, list, tuple):
        try:
            return np.array(value, dtype)  # Unlike `astype`, this does not wrap a Python integer round.
        except OverflowError as error:
            raise DTypeError(f"{error}. Use a wider type.") from None
    return array.astype(dtype, copy=False)


def traced_input(value: Any, convert: Callable[..., Array], *settings: Hashable) -> Tensor | None:
    """Return the array `convert(value, *settings)` as an input of the trace, if `value` follows from open integers.

    A compiled function's integer arguments, and what Python and NumPy compute from them, are stand-ins that have the
    method used here: see `compiler/stand_ins/symbols.py`. The tensor has no device yet.
    """
    if tracing.get() is not None:
        for leaf in tree.leaves_of(value) if type(value) in (list, tuple) else (value,):
            if is_open(leaf):
                found: Tensor | None = leaf._as_input(value, convert, *settings)
                return found
    return None


def array_or_tensor(value: Any, dtype: DType | None = None) -> Tensor | Array:
    """Return a tensor as it is, and anything else as `as_array` does or, where it can be one, as a `traced_input`."""
    if isinstance(value, Tensor):
        return value
    traced = traced_input(value, as_array, dtype)
    return as_array(value, dtype) if traced is None else traced


def is_open(value: object) -> bool:
    """Whether a value stands for one that a compiled function computes at each call, on the host."""
    return hasattr(type(value), "_as_input")


def distance(start: Any, stop: Any) -> int:
    """Return the difference of two integers. In `t` and `t + 4`, an open `t` stays open."""
    found = start._distance_to(stop) if is_open(start) else None
    return int(stop) - int(start) if found is None else int(found)


def _dtype_as_tensor(x: Tensor) -> DType:
    """Return a tensor's dtype or, for the stand-in of a Python float, the one that `as_array` would give that."""
    return FLOAT32 if x._is_python_number and x.dtype == FLOAT64 else x.dtype


def tensor(array: Any, device: str | Device = "cpu", dtype: Any = None) -> Tensor:
    """A copy of an array, a nested list or a number, on a device. An array keeps its dtype unless one is given."""
    dtype = None if dtype is None else as_dtype(dtype)
    if isinstance(array, Tensor):
        return move(array._converted(_dtype_as_tensor(array) if dtype is None else dtype), find_device(device))
    if (traced := traced_input(array, as_array, dtype)) is not None:
        return move(traced, find_device(device))
    return upload(as_array(array, dtype), find_device(device))


def from_dlpack(foreign: Any) -> Tensor:
    """A tensor that shares another library's memory. Negative strides or a misaligned start make it a copy."""
    if not hasattr(foreign, "__dlpack_device__"):
        raise DTypeError(f"from_dlpack needs an object with __dlpack__, but got {type(foreign).__name__}.")
    kind, index = foreign.__dlpack_device__()
    if kind not in (*_DLPACK_HOSTS, *_DLPACK_GPUS):
        raise DeviceError(f"from_dlpack takes CPU, CUDA and ROCm memory, but got DLPack device type {kind}.")
    device = find_device(f"{_DLPACK_GPUS[kind]}:{index}" if kind in _DLPACK_GPUS else "cpu")
    try:
        buffer, spec = device.adopt(foreign)
    except (BufferError, RuntimeError) as error:
        raise DTypeError(f"this {type(foreign).__name__} cannot be shared through DLPack: {error}") from None
    return Tensor(spec, device, buffer)


def is_foreign(value: object) -> bool:
    """Whether a value is a tensor of another library, such as PyTorch."""
    return hasattr(type(value), "__dlpack_device__") and not isinstance(value, np.ndarray | Tensor)


def from_foreign(foreign: Any) -> Array | Tensor:
    """Another library's tensor as a NumPy array or, if it is on a GPU, as a copy there."""
    if foreign.__dlpack_device__()[0] not in _DLPACK_GPUS:
        return as_array(foreign)
    shared = from_dlpack(foreign)
    own = raw_copy(shared)
    own.device.synchronize()  # The other library may reuse its memory as soon as this returns.
    return own


@dataclass(frozen=True)
class Move(Op):
    """A copy from another device, as a tape knows it. The host makes the copy, so no graph holds this op."""

    source: Device

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [move(outputs[0], self.source)]


def move(x: Tensor, device: Device) -> Tensor:
    """Return `x` on a device, as a copy through the host if it is on another."""
    if x._device is device:
        return x
    trace = tracing.get()
    if trace is not None and x._value is not None:
        trace.place(device)  # That refuses a second device.
        return apply(Reshape(x.shape), x, device=device)[0]
    moved = upload(x.numpy(), device, x._spec.order)
    note_on_tapes(Move(x.device), [x], [moved])
    return moved


def _with_floats_as(value: Any, float_dtype: DType | None) -> Array:
    array = as_array(value)
    return as_array(value, float_dtype) if float_dtype is not None and array.dtype in FLOATS else array


def placed(value: Any, device: Device | None, float_dtype: DType | None) -> Tensor:
    """Return a Tensor as it is, and an array or its stand-in as one on `device`, with floats in `float_dtype`."""
    if isinstance(value, Tensor):
        if value._device is not None:
            return value
        follows_others = device is not None and float_dtype is not None and value.dtype in FLOATS
        value = Tensor.astype(value, float_dtype if follows_others else _dtype_as_tensor(value))
        if device is None:  # An op that has nothing to do returns this, which must no longer pose as an array.
            return value if type(value) is Tensor else value._copy_as(Tensor)
        return move(value, device)
    if (traced := traced_input(value, _with_floats_as, float_dtype)) is not None:
        return traced if device is None else move(traced, device)
    array = _with_floats_as(value, float_dtype)
    trace = tracing.get()
    if trace is None:
        return upload(array, device or find_device("cpu"))
    constant = Value(Spec(array.shape, array.dtype))
    trace.graph.constants[constant] = array.copy()
    return Tensor._traced(trace, constant, device)


def operands(*values: Any) -> list[Tensor]:
    """The values as tensors on one device. Arrays go where the tensors are, floats in the weights' dtype."""
    given = []
    for value in values:
        if isinstance(value, Tensor) and value._device is not None:
            given.append(value)
    device = common_device(given)
    if len(given) == len(values):
        return given
    dtypes = [x.dtype for x in given if isinstance(x, Variable)] + [widened(x.dtype) for x in given]
    float_dtype = next((dtype for dtype in dtypes if dtype in FLOATS), None)
    return [placed(value, device, float_dtype) for value in values]


def as_floats(x: Any) -> Tensor:
    """One operand, as float32 if it holds integers or bools."""
    (tensor,) = operands(x)
    return tensor if tensor.dtype in FLOATS else tensor.astype(FLOAT32)


def scalar(number: Any, dtype: DType, device: Device | None) -> Tensor:
    """Return a number as an operand. Outside a trace it is data, so that a new value needs no new kernel."""
    if tracing.get() is not None:
        traced = traced_input(number, _rounded, dtype)
        return apply(Fill((), const(number, dtype), dtype))[0] if traced is None else traced
    return _uploaded(number, not number and repr(number), dtype, device or find_device("cpu"))


def _rounded(number: Any, dtype: DType) -> Array:
    with np.errstate(over="ignore"):
        return np.array(number, dtype)


@functools.lru_cache(maxsize=2048, typed=True)
def _uploaded(number: Any, zero: str | bool, dtype: DType, device: Device) -> Tensor:
    """Return a number as a tensor. `zero` tells -0.0 from 0.0, which are equal as keys."""
    return upload(_rounded(number, dtype), device)
