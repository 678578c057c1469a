"""Each of minidl's primitive ops in ONNX's operators."""

import functools
from typing import Any

import numpy as np

from minidl.core.elementwise import Elementwise
from minidl.core.fill import Arange, Fill
from minidl.core.movement import Broadcast, Concatenate, Reshape, Slice, Stored, Transpose, Unslice
from minidl.core.reductions import Moments, Reduce
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOATS, INT64, widened
from minidl.onnx.exporter.formulas import write_formula
from minidl.onnx.exporter.tracing import Term, batch_dependent
from minidl.onnx.exporter.writer import Writer
from minidl.ops.convolution import ConvBackwardData, ConvForward, Convolve
from minidl.ops.cumulative import Cumulative
from minidl.ops.gathering import Gather, Scatter
from minidl.ops.pooling import AveragePool, MaxPool, Pool
from minidl.ops.products import Matmul
from minidl.ops.random import Uniform
from minidl.ops.resampling import Interpolated, Nearest, Resample, band_of
from minidl.ops.sorting import Argsort
from minidl.support.errors import TraceError

_REDUCTIONS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


@functools.singledispatch
def translate(op: Any, term: Term, w: Writer) -> str:
    """Write the nodes that compute a term, whose operands are written, and return its name."""
    raise TraceError(f"ONNX has no operator for {op.name}. Export a model that takes no gradients in its forward.")


@translate.register
def _elementwise(op: Elementwise, term: Term, w: Writer) -> str:
    return write_formula(op, term, w)


@translate.register
def _fill(op: Fill, term: Term, w: Writer) -> str:
    value = w.number([expr.constant_value(each.constant) for each in term.ops], op.dtype)
    return w.node("Expand", value, w.shape(term)) if op.shape else value


@translate.register
def _arange(op: Arange, term: Term, w: Writer) -> str:
    return w.node("Range", w.constant(0), w.number([each.count for each in term.ops]), w.constant(1))


@translate.register
def _uniform(op: Uniform, term: Term, w: Writer) -> str:
    return w.node("RandomUniformLike", w.node("Expand", w.constant(0, FLOAT32), w.shape(term)))


def reshaped(name: str, term: Term, w: Writer) -> str:
    """Write a Reshape to a term's shape, and return its name."""
    sizes = [set(each) for each in zip(*(spec.shape for spec in term.specs), strict=True)]
    if sum(len(each) > 1 for each in sizes) > 1:
        return w.node("Reshape", name, w.shape(term))
    return w.node("Reshape", name, w.constant([-1 if len(each) > 1 else each.pop() for each in sizes]))


@translate.register
def _reshape(op: Reshape | Stored, term: Term, w: Writer) -> str:
    return reshaped(w[term.args[0]], term, w)


@translate.register
def _transpose(op: Transpose, term: Term, w: Writer) -> str:
    return w.node("Transpose", w[term.args[0]], perm=op.axes) if len(op.axes) > 1 else w[term.args[0]]


@translate.register
def _broadcast(op: Broadcast, term: Term, w: Writer) -> str:
    return w.node("Expand", w[term.args[0]], w.shape(term))


@translate.register
def _concatenate(op: Concatenate, term: Term, w: Writer) -> str:
    return w.node("Concat", *(w[arg] for arg in term.args), axis=op.axis)


@translate.register
def _slice(op: Slice, term: Term, w: Writer) -> str:
    (x,) = term.args
    traces = list(zip(term.ops, x.specs, strict=True))
    axes = [n for n in range(len(x.shape)) if any(each.ranges[n] != range(spec.shape[n]) for each, spec in traces)]
    if not axes:
        return w[x]
    starts = w.vector([[each.ranges[n].start for n in axes] for each in term.ops])
    ends = w.vector([[-(2**31) if (stop := each.ranges[n].stop) < 0 else stop for n in axes] for each in term.ops])
    steps = w.vector([[each.ranges[n].step for n in axes] for each in term.ops])
    return w.node("Slice", w[x], starts, ends, w.constant(axes), steps)


def _spread(op: Unslice, term: Term, w: Writer) -> str:
    """Write a slice with steps into zeros: along each axis, a zero is appended, and gathered for the gaps."""
    name = w[term.args[0]]
    for axis in range(len(op.shape)):
        traced = {(each.ranges[axis], each.shape[axis]) for each in term.ops}
        if all(taken == range(size) for taken, size in traced):
            continue
        if len(traced) > 1:
            raise batch_dependent("a slice with a step is set along an axis that grows with the batch")
        sources = np.full(op.shape[axis], len(op.ranges[axis]))
        sources[op.ranges[axis]] = range(len(op.ranges[axis]))
        padded = w.node("Pad", name, w.constant([0, 1]), "", w.constant([axis]))
        name = w.node("Gather", padded, w.constant(sources), axis=axis)
    return name


