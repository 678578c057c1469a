"""An ONNX model as a Layer."""

import os
from collections import defaultdict
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple, Self

import onnx

from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.dispatch import untraced
from minidl.core.errors import ArgumentError, DTypeError, FileError, MinidlError, ShapeError
from minidl.core.graph import Trace, Value, tracing
from minidl.core.spec import FLOATS, Array, DType, Spec
from minidl.core.tensor import Tensor, Variable
from minidl.layers import Layer
from minidl.layers.calling import require_tensor
from minidl.onnx import reading
from minidl.onnx.running import Pass, Values, on_host
from minidl.onnx.steps import steps_of

_UNLIKELY_BATCH = 1009  # the size of no other axis
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "RNN", "GRU", "LSTM")
# What these read at these positions is a fixed figure, such as the mean of the pixels, and not something learnt.
_FIXED = {
    "BatchNormalization": (3, 4),
    "Sub": (1,),
    "Div": (1,),
    "Pow": (1,),
    "Clip": (1, 2),
    "RotaryEmbedding": (1, 2),
}


class Input(NamedTuple):
    name: str
    dtype: DType
    shape: tuple[int | None, ...] | None  # None for what the file leaves open

    @classmethod
    def of(cls, value: onnx.ValueInfoProto) -> Self:
        declared = value.type.tensor_type
        shape = tuple(size.dim_value if size.dim_value > 0 else None for size in declared.shape.dim)
        return cls(value.name, reading.TYPES[declared.elem_type], shape if declared.HasField("shape") else None)

    def accept(self, x: Tensor, float_dtype: DType | None) -> Tensor:
        shape = x.shape if self.shape is None else self.shape
        if len(shape) != x.ndim or any(size not in (None, own) for size, own in zip(shape, x.shape, strict=True)):
            declared = str(shape).replace("None", "any")
            raise ShapeError(
                f"the input {self.name!r} has shape {declared}, but got {x.shape}. "
                "Give it that shape, or export the model again with dynamic axes."
            )
        if (x.dtype in FLOATS) != (self.dtype in FLOATS):
            raise DTypeError(f"the input {self.name!r} is {self.dtype}, but got {x.dtype}. Try astype('{self.dtype}').")
        return x.astype((float_dtype or self.dtype) if x.dtype in FLOATS else self.dtype)


