"""Groups of ops that ONNX has one operator for. Writing that is optional, but it is what other tools expect."""

import math
from typing import Any

from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32
from minidl.layers import BatchNorm
from minidl.onnx import translation
from minidl.onnx.tracing import Term
from minidl.onnx.writer import Writer
from minidl.ops.resampling import Linear, Nearest, Neighbours

_RELU6 = "where(less_equal({0}, 0.0), 0.0, where(less_equal(6.0, {0}), 6.0, {0}))"
_HARD_SWISH = f"multiply(multiply(x0, {_RELU6.format('add(x0, 3.0)')}), {expr.const(1 / 6, FLOAT32)})"


def _number(term: Term) -> float | None:
    """The value of a scalar that is the same at every batch size."""
    fixed = term.kind == "Fill" and not term.shape and len(set(term.ops)) == 1
    return expr.constant_value(term.op.constant) if fixed else None


def _per_channel(term: Term, x: Term) -> Term | None:
    """The vector that a term spreads over the channels of `x`."""
    fits = term.kind == "Reshape" and all(spec.shape == (1, x.shape[1], *[1] * len(x.shape[2:])) for spec in term.specs)
    return term.args[0] if fits and len(term.args[0].shape) == 1 else None


def _resizing(term: Term) -> tuple[str, str] | None:
    """The mode and the coordinates with which Resize, given sizes, is this term."""
    if term.kind != "Resample" or term.op.axis < 2 or len(term.shape) != 4 or len(set(term.ops)) > 1:
        return None
    stencil = term.op.stencil
    inputs, outputs = stencil.inputs, stencil.outputs
    if stencil == Nearest(inputs, outputs, inputs / outputs) and outputs % inputs == 0:  # which no rounding can upset
        return "nearest", "asymmetric"
    if stencil == Linear(inputs, outputs, inputs / outputs, (inputs / outputs - 1) / 2):
        return "linear", "half_pixel"
    corners = Linear(inputs, outputs, (inputs - 1) / max(outputs - 1, 1), 0)
    return ("linear", "align_corners") if stencil == corners else None


def _resize(term: Term, way: tuple[str, str], w: Writer) -> str:
    x = term.args[0]
    x = x.args[0] if _resizing(x) == way and x.op.axis != term.op.axis else x
    settings: dict[str, Any] = {"mode": way[0], "coordinate_transformation_mode": way[1], "nearest_mode": "floor"}
    scales = [new / old for new, old in zip(term.shape, x.shape, strict=True)]
    if all(scale.is_integer() for scale in scales):
        return w.node("Resize", w[x], "", w.constant(scales, FLOAT32), **settings)
    return w.node("Resize", w[x], "", "", w.shape(term), **settings)


def _normalisation(term: Term, w: Writer) -> str | None:
    match term:
        case Term(
            "add(multiply(subtract(x0, x1), x2), x3)",
            [x, mean, Term("divide(x0, sqrt(add(x1, x2)))", [weight, variance, eps]), bias],
        ) if len(x.shape) > 1 and x.specs == term.specs and (epsilon := _number(eps)) is not None:
            vectors = [w[vector] for each in (weight, bias, mean, variance) if (vector := _per_channel(each, x))]
            momentum = next((each.momentum for each in term.scope.layers if isinstance(each, BatchNorm)), 0.1)
            if len(vectors) == 4:
                return w.node("BatchNormalization", w[x], *vectors, epsilon=epsilon, momentum=1 - momentum)
        case Term(
            "add(multiply(multiply(subtract(x0, x1), x2), x3), x4)",
            [x, Term("Moments") as mean, Term("divide(1.0, sqrt(add(x0, x1)))", [variance, eps]), weight, bias],
        ) if mean.args == [x] and mean.siblings == [mean, variance] and (epsilon := _number(eps)) is not None:
            first = len(x.shape) - len(weight.shape)
            last_axes = 0 < first < len(x.shape) and mean.op.axes == tuple(range(first, len(x.shape)))
            if last_axes and weight.shape == bias.shape == x.shape[first:]:
                return w.node("LayerNormalization", w[x], w[weight], w[bias], axis=first, epsilon=epsilon)
        case Term(
            "multiply(x0, power(add(x4, multiply(x2, x1)), x3))",
            [x, Term("Resample", [Term("multiply(x0, x0)", [squared]), _]) as sums, *numbers],
        ) if x is squared and len(x.shape) == 4 and sums.op.axis == 1 and isinstance(sums.op.stencil, Neighbours):
            (a, b, k), size = map(_number, numbers), 2 * sums.op.stencil.before + 1
            if a and b and k and sums.op.stencil.before == sums.op.stencil.after:
                return w.node("LRN", w[x], size=size, alpha=a * size, beta=-b, bias=k)
    return None


def _softmax(term: Term, w: Writer) -> str | None:
    match term:
        case Term("divide(x0, x1)", [Term("exp(x0)", [shifted]) as powers, Term("Reduce", [summed]) as total]):
            op_type = "Softmax" if summed is powers else None
        case Term("subtract(x0, x1)", [shifted, Term("log(x0)", [Term("Reduce", [summed]) as total])]):
            op_type = "LogSoftmax" if (summed.kind, summed.args) == ("exp(x0)", [shifted]) else None
        case _:
            return None
    match shifted:
        case Term("subtract(x0, x1)", [x, Term("Reduce", [same]) as top]) if op_type and x is same:
            if total.op.kind == "sum" and total.op.axes == top.op.axes and len(top.op.axes) == 1 and x.dtype == FLOAT32:
                return w.node(op_type, w[x], axis=top.op.axes[0])
    return None


def recognised(term: Term, w: Writer) -> str | None:
    if any(each.dtype != FLOAT32 for each in (term, *term.args)):
        return None
    match term:
        case Term("add(x0, x1)", [Term("ConvForward" | "ConvBackwardData" | "Matmul") as y, bias]):
            if (vector := _per_channel(bias, y)) and len(y.shape) != 3:
                return (translation.product if y.kind == "Matmul" else translation.convolution)(y.op, y, w, w[vector])
        case Term("divide(x0, x1)", [Term("Reduce", [x]) as total, count]) if x.dtype == FLOAT32:
            axes = total.op.axes
            if total.op.kind == "sum" and {_number(count)} == {math.prod(s.shape[n] for n in axes) for s in x.specs}:
                if axes and axes == tuple(range(2, len(x.shape))):
                    return w.node("GlobalAveragePool", w[x])
                return translation.reduced("ReduceMean", w[x], axes, w)
        case Term("where(less(0.0, x0), x0, multiply(x0, x1))", [x, slope]) if x.specs == term.specs:
            alpha = _number(slope)
            return w.node("PRelu", w[x], w[slope]) if alpha is None else w.node("LeakyRelu", w[x], alpha=alpha)
        case Term(kind, [x]) if kind == _RELU6.format("x0"):
            return w.node("Clip", w[x], w.constant(0, FLOAT32), w.constant(6, FLOAT32))
        case Term(kind, [x]) if kind == _HARD_SWISH:
            return w.node("HardSwish", w[x])
        case Term("Resample") if way := _resizing(term):
            return _resize(term, way, w)
    return _normalisation(term, w) or _softmax(term, w)
