"""The functions behind the methods and operators of Tensor and Variable."""

from typing import Any

from minidl.core import assignment, conversion, elementwise, shapes, sharing, status
from minidl.core.dispatch import untraced
from minidl.core.recording import spoil_recording
from minidl.core.tensor import Tensor, Variable
from minidl.core.tensor_methods import Methods
from minidl.core.trace import refuse_read, tracing
from minidl.ir.dtypes import Array
from minidl.ops import numpy_dispatch, pointwise, products, subscripts


def _read(x: Tensor) -> Array:
    if isinstance(x, Variable) and tracing.get() is not None:  # A replay would not read it again.
        refuse_read(x)
    if x._buffer is None:
        refuse_read(x)
    spoil_recording()
    status.raise_if_set(x.device)
    return x.device.read(x._buffer, x._spec)  # They are taken together, as another thread may reorder a Variable.


def _export(x: Tensor) -> Any:
    """Return the tensor as an array that shares its memory, unless its strides are such as few libraries take."""
    if isinstance(x, Variable):
        sharing.before_writing(x)
        x._exported = True
    elif x._buffer is not None and x.size and any(stride <= 0 for stride in x._spec.strides):
        with untraced():
            x = elementwise.convert(x, x.dtype)
    sharing.detach(x)
    buffer = x._storage
    status.raise_if_set(x.device)
    return x.device.view(buffer, x._spec)


METHODS = Methods[Tensor, Variable](
    primitive=elementwise.primitive,
    power=pointwise.power,
    matmul=products.matmul,
    subscript=subscripts.subscript,
    at=subscripts.At,
    reshape=shapes.reshape,
    transpose=shapes.transpose,
    method=numpy_dispatch.call_method,
    convert=elementwise.convert,
    move=conversion.move,
    assign=assignment.assign,
    relocate=assignment.relocate,
    duplicate=assignment.duplicate,
    as_array=conversion.as_array,
    read=_read,
    export=_export,
    call_ufunc=numpy_dispatch.call,
    call_function=numpy_dispatch.call_function,
    refuse_read=refuse_read,
    refuse_copy_with_gradient=numpy_dispatch.refuse_copy_with_gradient,
    refuse_store_with_gradient=numpy_dispatch.refuse_store_with_gradient,
)
