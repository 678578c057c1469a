"""Casts, and values stored as few bits with a scale. They are computed in the usual types, and so gain no speed."""

from minidl import ops
from minidl.core import shapes
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOATS, INT32, UINT8, widened
from minidl.onnx.narrow_types import NARROW, held_in, limits_of, narrowed
from minidl.onnx.operators.table import Operand, among, operator
from minidl.onnx.reading import TYPES
from minidl.support.arguments import axis_number

_ROUND_MODES = among("up", "down", "nearest")


@operator("Cast", to=TYPES.__contains__, round_mode=_ROUND_MODES)
def _cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return narrowed(x, NARROW[to], bool(saturate), round_mode) if to in NARROW else x.astype(TYPES[to])


@operator("CastLike", round_mode=_ROUND_MODES)
def _cast_like(
    x: Operand, like: Operand, *, narrow_types: list[int], saturate: int = 1, round_mode: str = "up"
) -> Operand:
    if not narrow_types[1]:
        return x.astype(like.dtype)
    return _cast(ops.asarray(x, like=like), to=narrow_types[1], saturate=saturate, round_mode=round_mode)


def _spread(values: Tensor, x: Tensor, axis: int, block_size: int) -> Tensor:
    """Return each element's scale or zero, from one for all, for each place along an axis, or for each block."""
    if values.size == 1:
        return values.reshape(())
    axis = axis_number(axis, x.ndim)
    if block_size:
        return ops.take(values, shapes.positions(x, axis).reshape(-1) // block_size, axis)
    return values.reshape(-1, *(1,) * (x.ndim - axis - 1))


@operator("QuantizeLinear", output_dtype=TYPES.__contains__, precision=TYPES.__contains__)
def _quantise(
    x: Tensor,
    scale: Tensor,
    zero: Tensor | None = None,
    *,
    narrow_types: list[int],
    axis: int = 1,
    block_size: int = 0,
    output_dtype: int = 0,
    saturate: int = 1,
    precision: int = 0,
) -> Tensor:
    number = output_dtype or (0 if zero is None else narrow_types[2])
    dtype = NARROW.get(number, TYPES.get(number, UINT8 if zero is None else zero.dtype))
    exact = TYPES.get(precision, scale.dtype if scale.dtype in FLOATS else widened(x.dtype))
    y = x.astype(exact) / _spread(scale, x, axis, block_size).astype(exact)
    y, offset = y.astype(widened(y.dtype)), 0 if zero is None else _spread(zero, x, axis, block_size)
    if "float" in dtype.name:
        return narrowed(y + offset, dtype, bool(saturate))
    whole = ops.clip(ops.round(y) + offset, limits_of(dtype).min, limits_of(dtype).max)
    return whole.astype(held_in(dtype) if number in NARROW else dtype)


@operator("DequantizeLinear", output_dtype=TYPES.__contains__)
def _dequantise(
    x: Tensor, scale: Tensor, zero: Tensor | None = None, *, axis: int = 1, block_size: int = 0, output_dtype: int = 0
) -> Tensor:
    steps = x.astype(widened(scale.dtype)) - (0 if zero is None else _spread(zero, x, axis, block_size))
    return (steps * _spread(scale, x, axis, block_size)).astype(TYPES.get(output_dtype, scale.dtype))


@operator("DynamicQuantizeLinear", outputs=3)
def _quantise_to_fit(x: Tensor) -> tuple[Tensor, ...]:
    low, high = ops.minimum(x.min(), 0), ops.maximum(x.max(), 0)
    scale = ops.where(high == low, 1, (high - low) / 255)
    zero = ops.round(ops.clip(-low / scale, 0, 255)).astype(UINT8)
    return _quantise(x, scale, zero, narrow_types=[0] * 3), scale, zero


@operator("MatMulInteger")
def _integer_product(a: Tensor, b: Tensor, a_zero: Tensor | None = None, b_zero: Tensor | None = None) -> Tensor:
    a_zero = a_zero[:, None] if a_zero is not None and a_zero.ndim == 1 else a_zero  # It has one for each row.
    return ops.matmul(*(x.astype(INT32) - (0 if zero is None else zero) for x, zero in ((a, a_zero), (b, b_zero))))
