"""Writing a Layer as an ONNX file."""

import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from minidl.core.tensor_file import save_file
from minidl.ir.dtypes import FLOATS, INT64, widened
from minidl.layers import Layer
from minidl.onnx.exporter.primitive_ops import reshaped, translate
from minidl.onnx.exporter.tracing import BATCHES, Term, batch_dependent, terms_of
from minidl.onnx.exporter.whole_ops import has_operator
from minidl.onnx.exporter.writer import Writer
from minidl.support.errors import ArgumentError

OPSET, IR_VERSION = 18, 8


def _constant(term: Term, w: Writer) -> str:
    """Write an array, which may depend on the batch as `np.zeros(len(x))` and `np.arange(len(x))` do."""
    sizes = zip(*(spec.shape for spec in term.specs), strict=True)
    growing = [axis for axis, each in enumerate(sizes) if len(set(each)) > 1]
    one = term.op[(..., *(slice(1) if axis in growing else slice(None) for axis in range(len(term.shape))))]
    if all(np.array_equal(np.broadcast_to(one, array.shape), array, equal_nan=True) for array in term.ops):
        name = w.constant(one, term.dtype)
        return name if one.shape == term.shape else w.node("Expand", name, w.shape(term))
    if len(growing) == 1 and (name := _sample_by_sample(term, growing[0], w)):
        return name
    raise batch_dependent(f"an array of shape {term.shape} has other values at other batch sizes")


def _sample_by_sample(term: Term, axis: int, w: Writer) -> str:
    """Write an array whose part for sample `n` is `first + n * step`, or return "" if it is no such array."""
    each, wide = term.shape[axis] // BATCHES[0], widened(term.dtype) if term.dtype in FLOATS else INT64
    if [spec.shape[axis] for spec in term.specs] != [each * batch for batch in BATCHES]:
        return ""
    before, after = math.prod(term.shape[:axis]), math.prod(term.shape[axis + 1 :])
    for outer, inner in ((before, each * after), (before * each, after)):  # The samples' parts may be interleaved.
        arrays = [array.astype(wide).reshape(outer, -1, inner) for array in term.ops]
        first, second = arrays[0][:, :1], arrays[0][:, 1:2]
        step = np.subtract(second, first, out=np.zeros_like(first), where=first != second)
        if all(np.array_equal(first + np.arange(x.shape[1], dtype=wide)[:, None] * step, x) for x in arrays):
            samples = w.cast(w.node("Range", w.constant(0), w.number(BATCHES), w.constant(1)), INT64, wide)
            steps = w.node("Mul", w.node("Unsqueeze", samples, w.constant([1])), w.constant(step, wide))
            return reshaped(w.cast(w.node("Add", w.constant(first, wide), steps), wide, term.dtype), term, w)
    return ""


def _numbered(name: str, terms: list[Term]) -> dict[str, Term]:
    return {f"{name}_{n}" if len(terms) > 1 else name: term for n, term in enumerate(terms)}


def _graph(model: Layer, shapes: Sequence[Any], dtype: Any) -> onnx.GraphProto:
    specs = [value.spec for value in model._outline(shapes, dtype)[0]]
    inputs, terms, outputs = terms_of(model, specs, has_operator)
    first_names = {variable: name for name, variable in reversed(model._named_variables())}
    w = Writer(_numbered("input", inputs), _numbered("output", outputs), first_names)
    for term in terms:
        with term.scope.locating_errors():
            if term.kind == "Variable":
                w.names[term] = w.variable(term.op)
            elif term.kind == "Constant":
                w.names[term] = _constant(term, w)
            else:
                w.names[term] = translate(term.op, term, w)
    return w.graph(type(model).__name__)


def export(
    model: Layer,
    sample_shape: Sequence[Any],
    path: str | os.PathLike[str],
    *,
    dtype: Any = None,
    metadata: Mapping[str, str] | None = None,
) -> None:
    """Write what a model computes in eval mode as an ONNX file that takes a batch of any size.

    `sample_shape` is one sample's shape or, for several inputs, a list of shapes. `dtype` is as for `setup`.
    """
    if not isinstance(model, Layer) or not isinstance(path, str | os.PathLike):
        given = f"{type(model).__name__} and {type(path).__name__}"
        raise ArgumentError(f"export takes a Layer, a sample's shape and a path, but the first and last are {given}.")
    metadata = {} if metadata is None else metadata
    if not isinstance(metadata, Mapping) or not all(isinstance(x, str) for x in (*metadata, *metadata.values())):
        raise ArgumentError(f"metadata is a dict from text to text, but got {metadata!r:.80}. Try json.dumps.")
    several = isinstance(sample_shape, list | tuple) and any(isinstance(each, list | tuple) for each in sample_shape)
    written = onnx.helper.make_model(
        _graph(model, sample_shape if several else [sample_shape], dtype),
        opset_imports=[onnx.helper.make_opsetid("", OPSET)],
        ir_version=IR_VERSION,
        producer_name="minidl",
    )
    onnx.helper.set_model_props(written, dict(metadata))
    save_file(Path(path), written.SerializeToString())
