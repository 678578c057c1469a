"""ONNX's floats of under 16 bits and integers of under 8. Tensors hold their values in float32, int8 or uint8."""

import math
from collections.abc import Iterator
from typing import Any

import ml_dtypes
import numpy as np
import onnx

from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOAT32, FLOAT64, INT64, DType
from minidl.ir.expr import Expr, call, where
from minidl.ops.pointwise import nearest_whole

_NAMED = onnx.TensorProto.DataType.items()
NARROW: dict[int, DType] = {
    number: onnx.helper.tensor_dtype_to_np_dtype(number)
    for name, number in _NAMED
    if name.startswith(("FLOAT8", "FLOAT4")) or name in ("INT4", "UINT4", "INT2", "UINT2")
}
_LEAVE_NARROW_TYPES = ("Cast", "CastLike", "DequantizeLinear", "Shape", "Size", "IsNaN", "IsInf")


def limits_of(dtype: DType) -> Any:
    """Return the `finfo` or the `iinfo` of any type."""
    return (ml_dtypes.finfo if "float" in dtype.name else ml_dtypes.iinfo)(dtype)


def held_in(dtype: DType) -> DType:
    """Return the type of the tensors that hold a narrow type's values."""
    return FLOAT32 if "float" in dtype.name else np.dtype("int8" if limits_of(dtype).min else "uint8")


def _nearest_float(x: Expr, dtype: DType, saturate: bool) -> Expr:
    limits = limits_of(dtype)
    exponent = call("maximum", call("floor", call("log2", call("abs", x))), limits.minexp)
    unit = call("power", 2.0, call("minimum", exponent, limits.maxexp) - limits.nmant)
    y, largest = nearest_whole(x / unit) * unit, float(limits.max)
    beyond = largest if saturate else float(np.float32(math.inf).astype(dtype))  # The type's infinity, if it has one.
    y = where(y > largest, beyond, where(y < -largest, -beyond, y))
    return where(x.equals(x), y, float(np.float32(math.nan).astype(dtype)))


def _power_of_two(x: Expr, saturate: bool, round_mode: str) -> Expr:
    size = call("abs", x)
    below = call("power", 2.0, call("floor", call("log2", size)))
    rises = {"up": size > below, "nearest": size >= below * 1.5}.get(round_mode)
    y = call("maximum", below if rises is None else where(rises, below * 2, below), 2.0**-127)
    return where(y > 2.0**127, 2.0**127 if saturate else math.nan, y)


def narrowed(x: Tensor, dtype: DType, saturate: bool = True, round_mode: str = "up") -> Tensor:
    """Return the values that a cast to a narrow type gives. Integers wrap round, as wider ones do."""
    limits = limits_of(dtype)

    def formula(x: Expr) -> Expr:
        if "float" not in dtype.name:
            return call("remainder", x.cast(INT64) - limits.min, 2**limits.bits) + int(limits.min)
        if not limits.nmant:
            return _power_of_two(x.cast(FLOAT64), saturate, round_mode)
        return _nearest_float(x.cast(FLOAT64), dtype, saturate)

    return compute(formula, x, dtype=held_in(dtype))


def _graphs(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (each for node in graph.node for each in node.attribute if each.type == each.GRAPH):
        yield from _graphs(attribute.g)


def narrow_values(graph: onnx.GraphProto) -> dict[str, int]:
    """Return the type of each value that has a narrow one. Its tensor does not tell, but some operators must know."""
    found: dict[str, int] = {}
    for each in _graphs(graph):
        found |= {value.name: value.type.tensor_type.elem_type for value in each.input}
        found |= {tensor.name: tensor.data_type for tensor in each.initializer}
        for node in each.node:
            stated = [a.t.data_type or a.i for a in node.attribute if a.name in ("to", "output_dtype", "value")]
            if node.op_type in ("CastLike", "QuantizeLinear"):
                source = node.input[1 if node.op_type == "CastLike" else 2 :]
            else:
                source = [] if node.op_type in _LEAVE_NARROW_TYPES else node.input[:1]
            number = next(filter(None, (*stated, *map(found.get, source))), 0)
            found |= dict.fromkeys(node.output, number)
    return {name: number for name, number in found.items() if number in NARROW}
