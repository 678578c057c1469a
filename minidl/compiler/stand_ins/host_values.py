"""What a traced function is given in place of a float or a NumPy array.

`isinstance` believes an object's `__class__` when its real class does not fit. These classes rely on that, so that the
user's code finds the type that a plain call would have.
"""

from __future__ import annotations

import sys
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, cast

import numpy as np

from minidl.compiler.guards.roles import is_users, module_of
from minidl.compiler.stand_ins import numpy_types
from minidl.compiler.stand_ins.symbols import Symbol
from minidl.core.tensor import Tensor, is_operand
from minidl.core.trace import tracing
from minidl.ir.dtypes import FLOAT64, FLOATS, INTEGERS
from minidl.ops import numpy_dispatch
from minidl.support import tree
from minidl.support.errors import ArgumentError, TraceError


def _tensor_posing_as(kind: Callable[[Any], type], **methods: Any) -> type:
    """A copy of the class Tensor whose objects are of `kind(self)` to the user's code, and tensors to all other code.

    It is no subclass, since the objects of one are tensors to everybody.
    """

    def apparent_class(self: object) -> type:
        frame = sys._getframe(1)
        if frame.f_code.co_name == "__instancecheck__" and frame.f_back:  # It asks for an abstract class's caller.
            frame = frame.f_back
        return kind(self) if is_users(module_of(frame)) else Tensor

    shared = {name: value for name, value in vars(Tensor).items() if name not in Tensor.__slots__}
    return type("Tensor", (), {**shared, **methods, "__class__": property(apparent_class)})


def _is_on_host(x: Any) -> bool:
    """Whether a plain call would have a number or an array in the place of this operand."""
    return type(x) in (_Number, _Scalar, _Array) or (is_operand(x) and not isinstance(x, Tensor))


def _is_numpys(x: Any) -> bool:
    """Whether a plain call would have a NumPy array or scalar in the place of this operand."""
    return type(x) in (_Scalar, _Array) or isinstance(x, np.ndarray | np.generic)


def _numpys_result(tensor: Tensor, operands: Sequence[Any], shared: bool = False) -> Tensor:
    """The array that a tensor stands for. Without axes it is a NumPy scalar, which a tensor takes for a number."""
    from_scalars = not tensor.shape and not any(type(x) is _Array for x in operands)
    array: Any = tensor._copy_as(_Scalar if from_scalars else _Array)
    array._shared, array._number = shared, not tensor.shape
    return cast(Tensor, array)


def _with_own_type(x: Any, also_numbers: bool = False) -> Any:
    """An operand as NumPy sees it, to which a scalar of its own is an array like any other."""
    if type(x) in (_Scalar, _Array) or (also_numbers and type(x) is _Number):
        x = x._copy_as(Tensor)
        x._number = False
    return x


