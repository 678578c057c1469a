"""A model's inputs, steps and constants, and which of its tensors are Variables."""

from collections import Counter
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import onnx

from minidl.core.tensor import Tensor, Variable
from minidl.ir.dtypes import FLOATS, Array, DType
from minidl.onnx import reading
from minidl.onnx.importer import weights
from minidl.onnx.importer.running import Pass, Values, on_host
from minidl.onnx.importer.steps import Step, steps_of, with_inner_steps
from minidl.support.errors import DTypeError, ShapeError

# The first release made weights of these operators' constants, in a file that had no others.
_FIRST_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "RNN", "GRU", "LSTM")


class Input(NamedTuple):
    """An input of the model, as its file declares it."""

    name: str
    dtype: DType
    shape: tuple[int | None, ...] | None  # None stands for what the file leaves open.

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> Self:
        declared = value.type.tensor_type
        shape = tuple(size.dim_value if size.dim_value > 0 else None for size in declared.shape.dim)
        return cls(value.name, reading.TYPES[declared.elem_type], shape if declared.HasField("shape") else None)

    def dtype_in(self, float_dtype: DType | None) -> DType:
        """Return its type in a layer that `as_type` may have converted."""
        return (float_dtype or self.dtype) if self.dtype in FLOATS else self.dtype

    def accept(self, x: Tensor, float_dtype: DType | None) -> Tensor:
        """Return a tensor in this input's type, or raise if it does not fit."""
        shape = x.shape if self.shape is None else self.shape
        if len(shape) != x.ndim or any(size not in (None, own) for size, own in zip(shape, x.shape, strict=True)):
            declared = str(shape).replace("None", "any")
            raise ShapeError(
                f"the input {self.name!r} has shape {declared}, but got {x.shape}. "
                "Give it that shape, or export the model again with dynamic axes."
            )
        # An integer is widened but never narrowed: a trace cannot see whether its values would wrap around.
        if not (x.dtype in FLOATS if self.dtype in FLOATS else np.can_cast(x.dtype, self.dtype)):
            raise DTypeError(f"the input {self.name!r} is {self.dtype}, but got {x.dtype}. Try astype('{self.dtype}').")
        return x.astype(self.dtype_in(float_dtype))


class Plan:
    """All of a model but its Variables. Copies of a layer share it."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        model = reading.inlined(model)
        graph, self.steps = model.graph, steps_of(model, folder)
        self.outputs = [value.name for value in graph.output]
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = [Input.of(value) for value in graph.input if value.name not in stored]
        read = self._read()
        tensors = [tensor for tensor in graph.initializer if tensor.name in read]
        arrays = reading.read_tensors(tensors, folder)
        self.constants: Values = {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}
        self._initializers = set(self.constants)
        described = {tensor.name: tensor.doc_string for tensor in tensors}
        described |= {name: tensor.doc_string for name, tensor in reading.in_constant_nodes(graph.node).items()}
        self._marks = {name: text for name, text in described.items() if text in (reading.LEARNT, reading.NOT_LEARNT)}
        self.optional: dict[str, Array] = {}  # The first values of the Variables that saved weights may lack.

        varying = {each.name for each in self.inputs}  # These depend on the inputs' values, not only on shapes.
        steps = with_inner_steps(self.steps)
        varying.update(name for step in steps for each in step.subgraphs.values() for name in each.inputs)
        for step in steps:
            if not varying.isdisjoint(step.values_read):
                varying.update(step.outputs)
        # Sizes, axes and the like, and what they are computed from. Clip takes its limits from anywhere.
        self._settings = {name for step in steps if step.op_type != "Clip" for name in step.named.values()}
        self.compiles = self._settings.isdisjoint(varying)
        self.compiles &= all("m" in step.named for step in steps if step.op_type == "Loop")  # M counts the steps.
        for step in reversed(steps):
            if varying.isdisjoint(step.outputs) and not self._settings.isdisjoint(step.outputs):
                self._settings.update(step.values_read)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def take_variables(self) -> dict[str, Variable]:
        """Make Variables of the weights, and compute what the remaining constants decide."""
        self._fold(lambda step: step.op_type == "Constant")
        twins = self._untie()
        stored = [name for name in self.constants if twins.get(name, name) in self._initializers or name in self._marks]
        found = self._taken(stored)
        if found and not self._marks:  # minidl's own files mark all their weights.
            floats = self._floats()
            hidden = set(weights.placed_as_weights(self.steps, floats | found)) - weights.neutral_affines(
                self.steps, floats
            )
            self.optional = self._taken(name for name in floats if name in hidden)
        self._fold()
        if not found:  # Some exporters keep them all in Constant nodes.
            read = (name for step in self.steps if step.op_type in _FIRST_WITH_WEIGHTS for name in step.operands)
            placed = list(weights.placed_as_weights(self.steps, self._floats()))
            placed += weights.vectors_after_weights(self.steps, self._floats(), placed.copy())
            found, self.optional = self._taken(read), self._taken(placed)
        found |= self.optional
        learnt = weights.used_as_parameters(with_inner_steps(self.steps), found) - self._marks.keys()
        learnt |= {name for name, mark in self._marks.items() if mark == reading.LEARNT}
        return {name: Variable(found.pop(name), name in learnt) for name in list(found)}

    def _taken(self, names: Iterable[str]) -> dict[str, Array]:
        """Remove from the constants those of these that can be Variables."""
        return {name: self.constants.pop(name) for name in names if self._can_vary(name)}

    def _floats(self) -> dict[str, Array]:
        return {name: array for name, array in self.constants.items() if self._can_vary(name)}

    def _read(self) -> set[str]:
        return {*self.outputs, *(name for step in self.steps for name in step.inputs)}

    def _can_vary(self, name: str) -> bool:
        array = self.constants.get(name)
        if array is None or name in self._settings:
            return False
        return name in self._marks or (array.dtype in FLOATS and array.ndim > 0)

    def _untie(self) -> dict[str, str]:
        """Copy the constants that were never one, and return each copy's original.

        Other exporters store equal tensors once. What they pass through Identity, and statistics, are such tensors.
        """
        twins: dict[str, str] = {}
        readers = Counter(name for step in self.steps for name in step.inputs)

        def may_be_merged(name: str) -> bool:
            return name in self.constants and name not in self._marks

        for step in self.steps:
            if step.op_type == "Identity" and may_be_merged(step.inputs[0]):
                self.constants[step.outputs[0]] = self.constants[step.inputs[0]]
                twins[step.outputs[0]] = twins.get(step.inputs[0], step.inputs[0])
            if step.op_type == "BatchNormalization":
                for position, statistic in ((3, "running_mean"), (4, "running_var")):
                    if may_be_merged(name := step.operands[position]) and readers[name] > 1:
                        step.operands[position] = own = f"{step.outputs[0]}.{statistic}"
                        self.constants[own], twins[own] = self.constants[name], twins.get(name, name)
        self._keep([step for step in self.steps if step.outputs[0] not in self.constants])
        return twins

    def _fold(self, chosen: Callable[[Step], bool] = lambda step: True) -> None:
        """Replace the chosen steps that read only constants by their results."""
        folding, remaining = Pass(self.constants, None, None, False), []
        for step in self.steps:
            if chosen(step) and on_host(step, self.constants):
                folding.take(step)
            else:
                remaining.append(step)
        self._keep(remaining)

    def _keep(self, steps: list[Step]) -> None:
        self.steps = steps
        read = self._read()
        self.constants = {name: array for name, array in self.constants.items() if name in read}
