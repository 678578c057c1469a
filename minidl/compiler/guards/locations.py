"""The locations in Python's memory that a traced function can read and change, each with what it held at first."""

from __future__ import annotations

import gc
import itertools
import operator
import random
from collections import deque
from collections.abc import Mapping
from types import GeneratorType, MappingProxyType, MethodType
from typing import Any, NamedTuple, Self

import numpy as np

from minidl.core.alarms import ring
from minidl.support import tree
from minidl.support.callers import PACKAGE_FOLDER

ABSENT: Any = type("Absent", (), {"__repr__": lambda self: "nothing"})()
PLAIN = frozenset({bool, int, float, complex, str, bytes, type(None), range, type(...)})


def equivalent(a: Any, b: Any) -> bool:
    """Whether no code can tell two values apart: they are one object, or immutable and equal in type and in bits."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, tuple):
        return len(a) == len(b) and all(map(equivalent, a, b))
    if isinstance(a, float | complex | np.generic):
        return np.asarray(a).tobytes() == np.asarray(b).tobytes()
    return (type(a) in PLAIN or type(a) is MethodType) and bool(a == b)


class Source(NamedTuple):
    """A line of code."""

    file: str
    line: int


class Location:
    """The part `key` of the object `owner`. `path` is how the code spells it, such as "model.config.gain"."""

    repeatable = True  # Whether a replay can put into it what the traced function did.
    guarded = True  # Whether a trace depends on what it holds, rather than only on the function not changing it.
    seen: Any  # What it held when it was noted.
    source: Source  # The line that reads it.

    def __init__(self, owner: Any, key: Any, path: str) -> None:
        self.owner, self.key, self.path = owner, key, path

    @property
    def identity(self) -> tuple[Any, ...]:
        return Entry if isinstance(self, Entry) else type(self), id(self.owner), self.key

    @property
    def is_users(self) -> bool:
        """Whether the line that reads it is outside minidl, and it is no mode of a layer."""
        return not isinstance(self, Mode) and not self.source.file.startswith(PACKAGE_FOLDER)

    def noted(self, source: Source) -> Self:
        """Remember what the location holds now, and which line reads it."""
        self.seen, self.source = self.read(), source
        return self

    def read(self) -> Any:
        raise NotImplementedError

    def write(self, value: Any) -> None:
        """Put in something that `read` gave, as far as that is possible."""

    def holds(self) -> bool:
        return equivalent(self.read(), self.seen)

    def describe_change(self) -> str:
        values = self.seen, self.read()
        if all(type(value) in PLAIN or value is ABSENT for value in values):
            return f"`{self.path}` has changed from {values[0]!r:.40} to {values[1]!r:.40}"
        return f"`{self.path}` has changed"


class Entry(Location):
    """One key of a dict, which may hold a module's globals or an object's attributes."""

    def read(self) -> Any:
        return dict.get(self.owner, self.key, ABSENT)

    def write(self, value: Any) -> None:
        if value is ABSENT:
            dict.pop(self.owner, self.key, None)
        else:
            dict.__setitem__(self.owner, self.key, value)
        ring(self.owner)


class Mode(Entry):
    """An attribute that every layer has, in its dict or else as the default that its class gives."""

    def __init__(self, layer: object, name: str, path: str) -> None:
        super().__init__(vars(layer), name, path)
        self._default = getattr(type(layer), name)

    def read(self) -> Any:
        return self.owner.get(self.key, self._default)


class Item(Location):
    """One position of a list."""

    def read(self) -> Any:
        return self.owner[self.key] if -len(self.owner) <= self.key < len(self.owner) else ABSENT

    def write(self, value: Any) -> None:
        """Code that adds or removes items has had the whole list, whose `Contents` is written too."""
        if value is not ABSENT and self.read() is not ABSENT:
            self.owner[self.key] = value


class ClassEntry(Location):
    """An attribute that a class itself defines, or does not."""

    def read(self) -> Any:
        return vars(self.owner).get(self.key, ABSENT)

    def write(self, value: Any) -> None:
        if value is not ABSENT:
            setattr(self.owner, self.key, value)
        elif self.key in vars(self.owner):
            delattr(self.owner, self.key)


class Field(Location):
    """An attribute that is in no dict: a slot, or the contents of a closure's cell."""

    def read(self) -> Any:
        try:
            return object.__getattribute__(self.owner, self.key)
        except (AttributeError, ValueError):  # An empty cell raises the second.
            return ABSENT

    def write(self, value: Any) -> None:
        if value is not ABSENT:
            object.__setattr__(self.owner, self.key, value)
        elif self.read() is not ABSENT:
            object.__delattr__(self.owner, self.key)
        ring(self.owner)


