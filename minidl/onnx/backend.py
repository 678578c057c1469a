"""ONNX's standard backend interface. A device is "CPU", "CUDA", "CUDA:1" or any other name that minidl knows."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
from onnx.backend.base import BackendRep, namedtupledict

from minidl.compiler.function import compile
from minidl.core.conversion import tensor
from minidl.core.device import device as find_device
from minidl.onnx.importer.layer import Imported
from minidl.onnx.importer.steps import NEWEST_OPSET
from minidl.onnx.narrow_types import NARROW, held_in
from minidl.support import tree
from minidl.support.errors import ArgumentError, DeviceError, FileError

__all__ = ["is_compatible", "prepare", "run_model", "run_node", "supports_device"]


def _imported(model: onnx.ModelProto) -> Imported:
    if not isinstance(model, onnx.ModelProto):
        raise ArgumentError(f"the backend takes a model from onnx.load, but got {type(model).__name__}.")
    return Imported(model)


def _widened(array: Any) -> Any:
    is_narrow = isinstance(array, np.ndarray | np.generic) and array.dtype in NARROW.values()
    return array.astype(held_in(array.dtype)) if is_narrow else array


class _Prepared(BackendRep):
    def __init__(self, model: onnx.ModelProto, device: str) -> None:
        self._device = find_device(device)
        self._layer = _imported(model).to_device(self._device)
        self._narrow = [NARROW.get(value.type.tensor_type.elem_type) for value in model.graph.output]
        self._forward: Any = compile(self._layer) if self._layer._plan.compiles else self._layer

    def run(self, inputs: Any, **options: Any) -> tuple[Any, ...]:
        plan = self._layer._plan
        if isinstance(inputs, Mapping):
            if set(inputs) != set(names := [each.name for each in plan.inputs]):
                raise ArgumentError(f"this model's inputs are {names}, but got {list(inputs)}.")
            inputs = [inputs[name] for name in names]
        arrays = inputs if isinstance(inputs, list | tuple) else [inputs]
        outputs = tree.leaves_of(self._forward(*(tensor(_widened(array), self._device) for array in arrays)))
        results = (np.asarray(y.numpy(), dtype) for y, dtype in zip(outputs, self._narrow, strict=True))
        return namedtupledict("Outputs", plan.outputs)(*results)


def supports_device(device: str) -> bool:
    """Whether the device works here."""
    try:
        return bool(find_device(device))
    except DeviceError:
        return False


def is_compatible(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> bool:
    """Whether minidl has the device, and all that the model needs."""
    try:
        _imported(model)
    except FileError:
        return False
    return supports_device(device)


def prepare(model: onnx.ModelProto, device: str = "CPU", **options: Any) -> BackendRep:
    """The model, compiled where it can be. Its `run(inputs)` takes a list or a dict of arrays, and gives a tuple."""
    return _Prepared(model, device)


def run_model(model: onnx.ModelProto, inputs: Any, device: str = "CPU", **options: Any) -> tuple[Any, ...]:
    """Prepare a model and run it once."""
    return prepare(model, device).run(inputs)


def run_node(
    node: onnx.NodeProto, inputs: Sequence[Any], device: str = "CPU", outputs_info: Any = None, **options: Any
) -> tuple[Any, ...]:
    """Run one node on a list of arrays, at the newest opset unless `opset_version` is given."""
    if not isinstance(node, onnx.NodeProto) or not isinstance(inputs, list | tuple):
        given = f"{type(node).__name__} and {type(inputs).__name__}"
        raise ArgumentError(f"run_node takes a NodeProto and a list of arrays, but got {given}.")
    if len(names := [name for name in node.input if name]) != len(inputs):
        raise ArgumentError(f"this node's inputs are {names}, but it was given {len(inputs)}.")
    arrays = dict(zip(names, map(np.asarray, inputs), strict=True))
    declared = [
        onnx.helper.make_tensor_value_info(name, onnx.helper.np_dtype_to_tensor_dtype(array.dtype), None)
        for name, array in arrays.items()
    ]
    outputs = [onnx.ValueInfoProto(name=name) for name in node.output if name]
    opset = onnx.helper.make_opsetid("", options.get("opset_version", NEWEST_OPSET))
    graph = onnx.helper.make_graph([node], node.op_type, declared, outputs)
    return run_model(onnx.helper.make_model(graph, opset_imports=[opset]), arrays, device)