def _call_ufunc(self: Tensor, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
    """NumPy's result, as an array, where a plain call would leave the work to NumPy."""
    if all(map(_is_on_host, inputs)) and method == "__call__" and not options and numpy_dispatch.is_op(ufunc):
        return _numpys_result(numpy_types.call_ufunc(ufunc, tuple(map(_with_own_type, inputs))), inputs)
    return numpy_dispatch.call(ufunc, method, inputs, options)


def _as_operand(symbol: Symbol, beside: Tensor, ufunc: np.ufunc) -> Any:
    """Return an open integer, or what follows from one, as a stand-in that acts as it would beside another."""
    value, dtype = symbol._value, None
    is_numpys = isinstance(value, np.ndarray | np.generic)
    if is_numpys:
        dtype = value.dtype
    elif type(value) is float or (type(value) is int and beside.dtype in FLOATS):
        dtype = FLOAT64
    elif type(value) is int and beside.dtype in INTEGERS and _is_numpys(beside):
        dtype = beside.dtype if np.iinfo(beside.dtype).min <= cast(int, symbol) <= np.iinfo(beside.dtype).max else None
    if dtype is None or ufunc is np.power or (x := symbol._as_input(symbol, np.asarray, dtype)) is None:
        return symbol._use()
    x._number = not isinstance(value, np.ndarray)
    return as_host_value(x, is_numpys)


def _call_function(self: Tensor, function: Any, types: Any, inputs: Any, options: Any) -> Any:
    """The same for NumPy's other functions."""
    tensors = [x for x in tree.leaves_of((inputs, options)) if isinstance(x, Tensor)]
    if not all(map(_is_on_host, tensors)):
        return NotImplemented  # NumPy then asks the real tensor.
    if not tensors or (op := numpy_dispatch.op_for(function, inputs, options)) is None:
        return numpy_dispatch.by_numpy(function, inputs, options)
    return _as_numpy_would(function, op, inputs, options)


def _as_numpy_would(function: Any, op: Callable[..., Any], inputs: Any, options: Any) -> Any:
    """An op's results, as the arrays that a function of NumPy's would give. Any may be a view of an operand."""
    given = [x for x in tree.leaves_of(inputs) if type(x) is _Array]
    results = numpy_types.call_function(function, op, *tree.map_leaves(_with_own_type, (inputs, options)))
    is_view = function.__name__ in _VIEWS
    for x in given:
        x._shared |= is_view
    return tree.map_leaves(lambda y: _numpys_result(y, given, shared=is_view), results)


def _numpys_method(name: str) -> Callable[..., Any]:
    def method(self: Tensor, *arguments: Any, **options: Any) -> Any:
        return _as_numpy_would(getattr(np.ndarray, name), getattr(Tensor, name), (self, *arguments), options)

    return method


def _as_method(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, *arguments, **options: function(self, *arguments, **options)


def _operator(name: str, ufunc: np.ufunc, reflected: bool = False) -> Callable[..., Any]:
    def operator(self: Tensor, *others: Any) -> Any:
        others = tuple(_as_operand(x, self, ufunc) if type(x) is Symbol else x for x in others)
        operands = (*others, self) if reflected else (self, *others)
        if all(map(_is_on_host, others)) and any(map(_is_numpys, operands)):
            return _call_ufunc(self, ufunc, "__call__", *operands)
        if not all(type(x) is _Number or isinstance(x, int | float) for x in operands):
            return getattr(Tensor, name)(self, *others)
        # Python computes in float64, also where a float meets the result of a comparison.
        exact = [_with_own_type(x, also_numbers=True) for x in (self, *others)]
        if ufunc is np.divide or any(isinstance(x, float) for x in others):
            exact[0] = exact[0].astype(FLOAT64)
        result = getattr(Tensor, name)(*exact)
        result._number = True
        return as_host_value(result)

    return operator


def _in_place(name: str, ufunc: np.ufunc) -> Callable[..., Any]:
    def operator(self: Any, other: Any) -> Any:
        if self._number:  # NumPy's scalars never change.
            return getattr(self, name)(other)
        if self._shared:
            raise TraceError(
                "an operator such as *= would change the caller's NumPy array, or one that has a view, inside a "
                "compiled function, which a replay cannot repeat. Write x = x * 2 and the like."
            )
        result = getattr(self, name)(other)
        if type(result) is not _Array:
            return result
        if result.shape != self.shape or not np.can_cast(result.dtype, self.dtype, "same_kind"):
            raise ArgumentError(f"np.{ufunc.__name__} cannot write {result._spec} into an array of {self._spec}.")
        result = Tensor.astype(result, self.dtype)
        self._spec, self._value, self._id = result._spec, result._value, result._id
        return self

    return operator


def _array_method(method: Callable[..., Tensor], gives_view: bool = False) -> Callable[..., Any]:
    def staying_an_array(self: Any, *args: Any, **options: Any) -> Any:
        self._shared |= gives_view
        return _numpys_result(method(_with_own_type(self), *args, **options), [self], shared=gives_view)

    return staying_an_array


def _needing_the_value(name: str) -> Callable[..., Any]:
    """A method that is the float's for the traced code of the user, who may make a name or a dict's key of it."""

    def method(self: Tensor, *others: Any) -> Any:
        if tracing.get() is not None and is_users(module_of(sys._getframe(1))):
            return getattr(self.item(), name)(*others)
        return getattr(Tensor, name)(self, *others)

    return method


_ARITHMETIC: dict[str, Any] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_WITHOUT_REFLECTION: dict[str, Any] = {
    "neg": np.negative,
    "abs": np.abs,
    "invert": np.invert,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
}
_OPERATORS: dict[str, Any] = {
    **{f"__{name}__": _operator(f"__{name}__", ufunc) for name, ufunc in (_ARITHMETIC | _WITHOUT_REFLECTION).items()},
    **{f"__r{name}__": _operator(f"__r{name}__", ufunc, reflected=True) for name, ufunc in _ARITHMETIC.items()},
    "__array_ufunc__": _call_ufunc,
    "__array_function__": _call_function,
}
_METHODS = ("all", "any", "argmin", "argsort", "clip", "cumprod", "cumsum", "flatten", "prod", "round", "std", "var")
_VIEW_METHODS = ("diagonal", "ravel", "squeeze", "swapaxes")
_VIEWS = {*_VIEW_METHODS, "reshape", "transpose", "moveaxis", "expand_dims", "flip", "split", "unstack", "einsum"}
_AS_KEY_OR_TEXT = {name: _needing_the_value(name) for name in ("__hash__", "__repr__", "__format__")}
_Number: type = _tensor_posing_as(
    lambda x: type(x.dtype.type().item()), _is_python_number=True, **_OPERATORS, **_AS_KEY_OR_TEXT
)
_OF_NUMPY: dict[str, Any] = dict(
    __slots__=(*Tensor.__slots__, "_shared"),  # Whether another array has its memory, and would see a change.
    **_OPERATORS,
    **{f"__i{name}__": _in_place(f"__{name}__", ufunc) for name, ufunc in _ARITHMETIC.items()},
    **{name: _array_method(getattr(Tensor, name)) for name in ("astype", "max", "min", "argmax")},
    **{name: _array_method(partial(numpy_types.reduce, getattr(Tensor, name))) for name in ("sum", "mean")},
    **{name: _array_method(getattr(Tensor, name), gives_view=True) for name in ("__getitem__", "reshape", "transpose")},
    **{name: _numpys_method(name) for name in (*_METHODS, *_VIEW_METHODS)},
    T=property(_array_method(Tensor.transpose, gives_view=True)),
    copy=_array_method(Tensor.__pos__),
    **{name: _as_method(getattr(np, name)) for name in ("dot", "repeat", "take")},
)
_Scalar: Any = _tensor_posing_as(lambda x: x.dtype.type, **_OF_NUMPY, **_AS_KEY_OR_TEXT)
_Array: Any = _tensor_posing_as(lambda x: x.dtype.type if x._number else np.ndarray, **_OF_NUMPY)


def is_scalar(value: object) -> bool:
    """Whether it stands for a float argument, Python's or NumPy's, or for what arithmetic makes of such."""
    return type(value) in (_Number, _Scalar)


def as_host_value(tensor: Tensor, is_numpys: bool = False) -> Tensor:
    """The same traced tensor, as the number or the NumPy array that it stands for."""
    if tensor._number and is_numpys:
        return _numpys_result(tensor, ())
    if tensor._number:
        return tensor._copy_as(_Number)
    array: Any = tensor._copy_as(_Array)
    array._shared = True
    return cast(Tensor, array)
