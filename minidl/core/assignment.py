"""Changing Variables: their values, their device and their type."""

from typing import Any

import numpy as np

from minidl.core import conversion, dispatch, elementwise, shapes, sharing
from minidl.core.device import Device
from minidl.core.recording import spoil_recording
from minidl.core.tensor import Tensor, Variable, upload
from minidl.core.trace import tracing
from minidl.ir.dtypes import FLOATS, DType, widened
from minidl.support.errors import ShapeError, TraceError
from minidl.support.interrupts import uninterrupted


def assign(variable: Variable, value: Any) -> None:
    """Overwrite a Variable's values or, if a trace is open, record that they are overwritten."""
    trace = tracing.get()
    spoil_recording()
    if not isinstance(value, Tensor):
        value = conversion.array_or_tensor(value, variable.dtype)
    elif value._number:
        value = Tensor.astype(value, variable.dtype)
    if value.shape not in (variable.shape, ()):
        raise ShapeError(f"a Variable of shape {variable.shape} cannot be assigned a value of shape {value.shape}.")
    for tape in dispatch.open_tapes.get():
        tape._note_assignment(variable)
    if trace is None and not isinstance(value, Tensor):
        sharing.before_writing(variable)
        variable.device.write(variable._storage, variable._spec, np.broadcast_to(value, variable.shape))
    else:
        with dispatch.untaped():
            _, source = conversion.operands(variable, value)
            source = shapes.broadcast_to(source, variable.shape)
            if trace is None and (source._spec != variable._spec or source is variable):
                source = elementwise.convert(source, variable.dtype, variable._spec.order)
            elif trace is not None and (source.dtype != variable.dtype or isinstance(source, Variable)):
                source = elementwise.convert(source, variable.dtype)
        if trace is None:
            sharing.before_writing(variable)
            variable.device.copy(variable._storage, source._storage)
        else:
            trace.read(variable)
            trace.graph.writes[variable] = trace.value_of(source)
    variable._version += 1


def duplicate(variable: Variable) -> Variable:
    """Return a new Variable with the same values, also while a trace is open."""
    with dispatch.untraced():
        return type(variable)(variable, variable._is_parameter)


def relocate(variables: list[Variable], device: Device | None = None, dtype: DType | None = None) -> None:
    """Move Variables and their optimiser state, or change their float type: all of them or, on an error, none.

    Only parameters take a 16-bit type. Statistics and optimiser state stay in 32 bits.
    """
    moves = []
    with dispatch.untraced():
        for owner in variables:
            slots = [slot for state in owner._slots.values() for slot in state.values()]
            for variable in (owner, *slots):
                retyped = variable.dtype
                if dtype is not None and retyped in FLOATS:
                    # In 16 bits a running variance would overflow, and Adam's squares would round to zero.
                    retyped = dtype if variable._is_parameter else widened(dtype)
                if variable._device is not (device or variable._device) or retyped != variable.dtype:
                    array = variable.numpy().astype(retyped, copy=False)
                    moves.append((variable, upload(array, device or variable.device, variable._spec.order)))
    trace = tracing.get()
    if trace is not None and any(variable in trace.graph.reads for variable, _ in moves):
        raise TraceError("a compiled function cannot move or convert a Variable that it uses. Do that before the call.")
    if not moves:
        return
    with uninterrupted():
        for variable, tensor in moves:
            variable._rehouse(tensor)
