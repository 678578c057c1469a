"""Symbols: the arguments whose values a trace leaves open. Integers are, and strings and settings once they change.

The function gets a `Symbol` in place of each. What it then does with one is of three kinds:

- **Arithmetic and comparisons** are Python's or NumPy's own. They are noted as steps, which each replay takes again on
  the host. A comparison must come out as it did, so a branch costs one trace for each way and not for each value.
- **An op** takes the value as an input of the graph: see `core.conversion.traced_input`.
- **Anything else**, such as a size or an index of a list, *uses* the value. It is then fixed, and traced again.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from minidl.compiler.guards.introspection import is_traced
from minidl.compiler.guards.roles import is_ours, module_of
from minidl.core.tensor import Tensor
from minidl.core.trace import Trace, tracing
from minidl.ir.graph import Value
from minidl.ir.spec import Spec
from minidl.support import tree
from minidl.support.errors import TraceError

_NUMBERS = (int, float, np.integer, np.floating, np.bool_)
_TEXT_KINDS = "USTOMm"  # These are NumPy's kinds of strings, objects and times.


class _Leaf(NamedTuple):
    """An operand that is a leaf of the arguments or, numbered after those, the result of an earlier step."""

    position: int


class Step(NamedTuple):
    """One call that a replay makes on the host."""

    function: Callable[..., Any]
    operands: tuple[Any, ...]
    expected: Any  # The result itself if the trace depends on it, and otherwise its `_kind`.
    decides: bool


def _kind(result: Any) -> Any:
    return (result.shape, result.dtype) if type(result) is np.ndarray else type(result)


def with_results(steps: Sequence[Step], leaves: Sequence[Any]) -> list[Any] | None:
    """Return a call's leaves and then its steps' results, or None if those are not like the traced ones."""
    values = list(leaves)
    for function, operands, expected, decides in steps:
        try:
            result = function(*[values[x.position] if type(x) is _Leaf else x for x in operands])
        except Exception:  # Tracing the call raises it again, from the user's own line.
            return None
        if (result if decides else _kind(result)) != expected:
            return None
        values.append(result)
    return values


class Arithmetic:
    """What one trace does with its Symbols. Each step's result joins `leaves`, and `inputs` if an op gets it."""

    def __init__(self, trace: Trace, leaves: list[Any], inputs: list[int]) -> None:
        self.trace: Trace | None = trace  # Once that has ended, whatever touches a Symbol uses its value.
        self.steps: list[Step] = []
        self.used: set[int] = set()  # The positions of the leaves whose values matter.
        self._leaves, self._inputs = leaves, inputs
        self._known: dict[Hashable, Any] = {}  # Each layer of a network may ask for the same.

    def _is_open(self, operand: Any) -> bool:
        return type(operand) is Symbol and operand._arithmetic is self

    def _noted(self, operand: Any) -> Any:
        if self._is_open(operand):
            return _Leaf(operand.position)
        value = operand._use() if type(operand) is Symbol else operand
        return value.copy() if isinstance(value, np.ndarray) else value

    def _add(self, function: Callable[..., Any], operands: tuple[Any, ...], result: Any, decides: bool) -> int:
        self.steps.append(Step(function, operands, result if decides else _kind(result), decides))
        self._leaves.append(result)
        return len(self._leaves) - 1

    def _run(self, function: Callable[..., Any], noted: tuple[Any, ...]) -> Any:
        return function(*[self._leaves[x.position] if type(x) is _Leaf else x for x in noted])

    def computed(self, function: Callable[..., Any], *operands: Any, decides: bool = False) -> Any:
        """Return a function's result, as a Symbol if it is a number or an array. With `decides` it is never one."""
        if self.trace is None:
            return function(*(x._use() if type(x) is Symbol else x for x in operands))
        sources = frozenset[int]().union(*(x._sources for x in operands if self._is_open(x)))
        noted = tuple(map(self._noted, operands))
        key = (function, repr(noted)) if all(type(x) in (_Leaf, int, float) for x in noted) else None
        if key in self._known:
            return self._known[key]
        try:
            result = self._run(function, noted)
        except Exception:
            self.used |= sources
            raise
        if decides or isinstance(result, bool | np.bool_):
            self._add(function, noted, result, decides=True)
        elif isinstance(result, _NUMBERS) or type(result) is np.ndarray:
            result = Symbol(result, self._add(function, noted, result, decides=False), self, sources)
        else:
            self.used |= sources
        if key is not None and not isinstance(result, np.ndarray):
            self._known[key] = result
        return result

    def as_input(self, value: Any, convert: Callable[..., Any], *settings: Hashable) -> Tensor | None:
        """Return the input of the graph that is the array `convert(value, *settings)`, if a replay can compute that."""
        leaves, structure = tree.flatten(value)
        if self.trace is None or tracing.get() is not self.trace or not all(map(_is_numeric, leaves)):
            return None
        key = (value.position, convert, settings) if self._is_open(value) else None
        if (graph_value := self._known.get(key)) is None:

            def converted(*given: Any) -> Any:
                return convert(structure.unflatten(given), *settings)

            noted = tuple(map(self._noted, leaves))
            array = self._run(converted, noted)
            self._inputs.append(self._add(converted, noted, array, decides=False))
            graph_value = Value(Spec(array.shape, array.dtype))
            self.trace.graph.inputs.append(graph_value)
            self.trace.examples[graph_value] = array
            self._known |= {} if key is None else {key: graph_value}
        return Tensor._traced(self.trace, graph_value, None)

    def end(self) -> None:
        self.trace, self._leaves, self._known = None, [], {}


def _difference(stop: Any, start: Any) -> int:
    return int(stop) - int(start)  # NumPy's unsigned integers would wrap round.


