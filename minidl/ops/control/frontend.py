"""`md.scan` and `md.cond`, which take a user's nested structures apart for the ops `Scan` and `Cond`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from minidl.core import conversion, shapes
from minidl.core.elementwise import compute
from minidl.core.settings import current_scope
from minidl.core.subgraph import Operand
from minidl.core.tensor import NUMBERS, Tensor
from minidl.core.trace import tracing
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, FLOAT32, FLOATS, DType, widened
from minidl.ir.spec import Spec
from minidl.ops.control.cond_op import cond_tensors
from minidl.ops.control.kept import call_watched
from minidl.ops.control.scan_op import Tensors, scan_tensors
from minidl.support import tree
from minidl.support.arguments import flag, integer
from minidl.support.errors import ArgumentError, DTypeError, ShapeError


class _Nested:
    """A nested structure of tensors, arrays, numbers and None, taken apart."""

    def __init__(self, value: Any, what: str) -> None:
        leaves, structure = tree.flatten(value)
        for leaf in leaves:
            if not (leaf is None or isinstance(leaf, (Tensor, np.ndarray, *NUMBERS))):
                raise DTypeError(f"{what} holds tensors, arrays, numbers or None, but got {type(leaf).__name__}.")
        self.structure, self._present = structure, [leaf is not None for leaf in leaves]
        self.leaves = [leaf for leaf in leaves if leaf is not None]

    def filled(self, leaves: Sequence[Any]) -> Any:
        """Return the same structure with other leaves."""
        given = iter(leaves)
        return self.structure.unflatten([next(given) if present else None for present in self._present])

    def like(self, other: _Nested, message: str) -> list[Any]:
        """Return the leaves in another's order, which differs where a dict has its keys in another."""
        try:
            leaves = other.structure.flatten_up_to(self.filled(self.leaves))
        except ValueError:
            leaves = []
        fits = [leaf is not None for leaf in leaves] == other._present and len(self._present) == len(leaves)
        if not fits or any(not tree.flatten(leaf)[1].is_leaf() for leaf in leaves):
            raise ShapeError(message.format(other, self))
        return [leaf for leaf in leaves if leaf is not None]

    def __str__(self) -> str:
        return str(self.filled([str(_spec(leaf)) for leaf in self.leaves])).replace("'", "")


def _spec(leaf: Any) -> Spec:
    """Return the shape and the type that a leaf has as a tensor."""
    if isinstance(leaf, Tensor):
        return Spec(leaf.shape, FLOAT32 if leaf._is_python_number and leaf.dtype in FLOATS else leaf.dtype)
    return Spec(np.shape(leaf), conversion.as_array(leaf).dtype)


def _operand(leaf: Any, dtype: DType | None = None) -> Operand:
    if not isinstance(leaf, Tensor):
        return conversion.as_array(leaf, dtype)
    if dtype is not None:
        return Tensor.astype(leaf, dtype)
    return conversion.placed(leaf, None, None) if leaf._number else leaf


def _tensor(leaf: Any, dtype: DType | None = None) -> Tensor:
    return conversion.placed(_operand(leaf, dtype), None, None)


def _follows(leaf: Any, dtype: DType) -> bool:
    """Whether a leaf takes a type that it meets, as a Python number or an array of floats does beside a tensor."""
    own = _spec(leaf).dtype
    if isinstance(leaf, Tensor) and leaf._device is not None:
        return own in FLOATS and dtype == widened(own)  # A `precision` setting decides which of the two a result has.
    is_number = leaf._is_python_number if isinstance(leaf, Tensor) else not isinstance(leaf, np.ndarray | np.generic)
    return (dtype in FLOATS and (is_number or own in FLOATS)) or (is_number and own.kind == dtype.kind)


def _carry_type(first: Any, old: DType, new: Any) -> DType | None:
    """Return the type for a part of the carry, or None if it has none. Only `first`, if given, can change its own."""
    dtype = _spec(new).dtype
    is_narrower = dtype in FLOATS and widened(dtype) == old
    if dtype == old or is_narrower or (not isinstance(new, Tensor) and _follows(new, old)):
        return old
    if first is not None and _follows(first, dtype):
        return dtype
    return old if _follows(new, old) else None


def _require_function(name: str, function: Any) -> None:
    if not callable(function):
        raise ArgumentError(f"{name} must be a function, but got {type(function).__name__}.")


def _runs_in_python() -> bool:
    """Whether to call the functions at each step, as the settings for debugging and an export ask."""
    settings, trace = current_scope().settings, tracing.get()
    return trace.unrolls if trace is not None else settings.debug_nans or not settings.compile


class _Retyped(Exception):
    """The first carry must take the types that are this exception's argument."""


def _length_of(sequences: Sequence[Operand], length: int | None) -> int:
    if any(not x.shape for x in sequences):
        raise ShapeError("each part of xs needs a first axis to loop over, but one is a number. Stack them first.")
    lengths = {x.shape[0] for x in sequences} | (set() if length is None else {integer("length", length, least=0)})
    if not lengths:
        raise ArgumentError("md.scan needs xs, or else length=, to know how many steps to take.")
    if len(lengths) > 1:
        raise ShapeError(f"all parts of xs, and length, must agree on the first axis, but got {sorted(lengths)}.")
    return lengths.pop()


def _in_python(step: Any, carries: Sequence[Any], sequences: Sequence[Any], length: int, reverse: bool) -> Any:
    """Return what `scan_tensors` does, by a Python loop."""
    results = {}
    for n in range(length)[:: -1 if reverse else 1]:
        carries, results[n] = step(carries, [x[n, ...] for x in sequences])
    by_result = zip(*(results[n] for n in range(length)), strict=True)
    return carries, [shapes.concatenate([y[None] for y in ys]) for ys in by_result]


