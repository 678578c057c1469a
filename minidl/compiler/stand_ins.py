"""What a traced function is given in place of a float, a NumPy array, or a value that it may have no use for.

`isinstance` believes an object's `__class__` when its real class does not fit. These classes rely on that, so that the
user's code finds the type that a plain call would have.
"""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any, NoReturn

import numpy as np

from minidl.compiler.modules import is_users
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.support.errors import TraceError


def _tensor_posing_as(kind: type, **methods: Any) -> type:
    """A copy of the class Tensor whose objects are of `kind` to the user's code, and tensors to all other code.

    It is no subclass, since the objects of one are tensors to everybody.
    """

    def apparent_class(self: object) -> type:
        frame = sys._getframe(1)
        if frame.f_code.co_name == "__instancecheck__" and frame.f_back:  # It asks for an abstract class's caller.
            frame = frame.f_back
        return kind if is_users(frame.f_globals.get("__name__")) else Tensor

    shared = {name: value for name, value in vars(Tensor).items() if name not in Tensor.__slots__}
    return type("Tensor", (), {**shared, **methods, "__class__": property(apparent_class)})


def _refuse_update(self: object, other: object) -> NoReturn:
    raise TraceError(
        "an operator such as *= would change the caller's NumPy array inside a compiled function, which a replay "
        "cannot repeat. Write x = x * 2 and the like."
    )


def _staying_a_float(name: str) -> Callable[..., Any]:
    def operator(self: Tensor, *others: Any) -> Any:
        result = getattr(Tensor, name)(self, *others)
        return as_host_value(result) if all(type(x) in (_Number, float, int, bool) for x in others) else result

    return operator


def _needing_the_value(name: str) -> Callable[..., Any]:
    """A method that is the float's for the traced code of the user, who may make a name or a dict's key of it."""

    def method(self: Tensor, *others: Any) -> Any:
        if tracing.get() is not None and is_users(sys._getframe(1).f_globals.get("__name__")):
            return getattr(float(self), name)(*others)
        return getattr(Tensor, name)(self, *others)

    return method


_ARITHMETIC = ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow")
_OPERATOR_NAMES = ["__neg__", "__abs__", *(f"__{side}{name}__" for name in _ARITHMETIC for side in ("", "r"))]
_OPERATORS = {name: _staying_a_float(name) for name in _OPERATOR_NAMES}
_AS_KEY_OR_TEXT = {name: _needing_the_value(name) for name in ("__hash__", "__repr__", "__format__")}
_Number: type = _tensor_posing_as(float, **_OPERATORS, **_AS_KEY_OR_TEXT)
_Array = _tensor_posing_as(np.ndarray, **{f"__i{name}__": _refuse_update for name in _ARITHMETIC})


def is_float(value: object) -> bool:
    """Whether it stands for a float argument, or for what Python's arithmetic makes of such."""
    return type(value) is _Number


def as_host_value(tensor: Tensor) -> Tensor:
    """The same traced tensor, as the float or the NumPy array that it stands for."""
    return tensor._copy_as(_Number if tensor._number else _Array)


class Spare:
    """Stands for the int, float or string at `position` among the arguments, and notes in `used` if its value matters.

    It does not matter to a function that only passes it on, or that counts with it by adding `offset`.
    """

    KINDS = (int, float, str)
    __slots__ = ("_used", "_value", "offset", "position")

    def __init__(self, value: Any, position: int, used: set[int], offset: int = 0) -> None:
        self._value, self.position, self._used, self.offset = value, position, used, offset

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def _use(self) -> Any:
        self._used.add(self.position)
        return self._value

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__array"):  # Such a name asks what it is, not what it holds.
            raise AttributeError(name)
        return getattr(self._use(), name)

    def __add__(self, other: Any) -> Any:
        if type(other) is type(self._value) is int:
            return Spare(self._value + other, self.position, self._used, self.offset + other)
        return self._use() + other

    def __radd__(self, other: Any) -> Any:
        return self + other if type(other) is type(self._value) is int else other + self._use()

    def __bool__(self) -> bool:
        return bool(self._use())


def _passed_to_value(name: str) -> Callable[..., Any]:
    def method(self: Spare, *others: Any) -> Any:
        operation = getattr(self._use(), name, None)
        return NotImplemented if operation is None else operation(*others)

    return method


_OF_THE_STAND_IN = {
    "__new__",
    "__getattribute__",
    "__setattr__",
    "__delattr__",
    "__init_subclass__",
    "__subclasshook__",
}
for _name in {name for kind in Spare.KINDS for name in dir(kind) if name.startswith("__")}:
    if _name not in vars(Spare) and _name not in _OF_THE_STAND_IN:
        setattr(Spare, _name, _passed_to_value(_name))