class Plan:
    """All of a model but its Variables. Copies of a layer share it."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None) -> None:
        model = reading.inlined(model)
        graph, self.steps = model.graph, steps_of(model, folder)
        self.outputs = [value.name for value in graph.output]
        stored = {tensor.name for tensor in graph.initializer}
        self.inputs = [Input.of(value) for value in graph.input if value.name not in stored]
        read = {*self.outputs, *(name for step in self.steps for name in step.inputs)}
        tensors = [tensor for tensor in graph.initializer if tensor.name in read]
        self.constants: Values = dict(
            zip((t.name for t in tensors), reading.read_tensors(tensors, folder), strict=True)
        )
        self.fixed = {tensor.name for tensor in tensors if tensor.doc_string == reading.NOT_A_PARAMETER}
        self.on_host: set[str] = set()  # the values that must be known to run a step
        for step in reversed(self.steps):
            self.on_host.update(name for keyword, name in step.named.items() if keyword not in ("min", "max"))
            if step.op_type not in ("Shape", "Size") and not self.on_host.isdisjoint(step.outputs):
                self.on_host.update(step.inputs)
        self.compiles = self.on_host.isdisjoint(each.name for each in self.inputs)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _untie(self) -> None:
        """Exporters store equal tensors once. What they pass through Identity, and statistics, were never one."""
        readers = defaultdict(list)
        for step in self.steps:
            for name in step.inputs:
                readers[name].append(step)
        for step in list(self.steps):
            if step.op_type == "Identity" and step.inputs[0] in self.constants:
                self.constants[step.outputs[0]] = self.constants[step.inputs[0]]
                self.steps.remove(step)
            for position in (3, 4) if step.op_type == "BatchNormalization" else ():
                if (name := step.operands[position]) in self.constants and len(readers[name]) > 1:
                    step.operands[position] = own = f"{step.outputs[0]}.running_{('mean', 'var')[position - 3]}"
                    self.constants[own] = self.constants[name]

    def take_variables(self) -> dict[str, Variable]:
        """Compute what is constant, and make a Variable of each array of floats that the device reads."""
        self._untie()

        def fits(name: str) -> bool:
            array = self.constants.get(name)
            return array is not None and array.dtype in FLOATS and array.ndim > 0 and name not in self.on_host

        weights = {name: self.constants.pop(name) for name in list(self.constants) if fits(name)}
        folding, steps, self.steps = Pass(self.constants, None, None, False), self.steps, []
        for step in steps:
            folding.take(step) if on_host(step, self.constants) else self.steps.append(step)
        uses = [(name, step.op_type, n) for step in self.steps for n, name in enumerate(step.inputs)]
        learnt = {  # some exporters keep all weights in Constant nodes
            name
            for name, op_type, position in uses
            if (name in weights or (not weights and op_type in _WITH_WEIGHTS))
            and position not in _FIXED.get(op_type, ())
        }
        read = dict.fromkeys([*(name for name, _, _ in uses), *self.outputs])
        weights |= {
            name: self.constants.pop(name)
            for name in read
            if fits(name) and (name in learnt or self.constants[name].size > 1)
        }
        self.constants = {name: array for name, array in self.constants.items() if name in read}
        return {
            name: Variable(weights[name], name in learnt and name not in self.fixed and not _is_mask(weights.pop(name)))
            for name in list(weights)
            if name in read
        }

    def check(self, variables: dict[str, Variable]) -> None:
        """Where the shapes are known, trace the model; and free its batch size if the file fixes that needlessly."""
        shapes = [each.shape for each in self.inputs]
        if not self.compiles or not shapes or any(not shape or None in shape[1:] for shape in shapes):
            return
        batches = {shape[0] for shape in shapes if shape}
        batch = batches.pop() if len(batches) == 1 else None
        values = self._sketch(variables, [(shape[0] or 1, *shape[1:]) for shape in shapes if shape])
        if batch is None:
            return
        for step in self.steps:  # to a Reshape, 0 means the size that the axis has
            target = self.constants.get(step.named.get("shape", "")) if step.op_type == "Reshape" else None
            if target is not None and target.all() and (*target[:1],) == values[step.operands[0]].shape[:1] == (batch,):
                step.named, step.attributes = {}, {"shape": [0, *target[1:].tolist()]}
        with suppress(MinidlError):
            others = self._sketch(variables, [(_UNLIKELY_BATCH, *shape[1:]) for shape in shapes if shape])
            if all(
                values[y].shape == (batch, *others[y].shape[1:]) and len(others[y]) == _UNLIKELY_BATCH
                for y in self.outputs
            ):
                self.inputs = [each._replace(shape=(None, *each.shape[1:])) for each in self.inputs if each.shape]

    def _sketch(self, variables: dict[str, Variable], shapes: list[Any]) -> Values:
        trace, run = Trace(), Pass(self.constants | variables, find_device("cpu"), None, False)
        for each, shape in zip(self.inputs, shapes, strict=True):
            run.values[each.name] = Tensor._traced(trace, Value(Spec(shape, each.dtype)), run.device)
        with untraced():
            tracing.set(trace)
            for step in self.steps:
                run.take(step)
        return run.values


def _is_mask(array: Array) -> bool:
    """Whether it holds a stand-in for infinity, which weight decay or an average would turn into NaN."""
    return bool(array.size) and not max(float(array.max()), -float(array.min())) < 1e4


class Imported(Layer):
    """A model from an ONNX file. Its Variables have the file's names."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None = None) -> None:
        super().__init__()
        try:
            self._plan = Plan(model, folder)
            self._weights = self._plan.take_variables()
            self._plan.check(self._weights)
        except (ShapeError, DTypeError, ArgumentError) as error:
            raise FileError(f"the model's parts do not fit each other: {error}") from None
        except MinidlError:
            raise
        except (
            onnx.checker.ValidationError,
            onnx.defs.SchemaError,
            RuntimeError,
            LookupError,
            TypeError,
            ValueError,
        ) as error:
            raise reading.damaged(str(error).partition("\n")[0].rstrip(".")[:200]) from error
        self.eval()

    def forward(self, *inputs: Tensor) -> Any:
        plan = self._plan
        if len(inputs) != len(plan.inputs):
            names = ", ".join(repr(each.name) for each in plan.inputs)
            raise ArgumentError(f"this model takes {len(plan.inputs)} inputs ({names}), but got {len(inputs)}.")
        values = plan.constants | self._weights
        for each, x in zip(plan.inputs, inputs, strict=True):
            values[each.name] = each.accept(require_tensor(x), self._dtype)
        device = next((x._device for x in inputs if x._device), None) or self._placement()[0]
        outputs = Pass(values, device, self._dtype, self.training).run(plan.steps, plan.outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _attributes(self) -> dict[str, Any]:
        return {"" if name == "_weights" else name: value for name, value in super()._attributes().items()}

    def _placement(self) -> tuple[Device | None, DType | None]:
        """Arrays keep their type until `accept` gives each the one that the file declares."""
        return super()._placement()[0], self._dtype


def load(path: str | os.PathLike[str]) -> Layer:
    """The model in an ONNX file, on the CPU and in eval mode. Its floats become Variables, under the file's names.

    It takes the file's inputs in order, and returns its output or a tuple of them. Call `train()` to train it further.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"load takes the path of an ONNX file, but got {type(path).__name__}.")
    try:
        return Imported(reading.read_model(Path(path)), Path(path).absolute().parent.resolve())
    except MinidlError as error:
        error.where = os.fspath(path)
        raise
