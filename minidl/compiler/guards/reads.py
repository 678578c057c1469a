"""Finding the locations that a traced function can read, by following its code through the objects that it meets.

An object is *known* once a guard leads to it. What the function makes itself is never known, so it may change
that freely. A known object that is only ever a link in a chain, as `self` is in `self.model(x)`, is guarded in just the
attributes that chains name. One at the end of a chain has *escaped*, as it could go anywhere from there: all its items
are guarded, and each attribute that any code takes from an object that no chain names.
"""

from __future__ import annotations

import functools
import gc
import inspect
import io
import operator
import sys
import threading
import weakref
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextlib import suppress
from contextvars import ContextVar
from types import (
    BuiltinMethodType,
    CellType,
    FrameType,
    FunctionType,
    GeneratorType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
)
from typing import Any

import numpy as np

from minidl.compiler.guards.bytecode import EVERY_NAME, Chain, Link, accesses
from minidl.compiler.guards.introspection import (
    has_attribute,
    has_attributes,
    is_on_host,
    is_own_module,
    items_of,
    own_attributes,
)
from minidl.compiler.guards.locations import (
    ABSENT,
    PLAIN,
    Answer,
    Cached,
    ClassEntry,
    Contents,
    Context,
    Draws,
    Entry,
    Field,
    Form,
    Item,
    Length,
    Location,
    Mode,
    Names,
    Remaining,
    Source,
    ThreadField,
    Values,
)
from minidl.compiler.guards.roles import Role, is_installed, is_ours, is_users, role_of
from minidl.core.conversion import is_foreign
from minidl.core.tensor import Tensor, Variable
from minidl.layers.base import BOOKKEEPING
from minidl.layers.layer import Layer
from minidl.support import containers, tree

# What minidl reads of every layer and Variable in code that is not followed.
_LAYER_MODES = ("_training", "_frozen", "_device", "_dtype")
_NO_MEMBERS = frozenset({*BOOKKEEPING, "_training", "_frozen", "_device", "_dtype", "_built"})
_VARIABLE_MODES = ("_trainable",)
_FORM_ATTRIBUTES = {"shape", "ndim", "dtype", "size"}
_GLOBAL_GENERATORS: dict[str, Callable[[Any], object]] = {
    "numpy.random": lambda module: module.randint.__self__,
    "torch": lambda module: module.default_generator,
}
# The objects of these modules, such as partial functions and properties, show their parts only to the collector.
_WRITTEN_IN_C = ("builtins", "functools", "itertools", "operator")
_COMPUTED: Any = object()  # The value of an attribute that only running code could give.
_NOT_CALLED_BY_OPERATORS = {"__init__", "__new__", "__init_subclass__", "__repr__", "__del__", "__annotate_func__"}


