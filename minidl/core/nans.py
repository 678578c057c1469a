"""The checks of `debug_nans`, which stop at the first op to make a NaN.

An op is judged whole, so what its decomposition does with masks is not seen. One that only passes on a NaN of the
caller's has made none, as padding may hold anything. That becomes an error when it reaches a single number: a loss.
"""

import weakref
from collections.abc import Iterable, Sequence
from contextlib import AbstractContextManager
from typing import NoReturn

import numpy as np

from minidl.core.op import Op
from minidl.core.settings import current_scope, in_scope
from minidl.core.tensor import Tensor, Variable
from minidl.ir.dtypes import FLOATS
from minidl.ir.scope import Scope
from minidl.support.callers import users_line
from minidl.support.errors import NaNError

_first_readers: dict[int, str] = {}  # For each live tensor with a NaN of the caller's, the call that first read that.


def unchecked() -> AbstractContextManager[None]:
    """Return a context in which no NaN is looked for."""
    scope = current_scope()
    return in_scope(scope._replace(settings=scope.settings._replace(debug_nans=False)))


def _holds_nan(x: Tensor) -> bool:
    if x.dtype not in FLOATS or not x.size:
        return False
    return bool(np.isnan(x.numpy() if x.device.on_host else x.max().numpy()).any())  # NaN wins a comparison.


def _holds_infinity(x: Tensor) -> bool:
    return x.dtype in FLOATS and bool(np.isinf(x.numpy()).any())


def _has_new_nan(op: Op, carriers: Sequence[Tensor], y: Tensor) -> bool:
    """Whether a formula's result has a NaN at a place where none of its operands has."""
    if op.family != "elementwise" or op.has_decomposition or any(x.ndim > y.ndim for x in carriers):
        return False
    new = np.isnan(y.numpy())
    for x in carriers:
        new &= ~np.isnan(x.numpy())
    return bool(new.any())


def _fail(message: str, scope: Scope) -> NoReturn:
    error = NaNError(message)
    error.where = scope.where
    raise error


def check_call(op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor], scope: Scope) -> Scope:
    """Raise if a call has made a NaN. Otherwise return the scope for its gradient, which names the call.

    The caller has turned the checks and the tapes off.
    """
    call = f"the gradient of {scope.call}" if scope.call else f"{op.name} at {users_line()}"
    spoiled = [y for y in outputs if _holds_nan(y)] if inputs else []
    if spoiled:
        carriers, has_infinity = list(filter(_holds_nan, inputs)), any(map(_holds_infinity, inputs))
        overflowed = scope.settings.precision == "fp16" and (has_infinity or carriers)  # Its step will be skipped.
        if weights := [x for x in carriers if isinstance(x, Variable) and x._is_parameter]:
            _fail(f"{call} read a NaN in a {weights[0]._spec} weight.", scope)
        if not overflowed and (not carriers or _has_new_nan(op, carriers, spoiled[0])):
            operands = ", ".join(str(x._spec) for x in inputs)
            _fail(f"{call} made a NaN from {operands}{', with an infinity among them' * has_infinity}.", scope)
        here = f"{call}, in {scope.where}" if scope.layers else call
        first = next((_first_readers[x._id] for x in carriers if x._id in _first_readers), here)
        if not overflowed and spoiled[0].size == 1 and any(x.size > 1 for x in carriers) and op.family == "reduce":
            _fail(f"{call} gave NaN. No op made it: it was already in an input of {first}.", scope)
        for y in spoiled:
            _first_readers[y._id] = first
            weakref.finalize(y, _first_readers.pop, y._id, None)
    return scope if scope.call else scope._replace(call=call)


def check_update(weights: Iterable[Variable]) -> None:
    """Raise if an optimiser's step has left a NaN in a weight."""
    with unchecked():
        for weight in filter(_holds_nan, weights):
            _fail(f"the optimiser's step at {users_line()} left a NaN in a {weight._spec} weight.", current_scope())
