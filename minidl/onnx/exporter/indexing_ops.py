"""Gathering, scattering, sorting and running totals in ONNX's operators."""

from minidl.ir.dtypes import FLOATS, INT64, widened
from minidl.onnx.exporter.primitive_ops import translate
from minidl.onnx.exporter.tracing import Term
from minidl.onnx.exporter.writer import Writer
from minidl.ops.cumulative import Cumulative
from minidl.ops.gathering import Gather, Scatter
from minidl.ops.sorting import Argsort

_REDUCTIONS = {"add": "add", "multiply": "mul", "maximum": "max", "minimum": "min"}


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
    x, rows, keys = term.args
    start, places = w.node("Expand", w[x], w.shape(term)), w.node("Expand", w[keys], w.shape(rows))
    updates = w.cast(w[rows], rows.dtype, x.dtype)
    return w.node("ScatterElements", start, places, updates, axis=1, reduction=_REDUCTIONS[op.combine])


@translate.register
def _argsort(op: Argsort, term: Term, w: Writer) -> str:
    (x,), count = term.args, w.vector([[each.count] for each in term.ops])
    keys = w.cast(w[x], x.dtype, widened(x.dtype) if x.dtype in FLOATS else INT64)
    return w.several(2, "TopK", keys, count, largest=int(op.descending))[1]


@translate.register
def _cumulative(op: Cumulative, term: Term, w: Writer) -> str:
    """ONNX has only the running sum. The others double their reach in each round, as far as any axis can need."""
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