@translate.register
def _pad(op: Unslice, term: Term, w: Writer) -> str:
    if any(each.step != 1 for each in op.ranges):
        return _spread(op, term, w)
    pads = [
        [r.start for r in each.ranges] + [size - r.stop for size, r in zip(each.shape, each.ranges, strict=True)]
        for each in term.ops
    ]
    return w.node("Pad", w[term.args[0]], w.vector(pads))


def reduced(op_type: str, name: str, axes: tuple[int, ...], w: Writer) -> str:
    return w.node(op_type, name, w.constant(axes)) if axes else name


@translate.register
def _reduce(op: Reduce, term: Term, w: Writer) -> str:
    wide = widened(op.dtype) if op.dtype in FLOATS else INT64
    x = w.cast(w[term.args[0]], term.args[0].dtype, wide)
    return w.cast(reduced(f"Reduce{op.kind.title()}", x, op.axes, w), wide, op.dtype)


@translate.register
def _moments(op: Moments, term: Term, w: Writer) -> str:
    x = w.cast(w[term.args[0]], term.args[0].dtype, term.dtype)
    mean = reduced("ReduceMean", x, op.axes, w)
    if term is term.siblings[0]:
        return mean
    deviations = w.node("Sub", x, mean)
    return reduced("ReduceMean", w.node("Mul", deviations, deviations), op.axes, w)


@translate.register
def _product(op: Matmul, term: Term, w: Writer) -> str:
    return w.node("MatMul", *(w[arg] for arg in term.args))


@translate.register(ConvForward)
@translate.register(ConvBackwardData)
def convolution(op: Convolve, term: Term, w: Writer, *bias: str) -> str:
    (x, weight), (stride, padding, dilation, groups) = term.args, op.geometry
    settings = {"strides": stride, "dilations": dilation, "group": groups, "kernel_shape": weight.shape[2:]}
    settings["pads"] = [edge for edges in zip(*padding, strict=True) for edge in edges]
    if isinstance(op, ConvForward):
        return w.node("Conv", w[x], w[weight], *bias, **settings)
    axes = zip(term.shape[2:], x.shape[2:], weight.shape[2:], stride, padding, dilation, strict=True)
    extra = [size + sum(pads) - (n - 1) * s - (k - 1) * d - 1 for size, n, k, s, pads, d in axes]
    return w.node("ConvTranspose", w[x], w[weight], *bias, output_padding=extra, **settings)


@translate.register(MaxPool)
@translate.register(AveragePool)
def _pool(op: Pool, term: Term, w: Writer) -> str:
    """Write a pooling. Runtimes differ over `ceil_mode`, so it is written as padding that is not counted."""
    (x,), (kernel, stride, padding, _) = term.args, op.window
    axes = zip(x.shape[2:], term.shape[2:], kernel, stride, padding, strict=True)
    ends = tuple(max((count - 1) * s + k - size - pad, pad) for size, count, k, s, pad in axes)
    settings: dict[str, Any] = {"kernel_shape": kernel, "strides": stride, "pads": padding + ends}
    if not isinstance(op, AveragePool):
        return w.node("MaxPool", w[x], **settings)
    if op.count_include_pad and any(padding):
        if ends == padding:
            return w.node("AveragePool", w[x], **settings, count_include_pad=1)
        settings["pads"] = (0,) * len(padding) + tuple(end - pad for end, pad in zip(ends, padding, strict=True))
        return w.node("AveragePool", w.node("Pad", w[x], w.constant((0, 0, *padding) * 2)), **settings)
    return w.node("AveragePool", w[x], **settings)


def _resizing(term: Term) -> tuple[str, str] | None:
    """Return the mode and the coordinates with which Resize computes this term, if it can."""
    if not isinstance(term.op, Resample) or term.op.axis < 2 or len(term.shape) > 5 or len(set(term.ops)) > 1:
        return None
    stencil = term.op.stencil
    inputs, outputs = stencil.inputs, stencil.outputs
    if stencil == Nearest(inputs, outputs, inputs / outputs) and outputs % inputs == 0:  # No rounding can upset this.
        return "nearest", "asymmetric"
    if stencil == Interpolated(inputs, outputs, inputs / outputs, (inputs / outputs - 1) / 2):
        return "linear", "half_pixel"
    corners = Interpolated(inputs, outputs, (inputs - 1) / max(outputs - 1, 1), 0)
    return ("linear", "align_corners") if stencil == corners else None


def _resize(term: Term, way: tuple[str, str], w: Writer) -> str:
    x = term.args[0]
    axes = {term.op.axis}
    while _resizing(x) == way and x.op.axis not in axes:  # One operator resizes all the axes.
        axes.add(x.op.axis)
        x = x.args[0]
    settings: dict[str, Any] = {"mode": way[0], "coordinate_transformation_mode": way[1], "nearest_mode": "floor"}
    scales = [new / old for new, old in zip(term.shape, x.shape, strict=True)]
    if all(scale.is_integer() for scale in scales):
        return w.node("Resize", w[x], "", w.constant(scales, FLOAT32), **settings)
    return w.node("Resize", w[x], "", "", w.shape(term), **settings)


