"""The locations that one trace depends on, and the objects that they lead to.

An object is *known* once a guarded location leads to it. What the function makes itself is never known, so it may
change that freely. A known object that is only ever a link in a chain, as `self` is in `self.model(x)`, is guarded in
just the attributes that chains name. One at the end of a chain has *escaped*, as it could go anywhere from there. All
its contents are guarded, and so is each *loose* attribute: one that some code takes from an object that no chain names.
"""

from __future__ import annotations

import functools
import inspect
import operator
import sys
import threading
from collections.abc import Hashable
from contextlib import suppress
from types import (
    BuiltinFunctionType,
    CellType,
    FunctionType,
    GetSetDescriptorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

from minidl.compiler.guards.bytecode import EVERY_NAME
from minidl.compiler.guards.contents import contents_of, items_of, users_cache
from minidl.compiler.guards.introspection import has_attribute, has_attributes, is_own_module, own_attributes
from minidl.compiler.guards.locations import (
    ABSENT,
    PLAIN,
    Answer,
    ClassEntry,
    Contents,
    Entry,
    Field,
    Item,
    Location,
    Mode,
    Names,
    Source,
    ThreadField,
    equivalent,
)
from minidl.compiler.guards.roles import is_followed, is_installed, is_ours, is_users, users_bases
from minidl.core.tensor import Variable
from minidl.layers.base import INTERNAL_NAMES, MODES
from minidl.layers.layer import Layer

COMPUTED: Any = object()  # This stands for the value of an attribute that only running code could give.


class Reads:
    """The locations that one trace depends on. Objects that escape are looked into only by `finish`."""

    def __init__(self, source: Source) -> None:
        self.locations: dict[Hashable, Location] = {}
        self.known: dict[int, tuple[Any, str]] = {}  # Each object by its identity, with its path.
        self.reporting: set[int] = set()  # The owners of locations that ring an alarm when they change.
        self.source = source  # The line being followed.
        self.assigned: set[str] = set()  # The names that any followed code may assign to.
        self.catches_errors = False  # Whether any of the user's code that has run may do so.
        self.caches: list[Any] = []  # The user's functions whose results functools keeps.
        self._escaped: set[int] = set()
        self._waiting: list[Any] = []  # The escaped objects that have yet to be looked into.
        self._with_attributes: dict[int, Any] = {}  # The escaped objects in which loose attributes are guarded.
        self._loose: dict[str, tuple[Source, bool]] = {}  # Each with its line, and whether it may be absent.
        self._taken_whole: set[int] = set()

    def knows(self, thing: object) -> bool:
        return id(thing) in self.known

    def path_of(self, thing: object) -> str:
        """Return how the code spells a known object, such as "model.config"."""
        return self.known[id(thing)][1]

    def could_have_changed(self, location: Location) -> bool:
        """Return whether the function has code that can change a location. If not, a change is another thread's."""
        owner_has_escaped = (Contents, id(location.owner), None) in self.locations
        if owner_has_escaped or not isinstance(location, Entry | ClassEntry | Field):
            return True
        name = location.path if isinstance(location.owner, CellType) else str(location.key)
        return not self.assigned.isdisjoint({EVERY_NAME, name, name.lstrip("_")})

    def guard(self, location: Location, assigns: bool = False) -> Any:
        """Note a location, unless it has been noted, and return what it holds. An error names a line that `assigns`."""
        noted, value = self.locations.setdefault(location.identity, location), location.read()
        if noted is location:
            location.seen, location.source = value, self.source
            if isinstance(location, Entry | ClassEntry | Field | Item):
                self.meet(value, location.path)
        elif assigns:
            noted.source = self.source
        return value

    # Objects

    def meet(self, thing: Any, path: str) -> None:
        """Make an object known, and guard what Python or minidl reads of it in code that is not followed."""
        if self.knows(thing) or type(thing) in PLAIN or thing is ABSENT or thing is COMPUTED:
            return
        self.known[id(thing)] = thing, path
        if isinstance(thing, Variable):
            self.guard(Field(thing, "_trainable", f"{path}.trainable"))
        self.escape(_global_generator(thing), path)
        if not has_attributes(thing) or isinstance(thing, type | ModuleType | FunctionType):
            return
        own = own_attributes(thing)
        if not is_ours(type(thing).__module__):
            for name in ("__class__", "__dict__") if own is not None else ("__class__",):
                location = Field(thing, name, f"{path}.{name}").noted(self.source)
                self.locations[location.identity] = location
        elif isinstance(thing, Layer):
            self.reporting.add(id(own))
            self.guard(Answer(own, (lambda _: type(thing),), f"{path}.__class__"))  # The dict reports this change too.
        if isinstance(thing, Layer):
            for name in MODES:
                self.guard(Mode(thing, name, f"{path}.{name.lstrip('_')}"))
            self.escape(self.attribute(thing, "forward"))
        if users_bases(type(thing)):  # A class method gets hold of the class.
            self.escape(type(thing), type(thing).__name__)

    def escape(self, thing: Any, path: str | None = None) -> None:
        """Note that a known object could go anywhere. With a `path` it need not be known yet."""
        if path is not None:
            self.meet(thing, path)
        if self.knows(thing) and id(thing) not in self._escaped:
            self._escaped.add(id(thing))
            self._waiting.append(thing)

    def add_root(self, thing: object, path: str) -> None:
        """Start from an object that the function is given, or from the function itself."""
        self.escape(thing, path)
        self.finish()

    def take_whole(self, thing: object) -> None:
        """Guard every attribute of a known object, at any depth, for code that is not followed."""
        waiting = [thing]
        while waiting:
            if self.knows(thing := waiting.pop()) and id(thing) not in self._taken_whole:
                self._taken_whole.add(id(thing))
                self.escape(thing)
                if has_attributes(thing) and not isinstance(thing, type | ModuleType):
                    waiting += self.every_attribute(thing)
                waiting += [item for _, item in items_of(thing)]
                self.finish()

    def finish(self) -> None:
        """Guard the contents and the loose attributes of all that has escaped, and of all that those lead to."""
        while self._waiting:
            self._guard_contents(thing := self._waiting.pop())
            if has_attributes(thing):
                self._with_attributes[id(thing)] = thing
                self.guard_loose_attributes(thing)

    def _guard_contents(self, thing: Any) -> None:
        path = self.path_of(thing)
        if thing is sys.modules and is_installed(self.source.file):  # A library only looks for other libraries there.
            return
        if isinstance(thing, MethodType) and is_followed(thing.__func__):  # Its code shows what it reads of `self`.
            self.meet(thing.__self__, "self")
            self.escape(thing.__func__, path)
            return
        if isinstance(thing, operator.attrgetter | operator.methodcaller):
            self.loosen(EVERY_NAME, may_be_absent=False)
        if users_cache(thing):
            self.caches.append(thing)
        locations, parts = contents_of(thing, path)
        for location in locations:
            self.guard(location)
        for name, part in parts:
            self.escape(part, f"{path}{name}")

    # Attributes

    def attribute(self, thing: Any, name: str, assigns: bool = False) -> Any:
        """Guard each location in which Python would look for an attribute. Return its value, or else `COMPUTED`."""
        path = f"{self.path_of(thing)}.{name}"
        if isinstance(thing, ModuleType):
            if name not in vars(thing) and not assigns:
                with suppress(AttributeError, ImportError):
                    getattr(thing, name)  # A package may import a part of itself on first use.
            value = self.guard(Entry(vars(thing), name, path), assigns)
            return COMPUTED if value is ABSENT and not assigns else value
        own, kind = own_attributes(thing), thing if isinstance(thing, type) else type(thing)
        defined = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)
        is_descriptor = hasattr(type(defined), "__get__")
        if kind is not thing and _is_slot(defined, thing):
            return self.guard(Field(thing, name, path), assigns)
        if isinstance(thing, threading.local) and not is_descriptor:
            return self.guard(ThreadField(thing, name, path), assigns)
        if own is not None:
            value = self.guard(Entry(own, name, path), assigns)
            if value is not ABSENT and not inspect.isdatadescriptor(defined):
                return value
        # minidl's classes are taken never to change, but for a layer's `forward`, which users do replace.
        forwards = [base for base in kind.__mro__ if name == "forward" and name in vars(base) and base is not Layer]
        for base in (*users_bases(kind), *forwards):
            self.guard(ClassEntry(base, name, f"{base.__name__}.{name}"), assigns)
        if defined is not ABSENT and not is_descriptor:
            return defined
        self.escape(defined, path)
        is_new = assigns and defined is ABSENT and not hasattr(kind, "keys")  # A mapping may keep attributes as items.
        if not is_new and not _runs_followed_code(defined, thing):
            self.escape(thing)
        return COMPUTED

    def every_attribute(self, thing: Any) -> list[Any]:
        """Guard which attributes an object has, and each of them. Return their values."""
        own = own_attributes(thing)
        if own is not None and not isinstance(thing, ModuleType):
            self.guard(Names(own, INTERNAL_NAMES, self.path_of(thing)))
        bases = users_bases(thing if isinstance(thing, type) else type(thing))
        names = [*(own or ()), *(name for base in bases for name in vars(base))]
        ordinary = [name for name in names if isinstance(name, str) and not name.startswith(("__", "_abc_"))]
        return [self.attribute(thing, name) for name in ordinary if name not in INTERNAL_NAMES]

    def loosen(self, name: str, may_be_absent: bool) -> None:
        """Guard an attribute in every object that has escaped, or that will."""
        if name not in self._loose or (may_be_absent and not self._loose[name][1]):
            self._loose[name] = self.source, may_be_absent
            for thing in list(self._with_attributes.values()):
                self._guard_loose_attribute(thing, name)

    def guard_loose_attributes(self, thing: Any) -> None:
        """Guard the loose attributes that an object has by now, if it has escaped."""
        for name in list(self._loose) if id(thing) in self._escaped else ():
            self._guard_loose_attribute(thing, name)

    def _guard_loose_attribute(self, thing: Any, name: str) -> None:
        before = self.source
        self.source, may_be_absent = self._loose[name]
        if name != EVERY_NAME:
            if may_be_absent or has_attribute(thing, name):
                self.escape(self.attribute(thing, name, assigns=may_be_absent))
        elif not isinstance(thing, ModuleType) or is_own_module(thing):
            for value in self.every_attribute(thing):
                self.escape(value)
        self.source = before