class Reads:
    """The locations that one trace depends on."""

    def __init__(self, source: Source) -> None:
        self.locations: dict[Hashable, Location] = {}
        self.known: dict[int, tuple[Any, str]] = {}  # Each object by its identity, with its path.
        self.reporting: set[int] = set()  # The owners of locations that ring an alarm when they change.
        self.source = source  # The line being followed.
        self.assigned: set[str] = set()  # The names that any followed code may assign to.
        self.catches_errors = False  # Whether any of the user's code that has run may do so.
        self.caches: list[Any] = []  # The user's functions whose results functools keeps.
        self._escaped: set[int] = set()
        self._open: list[Any] = []  # The escaped objects that have attributes.
        self._loose: dict[str, tuple[Source, bool]] = {}
        self._waiting: list[Any] = []  # Objects that have escaped, and have yet to be looked into.
        self._done: set[Hashable] = set()

    def path_of(self, thing: object) -> str:
        return self.known[id(thing)][1]

    def could_have_changed(self, location: Location) -> bool:
        """Whether the function has code that can change a location. If not, a change is another thread's."""
        if (
            not isinstance(location, Entry | ClassEntry | Field)
            or (Contents, id(location.owner), None) in self.locations
        ):
            return True
        name = location.path if isinstance(location.owner, CellType) else str(location.key)
        return not self.assigned.isdisjoint({EVERY_NAME, name, name.lstrip("_")})

    def take(self, thing: object, path: str) -> None:
        """Start from an object that the function is given, or from the function itself."""
        self._escape(thing, path)
        self._finish()

    def take_answer(self, method: Callable[..., Any], arguments: tuple[Any, ...], path: str) -> None:
        """Guard what a library's method returns."""
        self._guard(Answer(method, arguments, path))

    def enter(self, frame: FrameType, lines: Container[int] | None = None) -> list[tuple[Any, Source]]:
        """Follow a frame's code, or only some `lines`, from its variables as they are now.

        Return the known objects at the ends of its chains.
        """
        code, variables, module = frame.f_code, frame.f_locals, frame.f_globals.get("__name__")
        found, ends = accesses(code), []
        self.assigned |= found.assigned
        self.catches_errors |= found.catches and not is_ours(module)
        if code.co_flags & inspect.CO_VARARGS:  # An object can come in by way of a method, without having escaped.
            extra = variables.get(code.co_varnames[code.co_argcount + code.co_kwonlyargcount])
            for thing in extra if type(extra) is tuple else ():
                if id(thing) in self.known:
                    self._escape(thing, "")
        for chain in found.chains:
            if lines is not None and chain.line not in lines:
                continue
            self.source = Source(code.co_filename, chain.line)
            if chain.scope == "local":
                start = variables.get(chain.name, ABSENT)
            elif is_ours(module):
                continue
            elif chain.scope == "global" and chain.name in ("globals", "eval", "exec"):
                start = frame.f_globals
                self._meet(start, "globals()")
            elif chain.scope == "global":
                start = self._guard(Entry(frame.f_globals, chain.name, chain.name), chain.assigns and not chain.links)
            else:
                start = self._import(chain.name, frame.f_globals.get("__package__"))
            ends.append((self._follow(start, chain), self.source))
        for name, (line, optional) in found.loose.items():
            self.source = Source(code.co_filename, line)
            self._loosen(name, optional)
        self._finish()
        return [(end, source) for end, source in ends if id(end) in self.known]

    def take_whole(self, thing: object) -> None:
        """Guard every attribute of a known object, at any depth, for code that is not followed."""
        waiting = [thing]
        while waiting:
            thing = waiting.pop()
            if id(thing) in self.known and self._first_time("whole", id(thing)):
                self._escape(thing, "")
                if has_attributes(thing) and not isinstance(thing, type | ModuleType):
                    waiting += self._every_attribute(thing)
                waiting += [item for _, item in items_of(thing)]
                self._finish()

    def take_members(self, layer: Layer) -> None:
        """Guard which children and Variables a known layer has."""
        if id(layer) not in self.known or not self._first_time("members", id(layer)):
            return
        self._guard(Names(vars(layer), _NO_MEMBERS, self.path_of(layer)))
        for name, value in [(name, value) for name, value in vars(layer).copy().items() if name not in _NO_MEMBERS]:
            found = [member for _, member in containers.members(name, value)]
            if value is None or not found or any(isinstance(member, Layer | Variable) for member in found):
                self._take_holder(self._attribute(layer, name))
        self._finish()

    def _take_holder(self, holder: Any) -> None:
        if id(holder) in self.known and not isinstance(holder, Layer) and self._first_time("holder", id(holder)):
            self._escape(holder, "")
            self._finish()
            inside = self._every_attribute(holder) if tree.is_record(holder) else []
            for item in (*inside, *(item for _, item in items_of(holder))):
                self._take_holder(item)

    def forget_setup(self, layer: Layer) -> None:
        """Take a layer that has just been built as if it had been so from the start."""
        owners = {id(vars(each)) for _, each in layer._named_layers()}
        owners |= {id(holder) for value in vars(layer).values() for holder in containers.holders(value)}
        for location in list(self.locations.values()):
            if (id(location.owner) in owners or isinstance(location, Draws)) and not location.holds():
                location.seen = location.read()
                if isinstance(location, Contents):
                    for name, item in items_of(location.owner):
                        self._escape(item, f"{location.path}{name}")
                else:
                    self._escape(location.seen, location.path)
        self._done.discard(("members", id(layer)))
        if id(layer) in self._escaped:
            self._apply_loose_names(layer)
        self._finish()

    # Chains

    def _follow(self, thing: Any, chain: Chain) -> Any:
        """Guard each link of a chain, and return the object at which it ends."""
        for number, link in enumerate(chain.links):
            assigns = chain.assigns and number == len(chain.links) - 1
            after = self._link(thing, link, assigns) if id(thing) in self.known else _COMPUTED
            if assigns and after is not _COMPUTED:
                return None
            if after is _COMPUTED:
                if type(thing) not in PLAIN and not isinstance(thing, Tensor):
                    for later in chain.links[number + (id(thing) in self.known) :]:
                        if later.kind == "attribute":
                            self._loosen(later.key, chain.assigns)
                return thing
            thing = after
        if id(thing) in self.known:
            self._escape(thing, "")
        return thing

    def _link(self, thing: Any, link: Link, assigns: bool) -> Any:
        path = self.path_of(thing)
        if isinstance(thing, np.ndarray) and (link.kind == "length" or link.key in _FORM_ATTRIBUTES):
            self._guard(Form(thing, None, f"{path}.shape"))
            return None
        if link.kind == "length" and type(thing) in (list, dict, set, tuple):
            self._guard(Length(thing, None, f"len({path})"))
            return None
        if link.kind == "item" and type(thing) is dict:
            return self._guard(Entry(thing, link.key, f"{path}[{link.key!r}]"))
        if link.kind == "item" and type(thing) is list and isinstance(link.key, int):
            return self._guard(Item(thing, link.key, f"{path}[{link.key}]"))
        if link.kind == "attribute" and link.key == EVERY_NAME and has_attributes(thing):
            for value in self._every_attribute(thing):
                self._escape(value, "")
            return _COMPUTED
        if link.kind == "attribute" and has_attributes(thing):
            return self._attribute(thing, link.key, assigns)
        self._escape(thing, path)
        return _COMPUTED

    def _import(self, name: str, package: str | None) -> Any:
        for candidate in (name, name.partition(".")[0], f"{package}.{name}".rstrip(".")):
            self._escape(sys.modules.get(candidate), candidate)
        return None

    # Attributes

    def _attribute(self, thing: Any, name: str, assigns: bool = False) -> Any:
        """Guard each location in which Python would look for an attribute, and return its value if it is stored."""
        path = f"{self.path_of(thing)}.{name}"
        if isinstance(thing, ModuleType):
            if name not in vars(thing) and not assigns:
                with suppress(AttributeError, ImportError):
                    getattr(thing, name)  # A package may import a part of itself on first use.
            value = self._guard(Entry(vars(thing), name, path), assigns)
            return _COMPUTED if value is ABSENT and not assigns else value
        own, kind = own_attributes(thing), thing if isinstance(thing, type) else type(thing)
        defined = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), ABSENT)
        if isinstance(defined, MemberDescriptorType) and kind is not thing:
            return self._guard(Field(thing, name, path), assigns)
        if isinstance(thing, threading.local) and not hasattr(type(defined), "__get__"):
            return self._guard(ThreadField(thing, name, path), assigns)
        if own is not None:
            value = self._guard(Entry(own, name, path), assigns)
            if value is not ABSENT and not inspect.isdatadescriptor(defined):
                return value
        for base in kind.__mro__:
            if is_users(base.__module__) or (name == "forward" and name in vars(base) and base is not Layer):
                self._guard(ClassEntry(base, name, f"{base.__name__}.{name}"), assigns)
        if defined is not ABSENT and not hasattr(type(defined), "__get__"):
            return defined
        if isinstance(defined, staticmethod | classmethod | property | functools.cached_property | FunctionType):
            self._escape(defined, path)
            function = getattr(defined, "fget", None) or getattr(defined, "func", defined)
            if isinstance(thing, Layer) or role_of(getattr(function, "__module__", None)) is Role.FOLLOWED:
                return _COMPUTED  # Its code will be followed if it runs.
        if defined is not ABSENT:
            self._escape(defined, path)
        if not (assigns and defined is ABSENT) or hasattr(kind, "keys"):  # A mapping may keep attributes as items.
            self._escape(thing, "")
        return _COMPUTED

    def _every_attribute(self, thing: Any) -> list[Any]:
        own = own_attributes(thing)
        if own is not None and not isinstance(thing, ModuleType):
            self._guard(Names(own, _NO_MEMBERS, self.path_of(thing)))
        kinds = [
            base for base in (thing if isinstance(thing, type) else type(thing)).__mro__ if is_users(base.__module__)
        ]
        names = [*(own or ()), *(name for base in kinds for name in vars(base))]
        ordinary = [name for name in names if isinstance(name, str) and not name.startswith(("__", "_abc_"))]
        return [self._attribute(thing, name) for name in ordinary if name not in _NO_MEMBERS]

    def _loosen(self, name: str, optional: bool) -> None:
        if name not in self._loose or (optional and not self._loose[name][1]):
            self._loose[name] = self.source, optional
            for thing in list(self._open):
                self._apply_loose_name(thing, name)

    def _apply_loose_names(self, thing: Any) -> None:
        for name in list(self._loose):
            self._apply_loose_name(thing, name)

    def _apply_loose_name(self, thing: Any, name: str) -> None:
        (source, optional), before = self._loose[name], self.source
        self.source = source
        if name == EVERY_NAME:
            users = not isinstance(thing, ModuleType) or is_own_module(thing)
            values = self._every_attribute(thing) if users else []
        elif optional or has_attribute(thing, name):
            values = [self._attribute(thing, name, assigns=optional)]
        else:
            values = []
        for value in values:
            if id(value) in self.known:
                self._escape(value, "")
        self.source = before

    # Objects

    def _guard(self, location: Location, assigns: bool = False) -> Any:
        """Note a location with what it holds, unless it has been noted. Return what it holds now."""
        noted, value = self.locations.setdefault(location.identity, location), location.read()
        if noted is location:
            location.seen, location.source = value, self.source
            if isinstance(location, Entry | ClassEntry | Field | Item | Context):
                self._meet(value, location.path)
        elif assigns:
            noted.source = self.source
        return value

    def _first_time(self, *what: Hashable) -> bool:
        return what not in self._done and not self._done.add(what)  # type: ignore[func-returns-value]

    def _meet(self, thing: Any, path: str) -> None:
        """Make an object known."""
        if id(thing) in self.known or type(thing) in PLAIN or thing is ABSENT or thing is _COMPUTED:
            return
        self.known[id(thing)] = thing, path
        if isinstance(thing, Variable):
            for name in _VARIABLE_MODES:
                self._guard(Field(thing, name, f"{path}.{name.lstrip('_')}"))
        if isinstance(thing, ModuleType) and thing.__name__ in _GLOBAL_GENERATORS:
            self._escape(_GLOBAL_GENERATORS[thing.__name__](thing), path)
        if not has_attributes(thing) or isinstance(thing, type | ModuleType | FunctionType):
            return
        own = own_attributes(thing)
        if isinstance(thing, Layer) and is_ours(type(thing).__module__):
            self.reporting.add(id(own))
        elif not is_ours(type(thing).__module__):
            for name in ("__class__", "__dict__") if own is not None else ("__class__",):
                location = Field(thing, name, f"{path}.{name}").noted(self.source)
                self.locations[location.identity] = location
        if isinstance(thing, Layer):
            for name in _LAYER_MODES:
                self._guard(Mode(thing, name, f"{path}.{name.lstrip('_')}"))
            self._escape(self._attribute(thing, "forward"), "")
        if any(is_users(base.__module__) for base in type(thing).__mro__):  # A class method gets hold of the class.
            self._escape(type(thing), type(thing).__name__)

    def _meet_operators(self, kind: type) -> None:
        """Python calls methods such as `__call__` and `__getitem__` with no instruction that names them."""
        for base in kind.__mro__:
            if is_users(base.__module__) and self._first_time("operators", id(base)):
                for name, method in list(vars(base).items()):
                    if name.startswith("__") and callable(method) and name not in _NOT_CALLED_BY_OPERATORS:
                        self._escape(self._guard(ClassEntry(base, name, f"{base.__name__}.{name}")), "")

    def _escape(self, thing: Any, path: str) -> None:
        self._meet(thing, path)
        if id(thing) in self.known and id(thing) not in self._escaped:
            self._escaped.add(id(thing))
            self._waiting.append(thing)

    def _finish(self) -> None:
        while self._waiting:
            thing = self._waiting.pop()
            path = self.path_of(thing)
            for name, item in self._look_into(thing, path):
                self._escape(item, f"{path}{name}")
            if has_attributes(thing):
                self._open.append(thing)
                self._apply_loose_names(thing)

    def _look_into(self, thing: Any, path: str) -> Iterable[tuple[str, Any]]:
        """Guard what can be had of an escaped object other than by an attribute, and return the objects so had."""
        if isinstance(thing, Tensor | np.generic | np.dtype | np.ufunc | io.IOBase):
            return []
        if thing is sys.modules:
            modules = {} if is_installed(self.source.file) else sys.modules.copy()
            return [(f"[{name!r}]", module) for name, module in modules.items() if is_own_module(module)]
        if isinstance(thing, containers.Wrapper):
            return [("", thing.__wrapped__)]
        if (
            isinstance(thing, np.ndarray | bytearray | memoryview)
            or is_foreign(thing)
            or hasattr(type(thing), "typecode")
        ):
            self._guard(Values(thing, None, path) if is_on_host(thing) else Field(thing, "_version", path))
            return items_of(thing)
        if Draws.suits(thing):
            self._guard(Draws(thing, None, path))
            return []
        if isinstance(thing, Contents.KINDS):
            self._guard(Contents(thing, None, path))
        if isinstance(thing, (tuple, frozenset, *Contents.KINDS)):
            return items_of(thing)
        if isinstance(thing, FunctionType):
            return self._look_into_function(thing, path)
        if isinstance(thing, MethodType) and role_of(getattr(thing.__func__, "__module__", None)) is Role.FOLLOWED:
            self._meet(thing.__self__, "self")
            return [("", thing.__func__)]
        if isinstance(thing, MethodType | BuiltinMethodType):
            return [] if isinstance(thing.__self__, ModuleType) else [("", thing.__self__)]
        if isinstance(thing, ContextVar):
            return [(".get()", self._guard(Context(thing, None, f"{path}.get()")))]
        if isinstance(thing, operator.attrgetter | operator.methodcaller):
            self._loosen(EVERY_NAME, False)
        if isinstance(thing, weakref.ref):
            return [("()", thing())]
        if isinstance(thing, GeneratorType):
            self._guard(Remaining(thing, None, path))
            return [("", value) for value in inspect.getgeneratorlocals(thing).values()]
        if isinstance(thing, type):
            self._meet_operators(thing)
            return [("", vars(base).get("__init__")) for base in thing.__mro__ if is_users(base.__module__)]
        if type(thing).__module__ not in _WRITTEN_IN_C or isinstance(thing, ModuleType):
            return []
        if isinstance(thing, Iterator):
            self._guard(Remaining(thing, None, path))
        parts = [part for part in gc.get_referents(thing) if not isinstance(part, type)]
        if hasattr(thing, "cache_info"):  # What is cached may be read, but the cache's own dict is not for changing.
            parts = Cached(thing, None, path).read() if is_users(thing.__module__) else []
            self.caches += [thing] if parts else []
        return [("", part) for part in parts]

    def _look_into_function(self, function: FunctionType, path: str) -> list[tuple[str, Any]]:
        module = function.__globals__.get("__name__")
        cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
        locations = [Field.of_cell(cell, name) for name, cell in cells if name != "__class__"]
        if role_of(module) is not Role.FOLLOWED:  # A decorator's wrapper leads on to the function that it wraps.
            wrapped = [("", location.read()) for location in locations if callable(location.read())]
            return [*wrapped, (".registry", vars(function).get("registry"))]  # Single dispatch has several.
        for location in locations:
            self._guard(location)
        if is_ours(module):
            return []
        names = ["__code__", *(name for name in ("__defaults__", "__kwdefaults__") if getattr(function, name))]
        return [("", self._guard(Field(function, name, f"{path}.{name}"))) for name in names][1:]