@translate.register
def _resample(op: Resample, term: Term, w: Writer) -> str:
    if term.dtype == FLOAT32 and (way := _resizing(term)):
        return _resize(term, way, w)
    if len(set(term.ops)) > 1:
        raise batch_dependent("an axis that grows with the batch is resized")
    x, band, wide = term.args[0], band_of(op.stencil), widened(term.dtype)
    first = band.first(np.arange(len(band.weights)))[:, None]
    cells = first + np.where(band.weights != 0, np.arange(band.taps), abs(band.weights).argmax(1)[:, None])
    if (np.count_nonzero(band.weights, 1) == 1).all() and (band.weights.sum(1) == 1).all():
        return w.node("Gather", w[x], w.constant(cells[:, 0]), axis=op.axis)
    taps = w.node("Gather", w.cast(w[x], x.dtype, wide), w.constant(cells.clip(0, x.shape[op.axis] - 1)), axis=op.axis)
    weights = w.constant(band.weights.reshape(band.weights.shape + (1,) * (len(x.shape) - op.axis - 1)), wide)
    sums = w.node("ReduceSum", w.node("Mul", taps, weights), w.constant([op.axis + 1]), keepdims=0)
    return w.cast(sums, wide, x.dtype)


def _counting(term: Term, axis: int, w: Writer) -> str:
    """Write 0, 1, 2 and so on along an axis of a term, with axes of size 1 after it."""
    counted = w.node("Range", w.constant(0), w.number([spec.shape[axis] for spec in term.specs]), w.constant(1))
    return w.node("Reshape", counted, w.constant([-1, *[1] * (len(term.shape) - axis - 1)]))


@translate.register
def _gather(op: Gather, term: Term, w: Writer) -> str:
    (x, *indices), first = term.args, op.axes[0]
    if len(indices) == 1 and all(spec.size == spec.shape[first] for spec in indices[0].specs):
        return w.node("Gather", w[x], w.node("Reshape", w[indices[0]], w.constant([-1])), axis=first)
    given = dict(zip(op.axes, indices, strict=True))
    places = [w[given[axis]] if axis in given else _counting(x, axis, w) for axis in range(len(x.shape))]
    places = [w.node("Expand", place, w.shape(term)) for place in places]
    if len(indices) == 1 and all(size == 1 or size == x.shape[n] for n, size in enumerate(term.shape) if n != first):
        return w.node("GatherElements", w[x], places[first], axis=first)
    points = w.node("Concat", *(w.node("Unsqueeze", place, w.constant([-1])) for place in places), axis=-1)
    return w.node("GatherND", w[x], points)


@translate.register
def _scatter(op: Scatter, term: Term, w: Writer) -> str:
    """Write a scatter. Rows whose keys lie outside are dropped, by way of a spare row at the end."""
    (x, rows, keys), count = term.args, w.number([each.count for each in term.ops])
    start = w.node("Pad", w.node("Expand", w[x], w.shape(term)), w.constant([0, 0, 0, 0, 1, 0]))
    places = w.node("Where", w.node("Less", w[keys], w.constant(0)), count, w.node("Min", w[keys], count))
    places, updates = w.node("Expand", places, w.shape(rows)), w.cast(w[rows], rows.dtype, x.dtype)
    y = w.node("ScatterElements", start, places, updates, axis=1, reduction=_REDUCTIONS[op.combine])
    return w.node("Slice", y, w.constant([0]), w.constant([-1]), w.constant([1]))


@translate.register
def _argsort(op: Argsort, term: Term, w: Writer) -> str:
    (x,), count = term.args, w.vector([[each.count] for each in term.ops])
    keys = w.cast(w[x], x.dtype, widened(x.dtype) if x.dtype in FLOATS else INT64)
    return w.several(2, "TopK", keys, count, largest=int(op.descending))[1]


@translate.register
def _cumulative(op: Cumulative, term: Term, w: Writer) -> str:
    """Write a running total. ONNX has only the sum, so the others double their reach until it spans any axis."""
    name = w[term.args[0]]
    if op.combine == "add":
        return w.node("CumSum", name, w.constant(1))
    lengths, places = {spec.shape[1] for spec in term.specs}, _counting(term, 1, w)
    for level in range((lengths.pop() - 1).bit_length() if len(lengths) == 1 else 31):
        earlier = w.node("Sub", places, w.constant(1 << level))
        sources = w.node("Reshape", w.node("Max", earlier, w.constant(0)), w.constant([-1]))
        combined = w.node(_REDUCTIONS[op.combine].title(), name, w.node("Gather", name, sources, axis=1))
        name = w.node("Where", w.node("Less", earlier, w.constant(0)), name, combined)
    return name