def _is_slot(defined: Any, owner: object) -> bool:
    """Return whether a class's attribute gives a value that each object stores: a slot, or a field of Cython's."""
    if not isinstance(defined, GetSetDescriptorType) or not is_users(defined.__objclass__.__module__):
        return isinstance(defined, MemberDescriptorType)
    try:
        return equivalent(defined.__get__(owner), defined.__get__(owner))
    except Exception:  # It computes its value, and cannot do so now.
        return False


def _runs_followed_code(defined: Any, owner: object) -> bool:
    """Return whether a class's attribute is a method or a property whose code will be followed if it runs."""
    if not isinstance(defined, staticmethod | classmethod | property | functools.cached_property | FunctionType):
        return False
    return isinstance(owner, Layer) or is_followed(getattr(defined, "fget", None) or getattr(defined, "func", defined))


def _global_generator(thing: Any) -> object:
    """Return the random generator that a module or function of NumPy's or PyTorch's uses unseen, or else None."""
    if isinstance(thing, ModuleType) and thing.__name__ == "numpy.random":
        return thing.randint.__self__
    if not isinstance(thing, ModuleType | FunctionType | BuiltinFunctionType):
        return None
    module = thing.__name__ if isinstance(thing, ModuleType) else str(thing.__module__)
    return getattr(sys.modules.get("torch"), "default_generator", None) if module.split(".")[0] == "torch" else None
