"""What code can get out of an object other than by naming an attribute: items, elements, cells and wrapped objects."""

import gc
import inspect
import io
import sys
import weakref
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from types import BuiltinMethodType, FunctionType, GeneratorType, MethodType, ModuleType
from typing import Any

import numpy as np

from minidl.compiler.guards.introspection import is_own_module
from minidl.compiler.guards.locations import (
    ABSENT,
    PLAIN,
    Answer,
    Cached,
    ClassEntry,
    Contents,
    Draws,
    Elements,
    Field,
    Location,
    Remaining,
)
from minidl.compiler.guards.roles import Role, is_ours, is_users, role_of, users_bases
from minidl.core.conversion import is_foreign
from minidl.core.tensor import Tensor
from minidl.support.containers import Wrapper

Parts = Sequence[tuple[str, Any]]  # Each object comes with what its path adds to its holder's, such as "[0]".

# The objects of these modules, such as partial functions and properties, show their parts only to the collector.
_WRITTEN_IN_C = ("builtins", "functools", "itertools", "operator")
_NOT_CALLED_BY_OPERATORS = {"__init__", "__new__", "__init_subclass__", "__repr__", "__del__", "__annotate_func__"}


def contents_of(thing: Any, path: str) -> tuple[Sequence[Location], Parts]:
    """Return the locations that hold an object's contents, and the objects that can be had from those."""
    is_immutable = isinstance(thing, Tensor | np.generic | np.dtype | np.ufunc) and not isinstance(thing, np.void)
    if is_immutable or isinstance(thing, io.IOBase | ModuleType):
        return [], []
    if thing is sys.modules:
        return [], [(f"[{name!r}]", module) for name, module in sys.modules.copy().items() if is_own_module(module)]
    if isinstance(thing, Wrapper):
        return [], [("", thing.__wrapped__)]
    if _has_elements(thing):
        return [Elements(thing, None, path)], items_of(thing)
    if is_foreign(thing):  # It is on a GPU, and PyTorch counts its changes.
        return [Field(thing, "_version", path)], []
    if Draws.suits(thing):
        return [Draws(thing, None, path)], []
    if isinstance(thing, Contents.KINDS):
        return [Contents(thing, None, path)], items_of(thing)
    if isinstance(thing, tuple | frozenset):
        return [], items_of(thing)
    if isinstance(thing, FunctionType):
        return _contents_of_function(thing, path)
    if isinstance(thing, type):
        return _contents_of_class(thing)
    if isinstance(thing, MethodType | BuiltinMethodType):
        return [], [] if isinstance(thing.__self__, ModuleType) else [("", thing.__self__)]
    if isinstance(thing, ContextVar):
        return [Answer(thing, (ContextVar.get, ABSENT), f"{path}.get()")], [(".get()", thing.get(None))]
    if isinstance(thing, weakref.ref):
        return [], [("()", thing())]
    if isinstance(thing, GeneratorType):
        return [Remaining(thing, None, path)], [("", value) for value in inspect.getgeneratorlocals(thing).values()]
    if _is_callable_of_library(thing):
        return [], [(".__dict__", vars(thing))]
    if type(thing).__module__ not in _WRITTEN_IN_C:
        return [], []
    if hasattr(thing, "cache_info"):  # What is cached may be read, but the cache's own dict is not for changing.
        return [], [("", part) for part in Cached(thing, None, path).read()] if users_cache(thing) else []
    parts = [("", part) for part in gc.get_referents(thing) if not isinstance(part, type)]
    return [Remaining(thing, None, path)] if isinstance(thing, Iterator) else [], parts


def items_of(thing: Any) -> Parts:
    """Return the items and keys of a container, less numbers and strings. Any other object has none."""
    if isinstance(thing, np.ndarray) and thing.dtype.hasobject:
        thing = tuple(thing.flat)
    if not isinstance(thing, (tuple, frozenset, *Contents.KINDS)):
        return []
    if not hasattr(type(thing), "items"):
        return [(f"[{number}]", item) for number, item in enumerate(thing) if type(item) not in PLAIN]
    pairs = list(thing.items())  # type: ignore[union-attr]
    named = [(f"[{key!r}]" if type(key) in PLAIN else "[...]", item) for key, item in pairs if type(item) not in PLAIN]
    return named + [("[...]", key) for key, _ in pairs if type(key) not in PLAIN]


def users_cache(thing: Any) -> bool:
    """Return whether an object is a function of the user's under `functools.lru_cache`."""
    return type(thing).__module__ == "functools" and hasattr(thing, "cache_info") and is_users(thing.__module__)


def _is_callable_of_library(thing: Any) -> bool:
    """Return whether it is such as a polynomial of NumPy's, whose calls read its attributes in code that is unseen."""
    is_theirs = str(type(thing).__module__).partition(".")[0] in ("numpy", "torch") and hasattr(thing, "__dict__")
    return is_theirs and callable(thing) and isinstance(type(thing).__call__, FunctionType)


def _has_elements(thing: Any) -> bool:
    """Return whether NumPy can read an object's memory: an array of any library, a buffer or an image."""
    try:
        if is_foreign(thing) or hasattr(type(thing), "__array_interface__"):
            np.asarray(thing)
        else:
            np.asarray(memoryview(thing))
    except (TypeError, ValueError, RuntimeError, OSError):
        return False
    return True


def _contents_of_function(function: FunctionType, path: str) -> tuple[Sequence[Location], Parts]:
    module = function.__globals__.get("__name__")
    named_cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    cells = [Field(cell, "cell_contents", name) for name, cell in named_cells if name != "__class__"]
    if role_of(module) is not Role.FOLLOWED:  # A decorator's wrapper leads on to the function that it wraps.
        wrapped = [("", cell.read()) for cell in cells if callable(cell.read())]
        return [], [*wrapped, (".registry", vars(function).get("registry"))]  # Single dispatch has several.
    if is_ours(module):
        return cells, []
    defaults = [name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name)]
    fields = [Field(function, name, f"{path}.{name}") for name in ("__code__", *defaults)]
    return [*cells, *fields], [("", getattr(function, name)) for name in defaults]


def _contents_of_class(kind: type) -> tuple[Sequence[Location], Parts]:
    """Python calls methods such as `__call__` and `__getitem__` with no instruction that names them."""
    operators = [
        ClassEntry(base, name, f"{base.__name__}.{name}")
        for base in users_bases(kind)
        for name, method in list(vars(base).items())
        if name.startswith("__") and callable(method) and name not in _NOT_CALLED_BY_OPERATORS
    ]
    methods = [*(each.read() for each in operators), *(vars(base).get("__init__") for base in users_bases(kind))]
    return operators, [("", method) for method in methods]
