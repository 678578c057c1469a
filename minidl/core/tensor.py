"""Tensor, an immutable array on a device, and Variable, the one mutable kind."""

from __future__ import annotations

import copy
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from typing import Any, NoReturn, Protocol, Self
from weakref import WeakKeyDictionary, ref

import numpy as np

from minidl.core.alarms import ring
from minidl.core.device import Buffer, Device
from minidl.core.device import device as find_device
from minidl.core.tensor_methods import Indexer, Methods
from minidl.ir import bounds
from minidl.ir.dtypes import FLOATS, Array, DType, as_dtype
from minidl.ir.graph import Value
from minidl.ir.layout import Order, order_of, row_major
from minidl.ir.spec import Shape, Spec
from minidl.support.arguments import flag
from minidl.support.errors import ArgumentError, DTypeError, ShapeError, StateError
from minidl.support.torch_names import Size


class TraceLike(Protocol):
    """What a tensor needs of the trace that it belongs to."""

    device: Device | None
    watched: list[ref[Tensor]] | None


NUMBERS = (bool, int, float, np.number, np.bool_)
LARGEST_EMPTY = 2**60  # NumPy multiplies an empty array's other sizes by the bytes of an element, in 63 bits.
_ids = itertools.count()
_blank = object.__new__
_ops: Methods[Tensor, Variable]


def next_number() -> int:
    """Return a number that is above those of all the tensors so far, and below those of all later ones."""
    return next(_ids)


def implement(methods: Methods[Tensor, Variable]) -> None:
    """Give tensors their methods. Importing `minidl` does this once."""
    global _ops
    _ops = methods


def _method(name: str) -> Callable[..., Tensor]:
    """Return the method that calls the function of this name in `minidl.ops`."""

    def method(self: Tensor, *arguments: Any, **options: Any) -> Tensor:
        return _ops.method(name, self, *arguments, **options)

    method.__name__ = name
    return method