def _is_numeric(operand: Any) -> bool:
    """Return whether an operand is a number or a plain array, or a Symbol of one."""
    value = operand._value if type(operand) is Symbol else operand
    return issubclass(type(value), _NUMBERS) or (type(value) is np.ndarray and value.dtype.kind not in _TEXT_KINDS)


class Symbol:
    """Stands for the value at `position` among the leaves, which follows from those at the positions `sources`."""

    __slots__ = ("_arithmetic", "_sources", "_value", "position")

    def __init__(self, value: Any, position: int, arithmetic: Arithmetic, sources: frozenset[int]) -> None:
        self._value, self.position, self._arithmetic, self._sources = value, position, arithmetic, sources

    @staticmethod
    def can_stand_for(leaf: Any) -> bool:
        is_text = type(leaf) is np.ndarray and leaf.dtype.kind in _TEXT_KINDS
        return is_text or type(leaf) in (int, float, str) or isinstance(leaf, np.integer | np.str_)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._value)

    def _use(self) -> Any:
        self._arithmetic.used |= self._sources
        return self._value

    def _as_input(self, value: Any, convert: Callable[..., Any], *settings: Hashable) -> Tensor | None:
        return self._arithmetic.as_input(value, convert, *settings)

    def _distance_to(self, other: Any) -> int | None:
        """Return `other - self`, if both follow from the same arguments. The trace then serves only that distance."""
        if type(other) is not Symbol or other._sources != self._sources:
            return None
        return int(self._arithmetic.computed(_difference, other, self, decides=True))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and not name.startswith("__array"):  # Such a name asks what it is, not what it holds.
            raise AttributeError(name)
        if name in ("shape", "ndim", "size", "dtype") and _is_numeric(self):  # These are the same at every replay.
            return getattr(self._value, name)
        if name in ("astype", "reshape") and hasattr(self._value, name):
            return lambda *args, **options: self._by_method(name, args, options)
        return getattr(self._use(), name)

    def _by_method(self, name: str, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
        """Return the result of a method that gives another array, which is a step if its arguments are plain."""
        parts = [
            each for x in tree.leaves_of(args) for each in ((x.start, x.stop, x.step) if type(x) is slice else [x])
        ]
        are_plain = all(x is None or x is ... or type(x) in (int, str, type) or isinstance(x, np.dtype) for x in parts)
        if options or not are_plain or not _is_numeric(self) or tree.mutable_containers(args):
            return getattr(self._use(), name)(*args, **options)
        return self._arithmetic.computed(operator.methodcaller(name, *args), self)

    def __getitem__(self, key: Any) -> Any:
        return self._by_method("__getitem__", (key,), {})

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        if any(isinstance(x, Tensor) for x in inputs):
            return NotImplemented
        if method == "__call__" and not options and all(map(_is_numeric, inputs)):
            return self._arithmetic.computed(ufunc, *inputs)
        inputs, options = tree.map_leaves(lambda x: x._use() if type(x) is Symbol else x, (inputs, options))
        return getattr(ufunc, method)(*inputs, **options)

    def __bool__(self) -> bool:
        return bool(self._arithmetic.computed(bool, self) if _is_numeric(self) else self._use())

    def __hash__(self) -> int:
        value = self._use()
        if self._arithmetic.trace is not None and is_ours(module_of(sys._getframe(1))):
            raise TraceError("an op needs the value of an argument.")  # Its caches must not keep a stand-in.
        return hash(value)


def is_stand_in(leaf: object) -> bool:
    """Return whether a value is a Symbol or a traced tensor, and so means nothing outside its trace."""
    return type(leaf) is Symbol or is_traced(leaf)


def _passed_to_value(name: str) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any, **options: Any) -> Any:
        operation = getattr(self._use(), name, None)
        return NotImplemented if operation is None else operation(*others, **options)

    return method


def _as_step(name: str, function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        if any(isinstance(x, Tensor) for x in others):
            return NotImplemented  # The tensor's own operator comes next.
        if len(others) > 1 or not all(map(_is_numeric, (self, *others))):
            return _passed_to_value(name)(self, *others)
        return self._arithmetic.computed(function, *((*others, self) if reflected else (self, *others)))

    return method


def _in_place(name: str) -> Callable[..., Any]:
    """Return an operator such as `+=`, which changes an array and leaves a number to the plain operator."""
    changing = _passed_to_value(name)
    return lambda self, other: changing(self, other) if type(self._value) is np.ndarray else NotImplemented


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or", "xor", "lshift", "rshift"):
    _function = getattr(operator, f"__{_name}__")
    setattr(Symbol, f"__{_name}__", _as_step(f"__{_name}__", _function))
    setattr(Symbol, f"__r{_name}__", _as_step(f"__r{_name}__", _function, reflected=True))
    setattr(Symbol, f"__i{_name}__", _in_place(f"__i{_name}__"))
for _name in ("neg", "pos", "abs", "invert", "eq", "ne", "lt", "le", "gt", "ge"):
    setattr(Symbol, f"__{_name}__", _as_step(f"__{_name}__", getattr(operator, _name)))

# Every other special method of a number or a string uses the value.
_OF_OBJECTS = {"__new__", "__getattribute__", "__setattr__", "__delattr__", "__init_subclass__", "__subclasshook__"}
_OF_ARRAYS = {"__setitem__", "__matmul__", "__rmatmul__", "__imatmul__", "__copy__", "__deepcopy__"}
for _name in {name for kind in (int, float, str) for name in dir(kind) if name.startswith("__")} | _OF_ARRAYS:
    if _name not in vars(Symbol) and _name not in _OF_OBJECTS:
        setattr(Symbol, _name, _passed_to_value(_name))
