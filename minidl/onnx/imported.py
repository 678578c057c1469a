"""An ONNX model as a Layer."""

import os
from collections import Counter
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

_OTHER_BATCH = 101  # a prime, so that no other sizes multiply to it
_WITH_WEIGHTS = ("Conv", "ConvTranspose", "Gemm", "MatMul", "BatchNormalization", "RNN", "GRU", "LSTM")
# What these read at these positions is a fixed figure, such as the mean of the pixels, and not something learnt.
_FIXED = {"BatchNormalization": (3, 4), "Sub": (1,), "Div": (1,), "Pow": (1,), "RotaryEmbedding": (1, 2)}
_FIXED |= dict.fromkeys(("RNN", "GRU", "LSTM"), (5, 6))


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
        arrays = reading.read_tensors(tensors, folder)
        self.constants: Values = {tensor.name: array for tensor, array in zip(tensors, arrays, strict=True)}
        self.fixed = {tensor.name for tensor in tensors if tensor.doc_string == reading.NOT_A_PARAMETER}
        varying = {each.name for each in self.inputs}  # with the inputs' values, and not only with their shapes
        for step in self.steps:
            varying.update(() if varying.isdisjoint(step.values_read) else step.outputs)
        self.on_host = {name for step in self.steps for key, name in step.named.items() if key not in ("min", "max")}
        self.compiles = self.on_host.isdisjoint(varying)
        for step in reversed(self.steps):
            if varying.isdisjoint(step.outputs) and not self.on_host.isdisjoint(step.outputs):
                self.on_host.update(step.values_read)

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def _untie(self) -> None:
        """Exporters store equal tensors once. What they pass through Identity, and statistics, were never one."""
        readers = Counter(name for step in self.steps for name in step.inputs)
        for step in self.steps:
            if step.op_type == "Identity" and step.inputs[0] in self.constants:
                self.constants[step.outputs[0]] = self.constants[step.inputs[0]]
            for position in (3, 4) if step.op_type == "BatchNormalization" else ():
                if (name := step.operands[position]) in self.constants and readers[name] > 1:
                    step.operands[position] = own = f"{step.outputs[0]}.running_{('mean', 'var')[position - 3]}"
                    self.constants[own] = self.constants[name]
        self.steps = [step for step in self.steps if step.outputs[0] not in self.constants]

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
        uses = [
            (name, step.op_type, n)
            for step in self.steps
            for n, name in enumerate([*step.operands, *step.named.values()])
        ]
        learnt = {  # some exporters keep all weights in Constant nodes
            name
            for name, op_type, position in uses
            if (name in weights or (not weights and op_type in _WITH_WEIGHTS))
            and position not in _FIXED.get(op_type, ())
        }
        read = dict.fromkeys([*(name for name, _, _ in uses), *self.outputs])
        arrays = [name for name in read if fits(name) and (name in learnt or self.constants[name].size > 1)]
        weights |= {name: self.constants.pop(name) for name in arrays}
        self.constants = {name: array for name, array in self.constants.items() if name in read}
        learnt = {name for name in learnt - self.fixed if name in weights and not _is_mask(weights[name])}
        return {name: Variable(weights.pop(name), name in learnt) for name in list(weights) if name in read}

    def check(self, variables: dict[str, Variable]) -> None:
        """Where the shapes are known, trace the model, so that parts that do not fit are found now."""
        shapes = [each.shape or (None, None) for each in self.inputs]
        if self.compiles and shapes and not any(None in shape[1:] for shape in shapes):
            values = self._sketch(variables, [(shape[0] or 1, *shape[1:]) for shape in shapes])
            if (batch := shapes[0][0]) and all(shape[0] == batch for shape in shapes):
                with suppress(MinidlError):
                    self._free_batch(variables, values, batch)

    def _free_batch(self, variables: dict[str, Variable], values: Values, batch: int) -> None:
        """Exporters fix the batch size unless told otherwise. Lift that, if every value then grows in step with it."""
        for step in self.steps:
            target = self.constants.get(step.named.get("shape", step.named.get("sizes", "")))
            if (
                target is None
                or not target.all()
                or not (*target[:1],) == values[step.operands[0]].shape[:1] == (batch,)
            ):
                continue
            if step.op_type == "Reshape":  # to which 0 means the size that the axis has
                step.named, step.attributes = {}, {"shape": [0, *target[1:].tolist()]}
            elif step.op_type == "Resize" and "axes" not in step.attributes:
                step.named, step.attributes = (
                    {},
                    step.attributes | {"sizes": target[1:].tolist(), "axes": range(1, len(target))},
                )
        others = self._sketch(variables, [(_OTHER_BATCH, *values[each.name].shape[1:]) for each in self.inputs])
        growing = {name for name, x in values.items() if others[name].shape != x.shape}
        made = [y for step in self.steps if growing.intersection(step.values_read) for y in step.outputs]
        in_step = all(others[y].size * batch == values[y].size * _OTHER_BATCH for y in made)
        if in_step and all(others[y].shape == (_OTHER_BATCH, *values[y].shape[1:]) for y in self.outputs):
            self.inputs = [each._replace(shape=(None, *values[each.name].shape[1:])) for each in self.inputs]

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
            raise ArgumentError(f"this model's inputs are [{names}], but it was given {len(inputs)}.")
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
