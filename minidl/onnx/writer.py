"""An ONNX graph in the making, with numbers that may depend on the batch size."""

import itertools
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import onnx

from minidl.core.spec import FLOATS, INT64, Array, DType
from minidl.onnx.reading import NOT_A_PARAMETER
from minidl.onnx.tracing import BATCHES, Term, batch_dependent


class Writer:
    def __init__(self, first_input: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: dict[str, Array] = {}
        self.fixed: set[str] = set()  # the initializers that are not parameters
        self.names: dict[Term, str] = {}
        self._first_input, self._numbers = first_input, itertools.count()
        self._shared: dict[Any, Any] = {}

    def __getitem__(self, term: Term) -> str:
        return self.names[term]

    def several(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]:
        """A node's outputs. An equal node is written once."""
        node = onnx.helper.make_node(op_type, inputs, [], **attributes)
        key = count, node.SerializeToString(), op_type.startswith("Random") and len(self.nodes)
        if key not in self._shared:
            node.name = f"{op_type}_{next(self._numbers)}"
            node.output.extend(f"{node.name}:{n}" for n in range(count))
            self.nodes.append(node)
            self._shared[key] = list(node.output)
        return self._shared[key]  # type: ignore[no-any-return]

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def constant(self, values: Any, dtype: DType = INT64) -> str:
        """Arrays of floats are Constant nodes, which tells them from weights."""
        array = np.asarray(values, dtype)
        if array.ndim and dtype in FLOATS:
            return self.node("Constant", value=onnx.numpy_helper.from_array(array))
        name: str = self._shared.setdefault((dtype, array.shape, array.tobytes()), f"constant:{len(self.initializers)}")
        self.initializers[name] = array
        return name

    def cast(self, name: str, source: DType, target: DType) -> str:
        return name if source == target else self.node("Cast", name, to=onnx.helper.np_dtype_to_tensor_dtype(target))

    def number(self, values: Sequence[Any], dtype: DType = INT64) -> str:
        """A scalar, from its value in each trace."""
        if len(set(map(repr, values))) == 1:
            return self.constant(values[0], dtype)
        slope = Fraction(values[1] - values[0]) / (BATCHES[1] - BATCHES[0]) if np.isfinite(values).all() else None
        if (
            slope is None
            or (values[2] - values[0] != slope * (BATCHES[2] - BATCHES[0]))
            or (slope.denominator > 1 and dtype not in FLOATS)
        ):
            raise batch_dependent(f"a size or a number is {', '.join(map(str, values))} for batches of {BATCHES}")
        batch = self.node("Gather", self.node("Shape", self._first_input), self.constant(0))
        name = self.cast(batch, INT64, dtype)
        for op_type, operand, neutral in (("Mul", slope, 1), ("Add", values[0] - slope * BATCHES[0], 0)):
            name = name if operand == neutral else self.node(op_type, name, self.constant(float(operand), dtype))
        return name

    def vector(self, lists: Sequence[Sequence[int]]) -> str:
        """A vector of int64, from its values in each trace."""
        if len(set(map(tuple, lists))) == 1:
            return self.constant(lists[0])
        parts = [
            self.constant(values[:1])
            if len(set(values)) == 1
            else self.node("Unsqueeze", self.number(values), self.constant([0]))
            for values in zip(*lists, strict=True)
        ]
        return self.node("Concat", *parts, axis=0)

    def shape(self, term: Term) -> str:
        return self.vector([spec.shape for spec in term.specs])

    def graph(self, name: str, inputs: list[Term], outputs: dict[str, Term]) -> onnx.GraphProto:
        """With only what the outputs need."""
        made = {output for node in self.nodes for output in node.output}
        renamed: dict[str, str] = {}
        for output, term in outputs.items():
            if self[term] in made and self[term] not in renamed:
                renamed[self[term]] = output
            else:
                self.nodes.append(onnx.helper.make_node("Identity", [self[term]], [output]))
        needed, nodes = set(outputs), []
        for node in reversed(self.nodes):
            for names in (node.input, node.output):
                names[:] = [renamed.get(each, each) for each in names]
            if not needed.isdisjoint(node.output):
                needed.update(node.input)
                nodes.append(node)
        stored = [
            onnx.numpy_helper.from_array(array, each) for each, array in self.initializers.items() if each in needed
        ]
        for tensor in stored:
            if tensor.name in self.fixed:
                tensor.doc_string = NOT_A_PARAMETER
        return onnx.helper.make_graph(
            nodes[::-1],
            name,
            [_declared(self[term], term) for term in inputs],
            [_declared(*each) for each in outputs.items()],
            stored,
        )


def _declared(name: str, term: Term) -> onnx.ValueInfoProto:
    sizes = zip(*(spec.shape for spec in term.specs), strict=True)
    shape = ["batch" if each == BATCHES else each[0] if len(set(each)) == 1 else None for each in sizes]
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(term.dtype), shape)
