"""Writing a Layer as an ONNX file."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx

from minidl.core.tensor_file import save_file
from minidl.layers import Layer
from minidl.onnx.exporter.primitive_ops import translate
from minidl.onnx.exporter.tracing import Term, batch_dependent, terms_of
from minidl.onnx.exporter.whole_ops import has_operator
from minidl.onnx.exporter.writer import Writer
from minidl.support.errors import ArgumentError

OPSET, IR_VERSION = 18, 8


def _constant(term: Term, w: Writer) -> str:
    """Write an array. If the batch is among its axes it must be the same all along that, as zeros are."""
    sizes = zip(*(spec.shape for spec in term.specs), strict=True)
    one = term.op[(..., *(slice(1) if len(set(each)) > 1 else slice(None) for each in sizes))]
    if not all(np.array_equal(np.broadcast_to(one, array.shape), array, equal_nan=True) for array in term.ops):
        raise batch_dependent(f"an array of shape {term.shape} has other values at other batch sizes")
    name = w.constant(one, term.dtype)
    return name if one.shape == term.shape else w.node("Expand", name, w.shape(term))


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
