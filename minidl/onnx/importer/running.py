"""Running steps. A value is a Tensor or, if shapes and constants alone decide it, an array on the host.

What is on the host is computed at once, even under a trace, so shape arithmetic leaves nothing in a compiled program.
"""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from minidl import ops
from minidl.core import shapes
from minidl.core.conversion import placed
from minidl.core.device import Buffer, Device
from minidl.core.dispatch import untraced
from minidl.core.settings import in_scope
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.devices.base import HostDevice
from minidl.devices.reference import numpy_solvers
from minidl.ir.dtypes import FLOATS, Array, DType
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.onnx.importer.steps import Step, Subgraph
from minidl.onnx.narrow_types import limits_of
from minidl.onnx.operators.sequences import TensorList
from minidl.onnx.operators.table import Operand, read
from minidl.support.errors import FileError, MinidlError

MOST_HOST_BYTES = 2**31  # One pass over a model computes at most this much from constants and shapes.

Values = dict[str, Any]


def _within_limit(nbytes: int) -> int:
    if nbytes > MOST_HOST_BYTES:
        raise FileError(f"the model asks for {nbytes:,} bytes of computed constants, but minidl's limit is 2 GiB.")
    return nbytes


class _Host(HostDevice):
    """The device on which constants and shapes are computed. It refuses what a damaged file may ask for."""

    def allocate(self, nbytes: int) -> Buffer:
        return super().allocate(_within_limit(nbytes))

    def read(self, buffer: Buffer, spec: Spec) -> Array:
        _within_limit(spec.size * spec.dtype.itemsize)  # A broadcast takes no memory until it is read.
        return super().read(buffer, spec)


@functools.cache
def _host() -> Device:
    return _Host("host", "plain NumPy", f"NumPy {np.__version__}", numpy_solvers())


def _as_tensor(value: Any, device: Device | None, float_dtype: DType | None = None) -> Any:
    """Return an array as a tensor. A single number keeps its type, as an epsilon may be too small for the layer's."""
    if not isinstance(value, np.ndarray):
        return value
    if value.size == 1 and tracing.get() is not None:  # The compiler can fold a fill.
        return shapes.full(value.shape, value.item(), value.dtype, device)
    x = placed(value, device, None)
    return x if x.size == 1 else _converted(x, float_dtype)


def _converted(value: Any, float_dtype: DType | None) -> Any:
    """Return floats in the layer's type. A mask of float32's lowest value stays finite, or its softmax could be NaN."""
    if float_dtype is None or isinstance(value, TensorList) or value.dtype not in FLOATS:
        return value
    if value.dtype.itemsize > float_dtype.itemsize:
        library, most = np if isinstance(value, np.ndarray) else ops, float(limits_of(float_dtype).max)
        value = library.where(library.isinf(value), value, library.clip(value, -most, most))
    return value.astype(float_dtype)


@contextmanager
def _naming(step: Step) -> Iterator[None]:
    where = f"the {step.op_type} node {step.name!r}"
    try:
        yield
    except MinidlError as error:
        error.args = (f"in {where}, {error.args[0]}",)
        raise
    except (ArithmeticError, AttributeError, LookupError, TypeError, ValueError) as error:
        raise FileError(
            f"{where} does not fit its inputs ({error}). Check their shapes, or export the model again."
        ) from error


class _Body(NamedTuple):
    """A subgraph as a function, which also sees the values around its node."""

    subgraph: Subgraph
    around: Values
    device: Device | None
    dtype: DType | None
    training: bool

    def __call__(self, *inputs: Any) -> list[Any]:
        values = {name: self.around[name] for name in self.subgraph.captured}
        values.update(zip(self.subgraph.inputs, inputs, strict=True))
        return Pass(values, *self[2:]).values_after(self.subgraph.steps, self.subgraph.outputs)

    def tensors(self, values: Sequence[Any]) -> list[Tensor]:
        return [_as_tensor(value, self.device, self.dtype) for value in values]


def _call(step: Step, values: Values, device: Device | None, dtype: DType | None, training: bool) -> list[Any]:
    operator = step.operator
    as_given = {n for n, parameter in enumerate(operator.parameters.values()) if parameter.annotation is Operand}
    operands = [values[name] if name else None for name in step.operands]
    operands = [x if n in as_given else _as_tensor(x, device, dtype) for n, x in enumerate(operands)]
    context = {"training": training, "device": device}
    keywords = step.attributes | {name: value for name, value in context.items() if operator.takes(name)}
    for keyword, name in step.named.items():
        given = operator.parameters[keyword].annotation is Operand
        keywords[keyword] = values[name] if given else read(values[name], keyword).tolist()
    keywords |= {name: _Body(each, values, device, dtype, training) for name, each in step.subgraphs.items()}
    results = operator.rule(*operands, **keywords)
    return list(results) if isinstance(results, list | tuple) else [results]


def on_host(step: Step, values: Values) -> bool:
    """Whether the host has all a step's inputs. A rule that asks for `training` has effects, and never runs there."""
    return not step.operator.takes("training") and all(isinstance(values.get(x), np.ndarray) for x in step.inputs)


class Pass:
    """One run over a model's steps."""

    def __init__(self, values: Values, device: Device | None, dtype: DType | None, training: bool) -> None:
        self.values, self.device, self.dtype, self.training = values, device, dtype, training
        self.host_bytes = 0

    def take(self, step: Step) -> None:
        with _naming(step):
            if on_host(step, self.values):
                with untraced(), in_scope(Scope()):
                    results = list(map(np.asarray, _call(step, self.values, _host(), None, False)))
            else:
                results = _call(step, self.values, self.device, self.dtype, self.training)
                results = [_converted(y, self.dtype) for y in results]  # The file's casts must not undo `as_type`.
            self.host_bytes = _within_limit(self.host_bytes + sum(y.nbytes for y in results if type(y) is np.ndarray))
            self.values.update(zip(step.outputs, results[: len(step.outputs)], strict=True))

    def run(self, steps: Sequence[Step], outputs: Sequence[str]) -> list[Tensor]:
        return [_as_tensor(y, self.device, self.dtype) for y in self.values_after(steps, outputs)]

    def values_after(self, steps: Sequence[Step], outputs: Sequence[str]) -> list[Any]:
        last_reader = {name: step for step in steps for name in step.inputs if name not in outputs}
        for step in steps:
            self.take(step)
            for name in step.inputs:
                if last_reader.get(name) is step:
                    self.values.pop(name, None)
        return [self.values[name] for name in outputs]
