"""An ONNX model as a Layer."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnx

from minidl.core.device import Device
from minidl.core.tensor import Tensor
from minidl.core.trace import unobserved
from minidl.ir.dtypes import Array, DType
from minidl.layers import Layer
from minidl.layers.base import Outline
from minidl.layers.calling import require_tensor
from minidl.onnx import reading
from minidl.onnx.importer.batch_size import examine
from minidl.onnx.importer.plan import Plan
from minidl.onnx.importer.running import Pass
from minidl.support.errors import ArgumentError, DTypeError, FileError, MinidlError, ShapeError

# What ONNX's checker, and the reading of a node, raise for a model that breaks the format's rules.
_MALFORMED = (onnx.checker.ValidationError, onnx.defs.SchemaError, RuntimeError, LookupError, TypeError, ValueError)


class Imported(Layer):
    """A model from an ONNX file. Its Variables have the file's names."""

    def __init__(self, model: onnx.ModelProto, folder: Path | None = None) -> None:
        super().__init__()
        try:
            self._plan = Plan(model, folder)
            self._weights = self._plan.take_variables()
            examine(self._plan, self._weights)
        except (ShapeError, DTypeError, ArgumentError) as error:
            raise FileError(f"the model's parts do not fit each other: {error}") from None
        except MinidlError:
            raise
        except _MALFORMED as error:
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
        one_pass = Pass(values, device, self._dtype, self.training)
        with unobserved():  # The steps never change, and all else that they read has been read above.
            outputs = one_pass.run(plan.steps, plan.outputs)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    def _outline(self, sample_shapes: Sequence[Sequence[int]], dtype: Any) -> Outline:
        if dtype is None and len(sample_shapes) == len(self._plan.inputs):
            dtype = [each.dtype_in(self._dtype) for each in self._plan.inputs]
        return super()._outline(sample_shapes, dtype)

    def _attributes(self) -> dict[str, Any]:
        return {"" if name == "_weights" else name: value for name, value in super()._attributes().items()}

    def _unless_saved(self) -> Mapping[str, Array]:
        """Return the weights that the first release took for constants, and so left out of its files."""
        return self._plan.optional

    def _placement(self) -> tuple[Device | None, DType | None]:
        """Return the device, and only a type from `as_type`: `accept` gives each array the one that it needs."""
        return super()._placement()[0], self._dtype


def load(path: str | os.PathLike[str]) -> Layer:
    """The model in an ONNX file, on the CPU and in eval mode. Its weights become Variables, under the file's names.

    It takes the file's inputs in order, and returns its output or a tuple of them. Call `train()` to train it further.
    """
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"load takes the path of an ONNX file, but got {type(path).__name__}.")
    try:
        return Imported(reading.read_model(Path(path)), Path(path).absolute().parent.resolve())
    except MinidlError as error:
        error.where = os.fspath(path)
        raise