class ThreadField(Field):
    """An attribute of a `threading.local`, as the calling thread sees it."""

    def read(self) -> Any:
        return getattr(self.owner, self.key, ABSENT)

    def write(self, value: Any) -> None:
        Entry(vars(self.owner), self.key, self.path).write(value)


class Contents(Location):
    """All that is in a list, a set or a deque, as a tuple; or in a dict, as a tuple of pairs."""

    KINDS = (list, dict, set, deque, MappingProxyType)

    def read(self) -> tuple[Any, ...]:
        return tuple(self.owner.items() if isinstance(self.owner, Mapping) else self.owner)

    def write(self, value: Any) -> None:
        self.owner.clear()
        if isinstance(self.owner, dict):
            for key, item in value:
                self.owner[key] = item
        else:
            (self.owner.update if isinstance(self.owner, set) else self.owner.extend)(value)


class Attributes(Location):
    """All of a record's attributes, as a tuple of pairs."""

    def read(self) -> tuple[Any, ...]:
        return tuple(tree.attributes_of(self.owner).items())

    def write(self, value: Any) -> None:
        for name, item in (dict.fromkeys(tree.attributes_of(self.owner), ABSENT) | dict(value)).items():
            Field(self.owner, name, self.path).write(item)


class Names(Location):
    """Which attributes an object has in its dict, apart from those that `key` lists."""

    repeatable = False

    def read(self) -> tuple[str, ...]:
        return tuple(name for name in list(self.owner) if name not in self.key)


class Remaining(Location):
    """How far an iterator has come, as well as can be told."""

    repeatable = guarded = False

    def read(self) -> Any:
        if isinstance(self.owner, GeneratorType) and (frame := self.owner.gi_frame):
            return frame.f_lasti, *frame.f_locals.values()
        return operator.length_hint(self.owner, -1), isinstance(self.owner, itertools.count) and repr(self.owner)


class Answer(Location):
    """What a function says of `owner`, such as its length. `key` is that function and its further arguments."""

    repeatable = False

    def read(self) -> Any:
        function, *arguments = self.key
        return function(self.owner, *arguments)


class Cached(Location):
    """All that a `functools.lru_cache` holds, which only the collector can list. It may come to hold more."""

    repeatable = False

    def read(self) -> list[Any]:
        parts = [part for part in gc.get_referents(self.owner) if not isinstance(part, type)]
        return [value for part in parts for value in (part.values() if type(part) is dict else [part])]

    def holds(self) -> bool:
        return set(map(id, self.seen)).issubset(map(id, self.read()))


class Elements(Location):
    """The elements of a NumPy array, or of anything else that NumPy can look into."""

    repeatable = False

    def read(self) -> tuple[Any, ...]:
        array = np.asanyarray(self.owner)  # A masked array's bytes show its mask.
        return array.shape, array.dtype, array.tobytes()

    def write(self, value: Any) -> None:
        array, (shape, dtype, data) = np.asarray(self.owner), value
        if (array.shape, array.dtype) == (shape, dtype) and array.flags.writeable and not dtype.hasobject:
            array[...] = np.frombuffer(data, dtype).reshape(shape)

    def holds(self) -> bool:
        return bool(self.read() == self.seen)


class Draws(Location):
    """The state of a random generator of Python's, NumPy's or PyTorch's."""

    repeatable = guarded = False

    @staticmethod
    def suits(thing: object) -> bool:
        if isinstance(thing, random.Random):
            return not isinstance(thing, random.SystemRandom)
        module = str(type(thing).__module__)
        names = {kind.__name__ for kind in type(thing).__mro__}
        return module.startswith(("numpy.random", "torch")) and bool(names & {"Generator", "RandomState"})

    def read(self) -> Any:
        if isinstance(self.owner, random.Random):
            return self.owner.getstate()
        if hasattr(self.owner, "bit_generator"):
            return self.owner.bit_generator.state
        return self.owner.get_state(legacy=False) if hasattr(self.owner, "randint") else self.owner.get_state()

    def write(self, value: Any) -> None:
        if isinstance(self.owner, random.Random):
            self.owner.setstate(value)
        elif hasattr(self.owner, "bit_generator"):
            self.owner.bit_generator.state = value
        else:
            self.owner.set_state(value)

    def holds(self) -> bool:
        return bool(_comparable(self.read()) == _comparable(self.seen))


def _comparable(state: Any) -> Any:
    if isinstance(state, dict):
        return {name: _comparable(part) for name, part in state.items()}
    return np.asarray(state).tobytes() if hasattr(state, "shape") else state
