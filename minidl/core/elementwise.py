"""The elementwise op: any scalar expression over operands that broadcast."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from types import FunctionType
from typing import Any, NamedTuple, Self

import numpy as np

from minidl.core import conversion, shapes
from minidl.core.dispatch import apply, common_device
from minidl.core.op import Call, Gradients, Op
from minidl.core.tensor import NUMBERS, Tensor
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, FLOAT32, FLOATS, INT32, INT64, UINT8, DType, promoted, widened
from minidl.ir.expr import Expr
from minidl.ir.layout import Order
from minidl.ir.spec import Shape, Spec, broadcast
from minidl.support.errors import DTypeError

_COMPARISONS = ("equal", "not_equal", "less", "less_equal")


@dataclass(frozen=True)
class Elementwise(Op):
    """A formula over operands that broadcast. The result lies in `order` or, without one, like the largest operand."""

    family = "elementwise"
    takes_views = True
    formula: Expr
    dtype: DType
    masks: bool = field(default=False, compare=False, repr=False)  # Only the tape reads it: see `compute`.
    order: Order | None = None

    @classmethod
    @functools.lru_cache(maxsize=1024)
    def copying(cls, source: DType, target: DType, order: Order | None = None) -> Elementwise:
        """Return the op that copies its operand into a dense tensor, perhaps of another type or order."""
        return cls(expr.arg(0, source).cast(widened(target)), target, order=order)

    @property
    def name(self) -> str:
        return {"arg": "copy"}.get(self.formula.op, self.formula.op)

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        shape = broadcast(*[spec.shape for spec in inputs])
        if self.order is None:
            return (Spec.like(shape, self.dtype, *inputs),)
        return (Spec.dense(shape, self.dtype, self.order),)

    def writing_in(self, order: Order) -> Self:
        return replace(self, order=order)

    def reads_in_step(self, position: int, *inputs: Spec) -> bool:
        x, (y,) = inputs[position], self.infer(*inputs)
        return x.shape == y.shape and x.layout == y.layout

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return _read_by_gradients(self.formula, len(inputs))

    @property
    def output_serves_as_input(self) -> bool:
        return self.formula.op == "relu" and self.formula.args[0] is expr.arg(0, self.dtype)

    def copies(self, *inputs: Spec) -> Sequence[int]:
        x = expr.arg(0, inputs[0].dtype)
        return (0,) if self.formula is x.cast(widened(self.dtype)) else ()

    def drops_infinities(self) -> bool:
        if self.formula.op == "where":  # As in `clip`, it may choose between the two values that it compares.
            condition, *branches = self.formula.args
            return condition.op == "less" and set(condition.args) == set(branches)
        return self.formula.op in ("maximum", "minimum")

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return later or self.masks

    def fuses_gradient(self, call: Call) -> bool:
        if len(call.specs) == 1 or self.formula.op in ("add", "subtract"):
            return False
        needed = [spec.shape for spec, is_needed in zip(call.specs, call.needs_grad, strict=True) if is_needed]
        return needed != [broadcast(*[spec.shape for spec in call.specs])]

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        (gradient,), found = outputs, list[Tensor | None]([None]) * len(call.specs)
        available = {**call.saved, len(call.specs): gradient}
        for position, op, used, dtype in _gradient_ops(self.formula, call.specs, gradient._spec.shape):
            if not call.needs_grad[position]:
                continue
            if len(call.specs) not in used:  # It passes only through steps such as `floor`.
                found[position] = shapes.zeros(call.specs[position], gradient)
            elif op is not None:
                (found[position],) = apply(op, *map(available.__getitem__, used))
            else:
                found[position] = available[used[0]] if dtype is None else available[used[0]].astype(dtype)
        return found


@functools.lru_cache(maxsize=4096)
def _read_by_gradients(formula: Expr, count: int) -> tuple[int, ...]:
    """Return the positions of the operands that a formula's gradients read."""
    rules = expr.gradients(formula, count).values()
    return tuple(sorted({position for rule in rules for position in expr.compact(rule)[1]} - {count}))


class _GradientOp(NamedTuple):
    """How to get the gradient of one operand."""

    position: int
    op: Elementwise | None  # There is none if the gradient is just one of the tensors that are `used`.
    used: Sequence[int]  # The positions of the op's inputs among the operands, and then the output's gradient.
    dtype: DType | None  # A gradient that has yet to be summed keeps the type that it has.


@functools.lru_cache(maxsize=4096)
def _gradient_ops(formula: Expr, specs: tuple[Spec, ...], shape: Shape) -> list[_GradientOp]:
    found = []
    for position, rule in expr.gradients(formula, len(specs)).items():
        (compacted, used), dtype = expr.compact(rule), specs[position].dtype
        summed = specs[position].shape != shape
        op = None if compacted.op == "arg" else Elementwise(compacted, widened(dtype) if summed else dtype)
        found.append(_GradientOp(position, op, used, None if summed else dtype))
    return found


def _number_dtype(number: Any, dtype: DType | None) -> DType:
    """What a Python number makes of `dtype`: nothing, unless it is of a higher kind or does not fit."""
    if isinstance(number, Tensor):
        kind = "f" if number.dtype in FLOATS else number.dtype.kind
    else:
        kind = "b" if isinstance(number, bool | np.bool_) else "i" if isinstance(number, int | np.integer) else "f"
    if dtype in FLOATS or kind == "b":
        return BOOL if dtype is None else dtype
    if kind == "f":
        return FLOAT32
    for candidate in (dtype, INT64):
        if candidate is not None and candidate != BOOL:
            bounds = np.iinfo(candidate)
            if isinstance(number, Tensor) or bounds.min <= number <= bounds.max:
                return candidate
    raise DTypeError(f"the integer {number} does not fit in 64 bits. Write it as a float.")


