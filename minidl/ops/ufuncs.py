"""NumPy's functions given tensors. Those that minidl has run as its ops, and the rest on a copy of the values."""

from __future__ import annotations

import dis
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np

from minidl.core import dispatch, elementwise
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOATS
from minidl.ops import products
from minidl.support import tree
from minidl.support.context import holding
from minidl.support.errors import ArgumentError

_NAMES = {row.numpy: name for name, row in expr.PRIMITIVES.items()}
_NAMES |= {np.bitwise_and: "logical_and", np.bitwise_or: "logical_or", np.invert: "logical_not"}  # `array & tensor`
_FUNCTIONS: dict[Any, Callable[..., Tensor]] = {
    np.matmul: products.matmul,
    np.power: elementwise.power,
    np.not_equal: elementwise.not_equal,
}
_MIRRORED = {np.greater: "less", np.greater_equal: "less_equal"}
_STORES = {code for name, code in dis.opmap.items() if name in ("STORE_SUBSCR", "STORE_SLICE")}
_result_is_checked: ContextVar[bool] = ContextVar("inside a NumPy function", default=False)


def is_op(ufunc: Any) -> bool:
    return ufunc in _FUNCTIONS or ufunc in _NAMES or ufunc in _MIRRORED


def call(ufunc: Any, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Return what a ufunc gives for inputs among which is a tensor."""
    if method == "__call__" and not options:
        if ufunc in _FUNCTIONS:
            return _FUNCTIONS[ufunc](*inputs)
        if ufunc in _NAMES:
            return elementwise.primitive(_NAMES[ufunc], *inputs)
        if ufunc in _MIRRORED:
            return elementwise.primitive(_MIRRORED[ufunc], *inputs[::-1])
    written = (*options.get("out", ()), *(inputs[:1] if method == "at" else ()))
    if any(isinstance(x, Tensor) for x in written):
        raise ArgumentError(f"np.{ufunc.__name__} cannot write into a tensor. Use the value that it returns.")

    def copied(x: Any) -> Any:
        return x.numpy() if isinstance(x, Tensor) else x

    result = getattr(ufunc, method)(*map(copied, inputs), **{name: copied(x) for name, x in options.items()})
    _refuse_lost_gradient(ufunc.__name__, (result, written))
    return result


def call_function(function: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Any function that is no ufunc, run as NumPy would: through a method of the tensor, or else on a copy."""
    with holding(_result_is_checked, True):
        result = np.empty(0).__array_function__(function, (), inputs, options)
    if not function.__name__.endswith("_like"):  # those read only the shape
        written = inputs[:1] if result is None else ()  # as by np.copyto
        _refuse_lost_gradient(function.__name__, (result, written))
    return result


def refuse_copy_with_gradient(x: Tensor) -> None:
    """Raise if NumPy is about to read a tensor that an open Tape follows, as in `np.mean([a, b])`."""
    if not _result_is_checked.get() and any(tape._follows(x) for tape in dispatch.open_tapes.get()):
        raise ArgumentError(
            "NumPy would read this tensor as an array, which cuts off its gradient. Write the step with minidl.ops "
            "(ops.stack joins a list) or, if no gradient is meant to flow, pass it x.numpy()."
        )


def refuse_store_with_gradient(x: Tensor, caller: FrameType | None) -> None:
    """Raise if a tensor that an open Tape follows is being made a float by `array[i] = x`.

    NumPy calls `__float__` for that, so only the caller's instruction tells it from a deliberate `float(x)`.
    """
    if caller is not None and caller.f_code.co_code[caller.f_lasti] in _STORES:
        refuse_copy_with_gradient(x)


def _refuse_lost_gradient(name: str, result: Any) -> None:
    arrays = [x for x in tree.leaves_of(result) if isinstance(x, np.ndarray | np.generic)]
    if dispatch.open_tapes.get() and any(x.dtype in FLOATS for x in arrays):
        raise ArgumentError(
            f"this use of np.{name} is no op of minidl's, so it would cut off the gradient. "
            "Write it with minidl.ops or, if no gradient is meant to flow, pass it x.numpy()."
        )


def plain(x: Tensor, options: Mapping[str, Any]) -> Tensor:
    """The operand of a reduction method, which `np.sum` and its like call with options of their own."""
    if unknown := [name for name, value in options.items() if value is not None and name != "dtype"]:
        hint = " They are NumPy's names for dim and keepdim." if {"dim", "keepdim"} & set(unknown) else ""
        raise ArgumentError(f"a tensor's reductions take axis, keepdims and dtype, but got {', '.join(unknown)}.{hint}")
    return x if options.get("dtype") is None else x.astype(options["dtype"])
