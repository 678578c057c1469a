"""Casts, and values stored as few bits with a scale. They are computed in the usual types, and so gain no speed."""

from minidl import ops
from minidl.core import shapes
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOAT32, FLOAT64, FLOATS, INT32, UINT8, widened
from minidl.onnx.narrow_types import NARROW, held_in, limits_of, narrowed
from minidl.onnx.operators.images import AUTO_PAD, Sizes, convolution
from minidl.onnx.operators.table import Operand, among, operator
from minidl.onnx.reading import TYPES
from minidl.support.arguments import axis_number
from minidl.support.errors import DTypeError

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


def _requantised(sums: Tensor, factor: Tensor, zero: Tensor) -> Tensor:
    limits = limits_of(zero.dtype)
    return ops.clip(ops.round(sums.astype(FLOAT32) * factor) + zero, limits.min, limits.max).astype(zero.dtype)


@operator("QLinearMatMul")
def _quantised_product(
    a: Tensor,
    a_scale: Tensor,
    a_zero: Tensor,
    b: Tensor,
    b_scale: Tensor,
    b_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    *,
    narrow_types: list[int],
) -> Tensor:
    if any(narrow_types):
        raise DTypeError("it has floats of 8 bits, but minidl takes only integers here.")
    a_scale = a_scale[:, None] if a_scale.ndim == 1 and a_scale.size > 1 else a_scale
    return _requantised(_integer_product(a, b, a_zero, b_zero), a_scale.astype(FLOAT32) * b_scale / scale, zero)


@operator("ConvInteger", auto_pad=AUTO_PAD)
def _integer_convolution(
    x: Tensor,
    weight: Tensor,
    x_zero: Tensor | None = None,
    weight_zero: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
) -> Tensor:
    x, weight = (  # Float64 holds the sums exactly.
        each.astype(FLOAT64) - (0 if zero is None else _spread(zero, each, 0, 0))
        for each, zero in ((x, x_zero), (weight, weight_zero))
    )
    y = convolution(x, weight, auto_pad=auto_pad, group=group, strides=strides, dilations=dilations, pads=pads)
    return ops.round(y).astype(INT32)


@operator("QLinearConv", auto_pad=AUTO_PAD)
def _quantised_convolution(
    x: Tensor,
    x_scale: Tensor,
    x_zero: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    weight_zero: Tensor,
    scale: Tensor,
    zero: Tensor,
    bias: Tensor | None = None,
    *,
    auto_pad: str,
    group: int,
    kernel_shape: Sizes = (),
    strides: Sizes = (),
    dilations: Sizes = (),
    pads: Sizes = (),
) -> Tensor:
    sums = _integer_convolution(
        x, weight, x_zero, weight_zero, auto_pad=auto_pad, group=group, strides=strides, dilations=dilations, pads=pads
    )
    sums = sums if bias is None else sums + _spread(bias, sums, 1, 0)
    return _requantised(sums, x_scale * _spread(weight_scale, sums, 1, 0) / scale, zero)
