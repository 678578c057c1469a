"""NumPy's functions given tensors. Those that minidl has run as its ops, and the rest on a copy of the values."""

from __future__ import annotations

import dis
import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from types import FrameType
from typing import Any

import numpy as np

from minidl.core import dispatch
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOATS
from minidl.support import tree
from minidl.support.context import holding
from minidl.support.errors import ArgumentError, DTypeError, ShapeError

FUNCTIONS: dict[str, Callable[..., Any]] = {}  # Those of `minidl.ops`, by name.
_OF_NUMPY: dict[Any, Callable[..., Any]] = {}  # The same, by the function of NumPy's that each stands for.
_STORES = {code for name, code in dis.opmap.items() if name in ("STORE_SUBSCR", "STORE_SLICE")}
_result_is_checked: ContextVar[bool] = ContextVar("inside a NumPy function", default=False)


def enter(functions: Mapping[str, Callable[..., Any]]) -> None:
    """Have NumPy's functions of these names run as these ops. Importing `minidl` does this once."""
    FUNCTIONS.update(functions)
    named = [name for name in functions if not name.startswith("empty")]  # Those are only made to be written to.
    _OF_NUMPY.update({getattr(np, name): functions[name] for name in named if hasattr(np, name)})
    _OF_NUMPY.update({getattr(np.linalg, name): functions[name] for name in ("norm", "vector_norm")})
    _OF_NUMPY.update({np.rint: functions["round"], np.around: functions["round"]})
    _OF_NUMPY.update({np.amax: functions["max"], np.amin: functions["min"]})


def is_op(function: Any) -> bool:
    return function in _OF_NUMPY


def call(ufunc: Any, method: str, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Return what a ufunc gives for inputs among which is a tensor."""
    if method == "__call__" and ufunc in _OF_NUMPY and not options:
        return _OF_NUMPY[ufunc](*inputs)
    written = (*options.get("out", ()), *(inputs[:1] if method == "at" else ()))
    if any(isinstance(x, Tensor) for x in written):
        raise ArgumentError(f"np.{ufunc.__name__} cannot write into a tensor. Use the value that it returns.")

    def copied(x: Any) -> Any:
        return x.numpy() if isinstance(x, Tensor) else x

    result = getattr(ufunc, method)(*map(copied, inputs), **{name: copied(x) for name, x in options.items()})
    _refuse_lost_gradient(ufunc.__name__, (result, written))
    return result


@functools.cache
def _signature(op: Callable[..., Any]) -> inspect.Signature:
    return inspect.signature(op)


def op_for(function: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> Callable[..., Any] | None:
    """Return the op that stands for a function of NumPy's, if there is one that takes these arguments."""
    if function not in _OF_NUMPY or _result_is_checked.get():  # What NumPy calls for its own purposes must give arrays.
        return None
    try:
        _signature(_OF_NUMPY[function]).bind(*inputs, **options)
    except TypeError:
        return None
    return _OF_NUMPY[function]


def call_function(x: Tensor, function: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Return what a function that is no ufunc gives. `x` is the tensor among its arguments, or its `like`."""
    own = dict(options)
    if function in _OF_NUMPY and "like" in _signature(_OF_NUMPY[function]).parameters:
        # NumPy takes `like` out, and may fill in its defaults. No layout is promised, and the default float is ours.
        own = {name: value for name, value in options.items() if name != "order" and value is not float} | {"like": x}
    op = op_for(function, inputs, own)
    if op is None:
        return by_numpy(function, inputs, options)
    try:
        return op(*inputs, **own)
    except (ShapeError, DTypeError, ArgumentError) as error:  # NumPy may take more, such as a matrix's spectral norm.
        if isinstance(error, ArgumentError) and function is not np.pad:  # It may be an earlier step's failed check.
            raise
        try:
            return by_numpy(function, inputs, options)
        except Exception:
            raise error from None


def by_numpy(function: Any, inputs: Sequence[Any], options: Mapping[str, Any]) -> Any:
    """Run a function as NumPy would: through a method of the tensor, or else on a copy."""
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


def call_method(name: str, x: Tensor, *arguments: Any, **options: Any) -> Any:
    """Run the op behind a tensor's method. `np.sum` and its like call that with options of their own."""
    op = FUNCTIONS[name]
    for option in options.keys() - _signature(op).parameters.keys():
        if (value := options.pop(option)) is not None and option == "dtype":
            x = x.astype(value)
        elif value is not None:
            taken = ", ".join(list(_signature(op).parameters)[1:])
            hint = " NumPy's names for dim and keepdim are axis and keepdims." if option in ("dim", "keepdim") else ""
            raise ArgumentError(f"a tensor's {name} takes {taken or 'no arguments'}, but got {option}.{hint}")
    return op(x, *arguments, **options)
