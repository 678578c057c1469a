"""Tensor, an immutable array on a device, and Variable, the one mutable kind."""

from __future__ import annotations

import copy
import itertools
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, Self
from weakref import WeakKeyDictionary

import numpy as np

from minidl.core import conversion, dispatch, elementwise, matmul, reductions, shapes, status, ufuncs
from minidl.core.alarms import ring
from minidl.core.arguments import Axes, flag
from minidl.core.device import Buffer, Device
from minidl.core.device import device as find_device
from minidl.core.errors import ArgumentError, DTypeError, ShapeError, StateError, TraceError
from minidl.core.graph import Trace, Value, escaped, tracing
from minidl.core.interrupts import uninterrupted
from minidl.core.spec import FLOATS, Array, DType, Shape, Spec, as_dtype, widened

if TYPE_CHECKING:
    from minidl.core.loss_scale import LossScale
    from minidl.core.tape import Origin

__all__ = ["Tensor", "Variable", "elementwise", "find_device", "shapes"]

_ids = itertools.count()


class Tensor:
    """An immutable array on a device. Make one with `md.tensor`.

    As in NumPy it has `shape`, `dtype`, `ndim`, `size`, `T`, arithmetic, comparisons, `@` and slicing, and the methods
    `astype`, `reshape`, `transpose`, `sum`, `mean`, `max`, `min` and `argmax`. `to_device` copies it from its `device`.
    """

    __slots__ = ("__weakref__", "_buffer", "_device", "_id", "_number", "_origin", "_spec", "_trace", "_value")

    def __init__(self, spec: Spec, device: Device | None = None, buffer: Buffer | None = None) -> None:
        if type(spec) is not Spec:
            raise ArgumentError("a Tensor is not made by calling its class. Use md.tensor(values, device).")
        self._spec = spec
        self._device = device  # None only while tracing, for what a plain call would hold as a NumPy array or a number
        self._buffer = buffer
        self._id = next(_ids)
        self._trace: Trace | None = None
        self._value: Value | None = None
        self._number = False  # whether it stands for a Python number, which takes the dtype of what it meets
        self._origin: Origin | None = None  # set on a gradient that a Tape gave

    @staticmethod
    def _traced(trace: Trace, value: Value, device: Device | None, number: bool = False) -> Tensor:
        tensor = Tensor(value.spec, device, None)
        tensor._trace, tensor._value, tensor._number = trace, value, number
        return tensor

    def _copy_as(self, kind: type) -> Tensor:
        """The same tensor as an object of another class with the same slots."""
        twin: Tensor = object.__new__(kind)
        for name in Tensor.__slots__[1:]:
            setattr(twin, name, getattr(self, name))
        return twin

    @property
    def shape(self) -> Shape:
        return self._spec.shape

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def size(self) -> int:
        return self._spec.size

    @property
    def device(self) -> Device:
        return self._device or (self._trace and self._trace.device) or find_device("cpu")

    @property
    def _storage(self) -> Buffer:
        if self._buffer is None:
            _refuse_read(self)
        return self._buffer

    def numpy(self) -> Array:
        """A copy of the values."""
        buffer = self._storage
        status.raise_if_set(self.device)
        return self.device.read(buffer, self._spec)

    def item(self) -> Any:
        """The one value, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"only a tensor of one element is a Python number, but this has shape {self.shape}.")
        return self.numpy().item()

    def to_device(self, device: str | Device) -> Tensor:
        return conversion.move(self, find_device(device))

    def astype(self, dtype: Any) -> Tensor:
        return elementwise.astype(self, as_dtype(dtype))

    def reshape(self, *shape: Any) -> Tensor:
        return shapes.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return shapes.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Tensor:
        return shapes.transpose(self)

    def sum(self, axis: Axes = None, *, keepdims: bool = False, **numpy: Any) -> Tensor:
        return reductions.sum(ufuncs.plain(self, numpy), axis, keepdims=keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False, **numpy: Any) -> Tensor:
        return reductions.mean(ufuncs.plain(self, numpy), axis, keepdims=keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False, **numpy: Any) -> Tensor:
        return reductions.max(ufuncs.plain(self, numpy), axis, keepdims=keepdims)

    def min(self, axis: Axes = None, *, keepdims: bool = False, **numpy: Any) -> Tensor:
        return reductions.min(ufuncs.plain(self, numpy), axis, keepdims=keepdims)

    def argmax(self, axis: int | None = None, *, keepdims: bool = False) -> Tensor:
        return reductions.argmax(self, axis, keepdims=keepdims)

    def __len__(self) -> int:
        if not self.shape:
            raise DTypeError("a tensor of no dimensions has no length.")
        return self.shape[0]

    def __iter__(self) -> Iterator[Tensor]:
        return (self[row] for row in range(len(self)))

    def __repr__(self) -> str:
        values = "traced" if self._buffer is None else str(self.device.read(self._buffer, self._spec))
        return f"{type(self).__name__}({values}, shape={self.shape}, dtype={self.dtype}, device={self.device})"

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if format_spec else repr(self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        ufuncs.refuse_copy_with_gradient(self)
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return ufuncs.call(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return ufuncs.call_function(function, inputs, options)

    def __dlpack__(self, **options: Any) -> Any:
        ufuncs.refuse_copy_with_gradient(self)
        buffer = self._storage
        status.raise_if_set(self.device)
        return self.device.view(buffer, self._spec).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.device.view(self._storage, self._spec).__dlpack_device__()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __copy__(self) -> Self:
        return self.__deepcopy__({})

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("tensors and layers cannot be pickled. Use .numpy(), state_dict() or md.save.")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise StateError("part of a tensor cannot be assigned to. Make a new one with ops.where or ops.concatenate.")

    __hash__ = object.__hash__

    # fmt: off
    def __bool__(self) -> bool: return bool(self.item())
    def __int__(self) -> int: return int(self.item())
    def __float__(self) -> float: return float(self.item())
    def __getitem__(self, index: Any) -> Tensor: return shapes.index(self, index)
    def __pos__(self) -> Tensor: return self
    def __neg__(self) -> Tensor: return elementwise.primitive("negative", self)
    def __abs__(self) -> Tensor: return elementwise.primitive("abs", self)
    def __invert__(self) -> Tensor: return elementwise.primitive("logical_not", self)
    def __add__(self, other: Any) -> Tensor: return elementwise.primitive("add", self, other)
    def __radd__(self, other: Any) -> Tensor: return elementwise.primitive("add", other, self)
    def __sub__(self, other: Any) -> Tensor: return elementwise.primitive("subtract", self, other)
    def __rsub__(self, other: Any) -> Tensor: return elementwise.primitive("subtract", other, self)
    def __mul__(self, other: Any) -> Tensor: return elementwise.primitive("multiply", self, other)
    def __rmul__(self, other: Any) -> Tensor: return elementwise.primitive("multiply", other, self)
    def __truediv__(self, other: Any) -> Tensor: return elementwise.primitive("divide", self, other)
    def __rtruediv__(self, other: Any) -> Tensor: return elementwise.primitive("divide", other, self)
    def __floordiv__(self, other: Any) -> Tensor: return elementwise.primitive("floor_divide", self, other)
    def __rfloordiv__(self, other: Any) -> Tensor: return elementwise.primitive("floor_divide", other, self)
    def __mod__(self, other: Any) -> Tensor: return elementwise.primitive("remainder", self, other)
    def __rmod__(self, other: Any) -> Tensor: return elementwise.primitive("remainder", other, self)
    def __pow__(self, other: Any) -> Tensor: return elementwise.power(self, other)
    def __rpow__(self, other: Any) -> Tensor: return elementwise.power(other, self)
    def __matmul__(self, other: Any) -> Tensor: return matmul.matmul(self, other)
    def __rmatmul__(self, other: Any) -> Tensor: return matmul.matmul(other, self)
    def __and__(self, other: Any) -> Tensor: return elementwise.primitive("logical_and", self, other)
    def __rand__(self, other: Any) -> Tensor: return elementwise.primitive("logical_and", other, self)
    def __or__(self, other: Any) -> Tensor: return elementwise.primitive("logical_or", self, other)
    def __ror__(self, other: Any) -> Tensor: return elementwise.primitive("logical_or", other, self)
    def __lt__(self, other: Any) -> Tensor: return elementwise.primitive("less", self, other)
    def __le__(self, other: Any) -> Tensor: return elementwise.primitive("less_equal", self, other)
    def __gt__(self, other: Any) -> Tensor: return elementwise.primitive("less", other, self)
    def __ge__(self, other: Any) -> Tensor: return elementwise.primitive("less_equal", other, self)
    # fmt: on

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return elementwise.primitive("equal", self, other) if conversion.is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return elementwise.not_equal(self, other) if conversion.is_operand(other) else NotImplemented


def _refuse_read(tensor: Tensor) -> NoReturn:
    if (trace := tracing.get()) is None:
        raise escaped()
    trace.wanted.append(tensor)
    package = str(Path(__file__).parents[1])
    frames = [frame for frame in traceback.extract_stack() if not frame.filename.startswith(package)]
    line = next(frame for frame in reversed(frames) if Path(np.__file__).parent not in Path(frame.filename).parents)
    as_index = " To index a NumPy array by it, use ops.take." if tensor.dtype.kind == "i" else ""
    raise TraceError(
        f"{line.filename}, line {line.lineno} (`{line.line}`) reads the value of a {tensor._spec} tensor inside a "
        "compiled function, where values do not exist yet. Return the tensor and read it outside, or use ops.where."
        + as_index
    )


class Variable(Tensor):
    """A tensor that can be assigned to: a weight, a running statistic, an optimiser's state.

    It keeps its buffer for as long as it stays on a device, so compiled functions see every assignment. An op
    with nothing to do, such as `astype` to its own type, may return the Variable itself; `ops.stop_gradient` copies it.
    """

    __slots__ = (
        "_is_parameter",
        "_loss_scale",
        "_may_be_idle",
        "_saved_as",
        "_slots",
        "_trainable",
        "_version",
    )

    def __init__(self, value: Any, trainable: bool = True, *, device: str | Device | None = None) -> None:
        array = value.numpy() if isinstance(value, Tensor) else conversion.as_array(value)
        self._id, self._trace, self._value, self._number, self._origin = next(_ids), None, None, False, None
        self._is_parameter = self._trainable = _checked_trainable(trainable, array.dtype)
        self._loss_scale: LossScale | None = None  # its model's, from the first backward pass in fp16
        self._may_be_idle = False  # whether a compiled Accumulator may give it zeros in place of no gradient
        self._saved_as: str | None = None  # its name in the latest checkpoint that its layer took part in
        self._version = 0
        self._slots: WeakKeyDictionary[Any, dict[str, Variable]] = WeakKeyDictionary()  # by optimiser
        home = find_device(device or (value.device if isinstance(value, Tensor) else "cpu"))
        self._rehouse(conversion.upload(array, home))

    def _rehouse(self, tensor: Tensor) -> None:
        self._spec, self._device, self._buffer = tensor._spec, tensor._device, tensor._buffer
        self._version += 1
        ring(self)

    @property
    def trainable(self) -> bool:
        """Whether it gets gradients and updates. It can be set, to freeze or train this one Variable."""
        return self._trainable

    @trainable.setter
    def trainable(self, trainable: bool) -> None:
        self._trainable = _checked_trainable(trainable, self.dtype)
        self._is_parameter |= self._trainable
        ring(self)

    def assign(self, value: Any) -> Self:
        """Overwrite the values with a tensor, an array or a number."""
        trace = tracing.get()
        if not isinstance(value, Tensor):
            value = conversion.as_array(value, self.dtype)
        if value.shape not in (self.shape, ()):
            raise ShapeError(f"a Variable of shape {self.shape} cannot be assigned a value of shape {value.shape}.")
        for tape in dispatch.open_tapes.get():
            tape._note_assignment(self)
        if trace is None and not isinstance(value, Tensor):
            self.device.write(self._storage, self._spec, np.broadcast_to(value, self.shape))
        else:
            with dispatch.untaped():
                _, source = conversion.operands(self, value)
                source = shapes.broadcast_to(source, self.shape)
                if source._spec != self._spec or isinstance(source, Variable):
                    source = elementwise.convert(source, self.dtype)
            if trace is None:
                self.device.copy(self._storage, source._storage)
            else:
                trace.read(self)
                trace.graph.writes[self] = trace.value_of(source)
        self._version += 1
        return self

    def _refuse_update(self, other: Any) -> NoReturn:
        """Python would otherwise bind the name to a plain Tensor, and the layer would silently lose its parameter."""
        raise StateError("a Variable is updated with assign, not with -= and the like. Try w.assign(w - step).")

    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __imatmul__ = _refuse_update

    def numpy(self) -> Array:
        if tracing.get() is not None:  # a replay would not read it again
            _refuse_read(self)
        return super().numpy()

    def to_device(self, device: str | Device) -> Self:
        """Move this Variable, with its optimiser state. It stays the same object."""
        relocate([self], find_device(device))
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        with dispatch.untraced():
            twin = type(self)(self, self._is_parameter)
        twin._loss_scale = copy.deepcopy(self._loss_scale, memo)
        twin._trainable = self._trainable
        return twin


def _checked_trainable(trainable: bool, dtype: DType) -> bool:
    if flag("trainable", trainable) and dtype not in FLOATS:
        raise DTypeError(f"a trainable Variable holds floats, but got {dtype}. Pass trainable=False.")
    return bool(trainable)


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
                    moves.append((variable, conversion.upload(array, device or variable.device)))
    trace = tracing.get()
    if trace is not None and any(variable in trace.graph.reads for variable, _ in moves):
        raise TraceError("a compiled function cannot move or convert a Variable that it uses. Do that before the call.")
    if not moves:
        return
    with uninterrupted():
        for variable, tensor in moves:
            variable._rehouse(tensor)