def scan(
    f: Callable[[Any, Any], tuple[Any, Any]],
    carry: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """Loop over the first axis of `xs`: `f(carry, x)` gives `(carry, y)`. Returns the last carry and the stacked `y`.

    The carry, `xs` and `y` may be nested in tuples, lists and dicts, and may be None. The carry keeps its structure,
    shapes and types. Without `xs`, `length` is the number of steps. `reverse` goes from the last row to the first, and
    `y[n]` still belongs to `xs[n]`.

    `f` is traced, so its Python runs once and cannot read values. It may use any tensors and layers, draw random
    numbers, which differ at each step, and assign to Variables. Neither a compiled function's size nor the time to
    compile it grows with the length. The result can be differentiated to any order.
    """
    _require_function("md.scan's f", f)
    first, rows, reverse = _Nested(carry, "md.scan's carry"), _Nested(xs, "md.scan's xs"), flag("reverse", reverse)
    sequences = list(map(_operand, rows.leaves))
    count, results = _length_of(sequences, length), list[_Nested]()
    message = "md.scan's f must return a carry like the one that it gets, {}, but returned {}."

    def step(carries: Tensors, parts: Tensors, may_retype: bool) -> tuple[Tensors, Tensors]:
        returned = call_watched(f, first.filled(carries), rows.filled(parts))
        if not (isinstance(returned, tuple | list) and len(returned) == 2):
            raise ArgumentError(
                f"md.scan's f must return a pair (carry, y), but returned {type(returned).__name__}. "
                "If it has no y, return (carry, None)."
            )
        new = _Nested(returned[0], "md.scan's carry")
        results.append(_Nested(returned[1], "md.scan's y"))
        leaves = new.like(first, message)
        if [_spec(leaf).shape for leaf in leaves] != [old.shape for old in carries]:
            raise ShapeError(message.format(first, new))
        triples = zip(first.leaves, carries, leaves, strict=True)
        dtypes = [_carry_type(given if may_retype else None, old.dtype, leaf) for given, old, leaf in triples]
        if any(dtype is None for dtype in dtypes):
            raise DTypeError(message.format(first, new))
        if dtypes != [old.dtype for old in carries]:
            raise _Retyped(dtypes)
        return list(map(_tensor, leaves, dtypes)), list(map(_tensor, results[-1].leaves))

    loop = _in_python if count and _runs_in_python() else scan_tensors
    dtypes = [None] * len(first.leaves)
    for attempts_left in range(len(dtypes), -1, -1):  # One part's new type may change another's.
        carries = list(map(_operand, first.leaves, dtypes))
        try:
            last, ys = loop(functools.partial(step, may_retype=attempts_left > 0), carries, sequences, count, reverse)
            break
        except _Retyped as retyped:
            (dtypes,) = retyped.args
    return first.filled(last), results[-1].filled(ys)


def cond(predicate: Any, if_true: Callable[..., Any], if_false: Callable[..., Any], *operands: Any) -> Any:
    """`if_true(*operands)` if the predicate, a single value, is not 0, and `if_false(*operands)` otherwise.

    Both functions are traced, and must return the same structure, shapes and types. They may use any tensors and
    layers, draw random numbers and assign to Variables. The one that is not chosen has no effect on any result or
    gradient, even if it would give NaN. To choose element by element, use `ops.where`.
    """
    _require_function("md.cond's if_true", if_true)
    _require_function("md.cond's if_false", if_false)
    if not isinstance(predicate, (Tensor, np.ndarray, *NUMBERS)):
        raise DTypeError(f"md.cond's predicate is a bool or a tensor of one, but got {type(predicate).__name__}.")
    if _spec(predicate).size != 1:
        raise ShapeError(
            f"md.cond's predicate is one value, but has shape {_spec(predicate).shape}. "
            "To choose element by element, use ops.where."
        )
    if tracing.get() is None and _runs_in_python():
        return (if_true if predicate else if_false)(*operands)
    test = _operand(predicate)
    test = shapes.reshape(test.astype(BOOL), ()) if isinstance(test, Tensor) else test.astype(BOOL).reshape(())
    nests, leaves = list[_Nested](), list[list[Any]]()
    message = "md.cond's functions must return the same structure, shapes and types, but returned {} and {}."

    def branch(function: Callable[..., Any]) -> list[Tensor]:
        nests.append(_Nested(call_watched(function, *operands), "the result of md.cond"))
        leaves.append(nests[-1].like(nests[0], message))
        return list(map(_tensor, leaves[-1]))

    def reconcile(first: Sequence[Spec], second: Sequence[Spec]) -> Sequence[Spec]:
        specs = []
        for a, b, leaf_a, leaf_b in zip(first, second, *leaves, strict=True):
            if a.shape != b.shape:
                raise ShapeError(message.format(*nests))
            if not (a.dtype == b.dtype or _follows(leaf_a, b.dtype) or _follows(leaf_b, a.dtype)):
                raise DTypeError(message.format(*nests))
            specs.append(b if _follows(leaf_a, b.dtype) else a)
        return specs

    if _runs_in_python():
        pairs = list(zip(branch(if_true), branch(if_false), strict=True))
        reconcile(*([pair[n]._spec for pair in pairs] for n in (0, 1)))
        return nests[0].filled([compute(expr.where, test, a, b, masks=True) for a, b in pairs])
    results = cond_tensors(test, functools.partial(branch, if_true), functools.partial(branch, if_false), reconcile)
    return nests[0].filled(results)