def is_number(value: Any) -> bool:
    return value._number if isinstance(value, Tensor) else isinstance(value, NUMBERS)


def compute(formula: Callable[..., Expr], *values: Any, dtype: DType | None = None, masks: bool = False) -> Tensor:
    """Apply a formula over expressions to tensors, arrays and numbers, as one op.

    `masks` declares that the formula drops values that may be NaN, which backward must then keep out of its products.
    """
    inputs, kinds = _as_usual_inputs(values) or _as_inputs(values)
    # A lambda is a new object at each call. One that captures nothing is known by its code, and so is asked only once.
    if type(formula) is FunctionType and not (formula.__closure__ or formula.__defaults__):
        _formulas.setdefault(id(formula.__code__), formula)
        return apply(_op_for_code(id(formula.__code__), kinds, dtype, masks), *inputs)[0]
    return apply(_op_for(formula, kinds, dtype, masks), *inputs)[0]


Kinds = tuple[tuple[DType, DType | None], ...]  # Each input's type and, for a number, the type that it is given.
_formulas: dict[int, Callable[..., Expr]] = {}  # By the identity of their code.


def _as_inputs(values: Sequence[Any]) -> tuple[Sequence[Tensor], Kinds]:
    """Return the values as an op's inputs, with all that its formula depends on."""
    numeric = [is_number(value) for value in values]
    arrays = conversion.operands(*[value for value, number in zip(values, numeric, strict=True) if not number])
    common = promoted(array.dtype for array in arrays) if arrays else None
    for value, number in zip(values, numeric, strict=True):
        if number:
            common = _number_dtype(value, common)
    assert common is not None
    device, remaining = common_device(arrays), iter(arrays)
    inputs, kinds = [], []
    for value, number in zip(values, numeric, strict=True):
        if not number:
            value = next(remaining)
        elif not isinstance(value, Tensor):
            value = conversion.scalar(value, widened(common), device)
        inputs.append(value)
        kinds.append((value.dtype, common if number else None))
    return inputs, tuple(kinds)


def _as_usual_inputs(values: Sequence[Any]) -> tuple[Sequence[Tensor], Kinds] | None:
    """Return what `_as_inputs` does, sooner, for tensors on a device, with Python's numbers if of one float type."""
    kinds: list[Any] = []
    first = None
    for x in values:
        if isinstance(x, Tensor) and x._device is not None and not x._number:
            kinds.append(kind := (x._spec.dtype, None))
            first, device = first or kind, x._device
        elif type(x) is float or type(x) is int:
            kinds.append(None)
        else:
            return None
    if None not in kinds:
        return values, tuple(kinds)
    if first is None or first[0] not in FLOATS or len(set(kinds)) > 2:
        return None
    wide, inputs = widened(first[0]), list(values)
    for position, kind in enumerate(kinds):
        if kind is None:
            inputs[position], kinds[position] = conversion.scalar(values[position], wide, device), (wide, first[0])
    return inputs, tuple(kinds)


def _op_for(formula: Callable[..., Expr], kinds: Kinds, dtype: DType | None = None, masks: bool = False) -> Elementwise:
    terms, common = [], None
    for position, (own, given) in enumerate(kinds):
        term = expr.arg(position, own)
        terms.append(term if given is None else term.cast(widened(given)))
        common = common if given is None else given
    common = promoted(own for own, _ in kinds) if common is None else common
    result = formula(*terms)
    if dtype is None:
        dtype = common if result.dtype in FLOATS and common in FLOATS else result.dtype
    return Elementwise(result.cast(widened(dtype)), dtype, masks)


@functools.lru_cache(maxsize=4096)
def _op_for_code(code: int, kinds: Kinds, dtype: DType | None, masks: bool) -> Elementwise:
    return _op_for(_formulas[code], kinds, dtype, masks)


def beyond_a_byte(term: Expr) -> Expr:
    """Return pixels widened for a Python integer, so that `image - 128` does not wrap round."""
    return term.cast(INT32) if term.dtype == UINT8 else term


def primitive(name: str, *values: Any) -> Tensor:
    """Return one of `expr.PRIMITIVES`, or "not_equal", applied to tensors, arrays and numbers."""
    inputs, kinds = _as_usual_inputs(values) or _as_inputs(values)
    return apply(_primitive_op(name, kinds), *inputs)[0]


@functools.lru_cache(maxsize=4096)
def _primitive_op(name: str, kinds: Kinds) -> Elementwise:
    """Return a primitive's op. Beside a Python number some operands are converted first."""

    def operand(term: Expr, given: DType | None) -> Expr:
        if name in ("add", "subtract", "multiply") and any(given is not None for _, given in kinds):
            return beyond_a_byte(term)
        # As in NumPy, 0.1 equals a 16-bit float that was made from it.
        return term.cast(given) if given is not None and name in _COMPARISONS else term

    def formula(*terms: Expr) -> Expr:
        operands = [operand(term, given) for term, (_, given) in zip(terms, kinds, strict=True)]
        return ~expr.call("equal", *operands) if name == "not_equal" else expr.call(name, *operands)

    return _op_for(formula, kinds)


def convert(x: Tensor, dtype: DType, order: Order | None = None) -> Tensor:
    """Return a dense copy in this type, by default with the axes in the same order."""
    return apply(Elementwise.copying(x.dtype, dtype, order), x)[0]
