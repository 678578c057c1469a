"""An ONNX graph in the making, with numbers that may depend on the batch size."""

import itertools
from collections.abc import Hashable, Sequence
from fractions import Fraction
from typing import Any

import numpy as np
import onnx

from minidl.core.tensor import Variable
from minidl.ir.dtypes import FLOATS, INT64, Array, DType
from minidl.onnx.exporter.tracing import BATCHES, Term, batch_dependent
from minidl.onnx.importer.steps import needed
from minidl.onnx.reading import LEARNT, MOST_FILE_BYTES, NOT_LEARNT
from minidl.support.errors import FileError


class Writer:
    """The nodes and initializers so far. Its methods return the names of values, and `w[term]` is a term's."""

    def __init__(self, inputs: dict[str, Term], outputs: dict[str, Term], variables: dict[Variable, str]) -> None:
        self.names = {term: name for name, term in inputs.items()}
        self._inputs, self._outputs, self._variables = inputs, outputs, variables
        self._taken = {*inputs, *outputs, *variables.values()}
        self._numbers = itertools.count()
        self._nodes: list[onnx.NodeProto] = []
        self._initializers: dict[str, Array] = {}
        self._marks: dict[str, str] = {}
        self._written: dict[Hashable, list[str]] = {}  # The outputs of each distinct node.
        self._constants: dict[Hashable, str] = {}

    def _fresh(self, stem: str) -> str:
        while (name := f"{stem}_{next(self._numbers)}") in self._taken:
            pass
        return name

    def __getitem__(self, term: Term) -> str:
        return self.names[term]

    def several(self, count: int, op_type: str, *inputs: str, **attributes: Any) -> list[str]:
        """Write a node with `count` outputs. An equal node is written once."""
        node = onnx.helper.make_node(op_type, inputs, [], **attributes)
        key = count, node.SerializeToString(), op_type.startswith("Random") and len(self._nodes)
        if key not in self._written:
            self._written[key] = [self._fresh(op_type) for _ in range(count)]
            node.output.extend(self._written[key])
            node.name = node.output[0]
            self._nodes.append(node)
        return self._written[key]

    def node(self, op_type: str, *inputs: str, **attributes: Any) -> str:
        return self.several(1, op_type, *inputs, **attributes)[0]

    def constant(self, values: Any, dtype: DType = INT64) -> str:
        """Write a constant. An array of floats is a Constant node, which tells it from a weight."""
        array = np.asarray(values, dtype)
        if array.ndim and dtype in FLOATS:
            return self.node("Constant", value=onnx.numpy_helper.from_array(array))
        key = dtype, array.shape, array.tobytes()
        if key not in self._constants:
            self._constants[key] = name = self._fresh("constant")
            self._initializers[name] = array
        return self._constants[key]

    def variable(self, variable: Variable) -> str:
        name = self._variables.get(variable) or self._fresh("variable")
        if name in self._inputs or name in self._outputs:
            name = self._fresh(name)
        self._initializers[name] = variable.numpy()
        self._marks[name] = LEARNT if variable._is_parameter else NOT_LEARNT
        return name

    def cast(self, name: str, source: DType, target: DType) -> str:
        return name if source == target else self.node("Cast", name, to=onnx.helper.np_dtype_to_tensor_dtype(target))

    def number(self, values: Sequence[Any], dtype: DType = INT64) -> str:
        """Write a scalar, from its value in each trace."""
        if len(set(map(repr, values))) == 1:
            return self.constant(values[0], dtype)
        slope = Fraction(values[1] - values[0]) / (BATCHES[1] - BATCHES[0]) if np.isfinite(values).all() else None
        if (
            slope is None
            or (values[2] - values[0] != slope * (BATCHES[2] - BATCHES[0]))
            or (slope.denominator > 1 and dtype not in FLOATS)
        ):
            raise batch_dependent(f"a size or a number is {', '.join(map(str, values))} for batches of {BATCHES}")
        batch = self.node("Gather", self.node("Shape", next(iter(self._inputs))), self.constant(0))
        name = self.cast(batch, INT64, dtype)
        for op_type, operand, neutral in (("Mul", slope, 1), ("Add", values[0] - slope * BATCHES[0], 0)):
            name = name if operand == neutral else self.node(op_type, name, self.constant(float(operand), dtype))
        return name

    def vector(self, lists: Sequence[Sequence[int]]) -> str:
        """Write a vector of int64, from its values in each trace."""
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

    def graph(self, name: str) -> onnx.GraphProto:
        """Return the finished graph, with only what the outputs need."""
        if (size := sum(array.nbytes for array in self._initializers.values())) > MOST_FILE_BYTES - 2**26:
            raise FileError(
                f"the model has {size:,} bytes of weights, but an ONNX file holds under 2 GiB. Export it in parts."
            )
        made = {output for node in self._nodes for output in node.output}
        renamed: dict[str, str] = {}
        for output, term in self._outputs.items():
            if self[term] in made and self[term] not in renamed:
                renamed[self[term]] = output
            else:
                self._nodes.append(onnx.helper.make_node("Identity", [self[term]], [output]))
        for node in self._nodes:
            for names in (node.input, node.output):
                names[:] = [renamed.get(each, each) for each in names]
        nodes, read = needed(self._nodes, self._outputs)
        inputs, outputs = ([_declared(*each) for each in side.items()] for side in (self._inputs, self._outputs))
        stored = [self._initializer(each) for each in self._initializers if each in read]
        return onnx.helper.make_graph(nodes, name, inputs, outputs, stored)

    def _initializer(self, name: str) -> onnx.TensorProto:
        tensor = onnx.numpy_helper.from_array(self._initializers[name], name)
        if name in self._marks:
            tensor.doc_string = self._marks[name]
        return tensor


def _declared(name: str, term: Term) -> onnx.ValueInfoProto:
    sizes = zip(*(spec.shape for spec in term.specs), strict=True)
    shape = ["batch" if each == BATCHES else each[0] if len(set(each)) == 1 else None for each in sizes]
    return onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(term.dtype), shape)
