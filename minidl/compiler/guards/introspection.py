"""Questions about the objects that a traced function meets, answered without running any code of theirs."""

from __future__ import annotations

import io
import threading
from types import FunctionType, ModuleType
from typing import Any

from minidl.compiler.guards.locations import Draws
from minidl.compiler.guards.roles import Role, is_installed, is_ours, is_users, role_of
from minidl.core.conversion import is_foreign
from minidl.core.tensor import Tensor
from minidl.layers.layer import Layer
from minidl.support import containers, tree


def is_traced(leaf: object) -> bool:
    """Whether it is a tensor that stands for a value of a graph, and has no elements."""
    return isinstance(leaf, Tensor) and leaf._value is not None


def holds_traced(value: Any) -> bool:
    return any(map(is_traced, tree.leaves_of(value)))


def is_own_module(module: Any) -> bool:
    """Whether a module is of the user's own program. One that is installed can lead on to thousands of others."""
    return type(module) is ModuleType and is_users(module.__name__) and not is_installed(vars(module).get("__file__"))


def own_attributes(thing: Any) -> dict[str, Any] | None:
    """The dict of an object's attributes, if it has one that is the same on every thread."""
    try:
        own = None if isinstance(thing, threading.local) else object.__getattribute__(thing, "__dict__")
    except AttributeError:
        return None
    return own if isinstance(own, dict) else None


def has_attribute(thing: Any, name: str) -> bool:
    """As `hasattr`, for attributes that are stored on the object or on a class."""
    own = vars(thing) if isinstance(thing, threading.local) else own_attributes(thing)
    bases = (thing if isinstance(thing, type) else type(thing)).__mro__
    return name in (own or ()) or any(name in vars(base) for base in bases)


def has_attributes(thing: Any) -> bool:
    """Whether an object has attributes that can change, and that followed code or its caller may depend on."""
    if isinstance(thing, ModuleType | Layer | containers.Wrapper | threading.local):
        return True
    kind = thing if isinstance(thing, type) else type(thing)
    if isinstance(thing, FunctionType):
        return is_users(thing.__module__)
    if any(role_of(base.__module__) is Role.FOLLOWED for base in kind.__mro__):
        return not isinstance(thing, Tensor)
    standard = not is_ours(kind.__module__) and role_of(kind.__module__) is not Role.IGNORED
    if not standard or kind is thing or isinstance(thing, io.IOBase) or Draws.suits(thing) or is_foreign(thing):
        return False
    return own_attributes(thing) is not None and not callable(thing)