class Tensor:
    """An immutable array on a device. Make one with `md.tensor`.

    As in NumPy it has `shape`, `dtype`, `ndim`, `size`, `T`, `mT`, the operators, and indexing by slices, arrays and
    masks. These functions of `ops` are methods too: `all`, `any`, `argmax`, `argmin`, `argsort`, `astype`, `clip`,
    `cumprod`, `cumsum`, `diagonal`, `flatten`, `max`, `mean`, `min`, `prod`, `ravel`, `reshape`, `round`, `squeeze`,
    `std`, `sum`, `swapaxes`, `transpose` and `var`. `to_device` copies it from its `device`.
    """

    __slots__ = (
        "__weakref__",
        "_bounds",
        "_buffer",
        "_device",
        "_id",
        "_lender",
        "_number",
        "_origin",
        "_spec",
        "_trace",
        "_value",
    )
    _is_python_number = False  # Only a compiled function's stand-in for one says otherwise.

    def __init__(self, spec: Spec, device: Device | None = None, buffer: Buffer | None = None) -> None:
        if type(spec) is not Spec:
            raise ArgumentError("a Tensor is not made by calling its class. Use md.tensor(values, device).")
        if 0 in spec.shape and math.prod(filter(None, spec.shape)) >= LARGEST_EMPTY:
            raise ShapeError(f"shape {spec.shape} is too large, even for a tensor without elements.")
        self._spec = spec
        self._device = device  # It is None only in a trace, for what a plain call would hold as an array or a number.
        self._buffer = buffer
        self._id = next(_ids)
        self._trace: TraceLike | None = None
        self._value: Value | None = None
        self._number = False  # Whether it stands for a Python number, which takes the dtype of what it meets.
        self._origin: Any = None  # A gradient that a Tape gave has its `Origin` here.
        self._lender: Variable | None = None  # The Variable whose buffer this view borrows: see sharing.py.
        self._bounds: bounds.Bounds | None = None  # Known for values that were copied from the host's memory.

    @staticmethod
    def _traced(trace: TraceLike, value: Value, device: Device | None, number: bool = False) -> Tensor:
        tensor = Tensor(value.spec, device, None)
        tensor._trace, tensor._value, tensor._number = trace, value, number
        if trace.watched is not None:
            trace.watched.append(ref(tensor))
        return tensor

    def _copy_as(self, kind: type) -> Tensor:
        """The same tensor as an object of another class with the same slots."""
        twin: Tensor = object.__new__(kind)
        Tensor._become(twin, self)
        return twin

    def _become(self, other: Tensor) -> None:
        """Make this object stand for another tensor."""
        for name in Tensor.__slots__[1:]:
            setattr(self, name, getattr(other, name))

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
        return Size(self._spec.size)

    @property
    def device(self) -> Device:
        return self._device or (self._trace and self._trace.device) or find_device("cpu")

    @property
    def _storage(self) -> Buffer:
        if self._buffer is None:
            _ops.refuse_read(self)
        return self._buffer

    def numpy(self) -> Array:
        """A copy of the values."""
        return _ops.read(self)

    def item(self) -> Any:
        """The one value, as a Python number."""
        if self.size != 1:
            raise ShapeError(f"only a tensor of one element is a Python number, but this has shape {self.shape}.")
        return self.numpy().item()

    def tolist(self) -> Any:
        """The values, as nested lists of Python numbers."""
        return self.numpy().tolist()

    def to_device(self, device: str | Device) -> Tensor:
        return _ops.move(self, find_device(device))

    def astype(self, dtype: Any) -> Tensor:
        dtype = as_dtype(dtype)
        return self if self.dtype == dtype and not self._number else self._converted(dtype)

    def _converted(self, dtype: DType, order: Order | None = None) -> Tensor:
        """Return a dense copy in this type, even if it is already this one's."""
        return _ops.convert(self, dtype, order)

    def reshape(self, *shape: Any) -> Tensor:
        return _ops.reshape(self, shape[0] if len(shape) == 1 else shape)

    def transpose(self, *axes: Any) -> Tensor:
        return _ops.transpose(self, axes[0] if len(axes) == 1 else axes or None)

    @property
    def T(self) -> Tensor:
        return _ops.transpose(self, None)

    @property
    def mT(self) -> Tensor:
        return _ops.method("matrix_transpose", self)

    @property
    def at(self) -> Indexer[Tensor]:
        """`x.at[index].set(values)` is a new tensor with these values at any index that `x[index]` takes.

        `add`, `multiply`, `max` and `min` combine them with the old ones. Where the index names an element twice,
        those apply both values, and `set` the last.
        """
        return _ops.at(self)

    sum, mean, var, std, prod = map(_method, ("sum", "mean", "var", "std", "prod"))
    max, min, argmax, argmin, any, all = map(_method, ("max", "min", "argmax", "argmin", "any", "all"))
    cumsum, cumprod, argsort, clip, round = map(_method, ("cumsum", "cumprod", "argsort", "clip", "round"))
    flatten, ravel, squeeze, swapaxes, diagonal = map(_method, ("flatten", "ravel", "squeeze", "swapaxes", "diagonal"))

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

    def __float__(self) -> float:
        _ops.refuse_store_with_gradient(self, sys._getframe().f_back)
        return float(self.item())

    def __index__(self) -> int:
        if self.shape or self.dtype.kind not in "iu":
            raise DTypeError(f"only one integer of no dimensions is an index, but this tensor is {self._spec}.")
        return int(self.item())

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        _ops.refuse_copy_with_gradient(self)
        return np.asarray(self.numpy(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        return _ops.call_ufunc(ufunc, method, inputs, options)

    def __array_function__(self, function: Any, types: Any, inputs: Any, options: Any) -> Any:
        return _ops.call_function(self, function, inputs, options)

    def __dlpack__(self, **options: Any) -> Any:
        _ops.refuse_copy_with_gradient(self)
        self._bounds = None  # The other library can write to it.
        return _ops.export(self).__dlpack__(**options)

    def __dlpack_device__(self) -> Any:
        return self.device.view(self._storage, Spec((min(self.size, 1),), self.dtype)).__dlpack_device__()

    def __deepcopy__(self, memo: object) -> Self:
        return self

    def __copy__(self) -> Self:
        return self.__deepcopy__({})

    def __reduce__(self) -> NoReturn:
        raise ArgumentError("tensors and layers cannot be pickled. Use .numpy(), state_dict() or md.save.")

    def __setitem__(self, index: Any, value: Any) -> NoReturn:
        raise StateError("part of a tensor cannot be assigned to. Make a new one: x = x.at[index].set(value).")

    __hash__ = object.__hash__

    # fmt: off
    def __bool__(self) -> bool: return bool(self.item())
    def __int__(self) -> int: return int(self.item())
    def __round__(self, digits: int | None = None) -> Any: return round(self.item(), digits)
    def __contains__(self, value: Any) -> bool: return is_operand(value) and bool((self == value).any())
    def __getitem__(self, index: Any) -> Tensor: return _ops.subscript(self, index)
    def __pos__(self) -> Tensor: return self
    def __neg__(self) -> Tensor: return _ops.primitive("negative", self)
    def __abs__(self) -> Tensor: return _ops.primitive("abs", self)
    def __invert__(self) -> Tensor: return _ops.primitive("invert", self)
    def __add__(self, other: Any) -> Tensor: return _ops.primitive("add", self, other)
    def __radd__(self, other: Any) -> Tensor: return _ops.primitive("add", other, self)
    def __sub__(self, other: Any) -> Tensor: return _ops.primitive("subtract", self, other)
    def __rsub__(self, other: Any) -> Tensor: return _ops.primitive("subtract", other, self)
    def __mul__(self, other: Any) -> Tensor: return _ops.primitive("multiply", self, other)
    def __rmul__(self, other: Any) -> Tensor: return _ops.primitive("multiply", other, self)
    def __truediv__(self, other: Any) -> Tensor: return _ops.primitive("divide", self, other)
    def __rtruediv__(self, other: Any) -> Tensor: return _ops.primitive("divide", other, self)
    def __floordiv__(self, other: Any) -> Tensor: return _ops.primitive("floor_divide", self, other)
    def __rfloordiv__(self, other: Any) -> Tensor: return _ops.primitive("floor_divide", other, self)
    def __mod__(self, other: Any) -> Tensor: return _ops.primitive("remainder", self, other)
    def __rmod__(self, other: Any) -> Tensor: return _ops.primitive("remainder", other, self)
    def __pow__(self, other: Any) -> Tensor: return _ops.power(self, other)
    def __rpow__(self, other: Any) -> Tensor: return _ops.power(other, self)
    def __matmul__(self, other: Any) -> Tensor: return _ops.matmul(self, other)
    def __rmatmul__(self, other: Any) -> Tensor: return _ops.matmul(other, self)
    def __and__(self, other: Any) -> Tensor: return _ops.primitive("bitwise_and", self, other)
    def __rand__(self, other: Any) -> Tensor: return _ops.primitive("bitwise_and", other, self)
    def __or__(self, other: Any) -> Tensor: return _ops.primitive("bitwise_or", self, other)
    def __ror__(self, other: Any) -> Tensor: return _ops.primitive("bitwise_or", other, self)
    def __xor__(self, other: Any) -> Tensor: return _ops.primitive("bitwise_xor", self, other)
    def __rxor__(self, other: Any) -> Tensor: return _ops.primitive("bitwise_xor", other, self)
    def __lshift__(self, other: Any) -> Tensor: return _ops.primitive("left_shift", self, other)
    def __rlshift__(self, other: Any) -> Tensor: return _ops.primitive("left_shift", other, self)
    def __rshift__(self, other: Any) -> Tensor: return _ops.primitive("right_shift", self, other)
    def __rrshift__(self, other: Any) -> Tensor: return _ops.primitive("right_shift", other, self)
    def __lt__(self, other: Any) -> Tensor: return _ops.primitive("less", self, other)
    def __le__(self, other: Any) -> Tensor: return _ops.primitive("less_equal", self, other)
    def __gt__(self, other: Any) -> Tensor: return _ops.primitive("less", other, self)
    def __ge__(self, other: Any) -> Tensor: return _ops.primitive("less_equal", other, self)
    # fmt: on

    def __eq__(self, other: Any) -> Tensor:  # type: ignore[override]
        return _ops.primitive("equal", self, other) if is_operand(other) else NotImplemented

    def __ne__(self, other: Any) -> Tensor:  # type: ignore[override]
        return _ops.primitive("not_equal", self, other) if is_operand(other) else NotImplemented


def new_tensor(spec: Spec, device: Device | None, buffer: Buffer | None) -> Tensor:
    """Return `Tensor(spec, device, buffer)` in half the time, for a spec that another tensor has had."""
    x = _blank(Tensor)
    x._spec, x._device, x._buffer = spec, device, buffer
    x._id, x._number = next(_ids), False
    x._trace = x._value = x._origin = x._lender = x._bounds = None
    return x


class Variable(Tensor):
    """A tensor that can be assigned to: a weight, a running statistic, an optimiser's state.

    Compiled functions see every assignment, and a tensor that was computed from it, a slice included, sees none. An op
    with nothing to do, such as `astype` to its own type, may return the Variable itself; `ops.stop_gradient` copies it.
    """

    __slots__ = (
        "_borrowers",
        "_exported",
        "_is_parameter",
        "_loss_scale",
        "_may_be_idle",
        "_missing_from",
        "_narrowed",
        "_saved_as",
        "_slots",
        "_trainable",
        "_version",
    )

    def __init__(self, value: Any, trainable: bool = True, *, device: str | Device | None = None) -> None:
        array = value.numpy() if isinstance(value, Tensor) else _ops.as_array(value)
        home = find_device(device or (value.device if isinstance(value, Tensor) else "cpu"))
        held = upload(array, home, value._spec.order if isinstance(value, Variable) else row_major(array.ndim))
        super().__init__(held._spec)
        self._borrowers: dict[int, ref[Tensor]] = {}  # Its views, by their numbers.
        self._exported = False  # Whether another library may share its buffer.
        self._is_parameter = self._trainable = _checked_trainable(trainable, array.dtype)
        self._loss_scale: Any = None  # Its model's LossScale, from the first backward pass in fp16 on.
        self._may_be_idle = False  # Whether a compiled Accumulator may give it zeros in place of no gradient.
        self._missing_from: tuple[Variable, ...] = ()  # A `parameters()` from before its layer was first used.
        self._saved_as: str | None = None  # Its name in the latest checkpoint that its layer took part in.
        self._version = 0
        self._slots: WeakKeyDictionary[Any, dict[str, Variable]] = WeakKeyDictionary()  # Each optimiser's state.
        self._rehouse(held)

    @staticmethod
    def _zeros(spec: Spec, device: Device) -> Variable:
        """Return an untrainable Variable of zeros that lies as a dense spec says."""
        variable = Variable(spec.zeros(), trainable=False, device=device)
        variable._spec = spec
        return variable

    def _rehouse(self, tensor: Tensor) -> None:
        self._spec, self._device, self._buffer = tensor._spec, tensor._device, tensor._buffer
        self._narrowed: Any = None  # Its copy in 16 bits: see weight_casts.py.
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
        _ops.assign(self, value)
        return self

    def _refuse_update(self, other: Any) -> NoReturn:
        """Python would otherwise bind the name to a plain Tensor, and the layer would silently lose its parameter."""
        raise StateError("a Variable is updated with assign, not with -= and the like. Try w.assign(w - step).")

    __iand__ = __ior__ = __ixor__ = __ilshift__ = __irshift__ = _refuse_update
    __iadd__ = __isub__ = __imul__ = __itruediv__ = __ifloordiv__ = __imod__ = __ipow__ = __imatmul__ = _refuse_update

    def to_device(self, device: str | Device) -> Self:
        """Move this Variable, with its optimiser state. It stays the same object."""
        _ops.relocate([self], find_device(device))
        return self

    def __deepcopy__(self, memo: Any) -> Self:
        twin: Self = _ops.duplicate(self)
        twin._loss_scale = copy.deepcopy(self._loss_scale, memo)
        twin._trainable = self._trainable
        return twin


def _checked_trainable(trainable: bool, dtype: DType) -> bool:
    if flag("trainable", trainable) and dtype not in FLOATS:
        raise DTypeError(f"a trainable Variable holds floats, but got {dtype}. Pass trainable=False.")
    return bool(trainable)


def upload(array: Array, device: Device, order: Order | None = None) -> Tensor:
    """Return a dense copy of an array on a device, by default in the array's own order, which is the cheapest."""
    if order is None and array.flags.c_contiguous:
        spec = Spec(array.shape, array.dtype)
    else:
        spec = Spec.dense(array.shape, array.dtype, order or order_of(array.shape, array.strides))
    buffer = device.allocate(spec.nbytes)
    device.write(buffer, spec, array)
    tensor = Tensor(spec, device, buffer)
    if not device.on_host:
        tensor._bounds = bounds.worth_noting(array)
    return tensor


def is_operand(value: object) -> bool:
    return isinstance(value, (Tensor, np.ndarray, list, tuple, *NUMBERS))
