"""Noticing when something that a trace read is no longer as it was."""

import operator
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

from minidl.compiler.guards.locations import ABSENT, ClassEntry, Contents, Entry, Field, Location, Names
from minidl.core.alarms import Alarm

_END = (object(),)
_NOTHING = repeat(ABSENT)


def _is_plain_attribute(location: Location) -> bool:
    """Return whether `getattr` reads a location, as the same object each time. A class method is bound anew."""
    if not isinstance(location, ClassEntry):
        return isinstance(location, Field)
    return getattr(location.owner, location.key, ABSENT) is getattr(location.owner, location.key, ABSENT)


class _ByIdentity:
    """A test of many locations that runs no Python code for each: does each hold the very same object as before?

    Only if it fails are they asked one by one, since an equal number in another object is no change.
    """

    def __init__(self, entries: list[Location], attributes: list[Location], containers: list[Location]) -> None:
        self._locations = [*entries, *attributes, *containers]
        self._dicts, self._keys = [each.owner for each in entries], [each.key for each in entries]
        self._owners, self._names = [each.owner for each in attributes], [each.key for each in attributes]
        self._containers = [each.owner for each in containers]
        mappings = [each.owner for each in containers if isinstance(each, Contents) and isinstance(each.owner, Mapping)]
        self._views = [*self._containers, *(mapping.values() for mapping in mappings)]
        self._objects: list[Any] = [None]  # The first test fails on this, and so takes the real ones.
        self._sizes: list[int] = []

    def _current_objects(self) -> Iterator[Any]:
        entries = map(dict.get, self._dicts, self._keys, _NOTHING)
        return chain(entries, map(getattr, self._owners, self._names, _NOTHING), *self._views, _END)

    def hold(self) -> bool:
        try:
            same = all(map(operator.is_, self._current_objects(), self._objects))
            if same and (not self._containers or list(map(len, self._containers)) == self._sizes):
                return True
            # These are taken first, so that what another thread changes meanwhile is noticed at the next call.
            objects, sizes = list(self._current_objects()), list(map(len, self._containers))
        except (ValueError, RuntimeError):  # A closure's cell is empty, or another thread is adding to a dict.
            objects, sizes = [None], []
        if not all(location.holds() for location in self._locations):
            return False
        self._objects, self._sizes = objects, sizes
        return True


class Guards:
    """The locations that a trace read. `reporting` has the identities of the owners that ring an alarm on a change."""

    def __init__(self, locations: Iterable[Location], reporting: Container[int]) -> None:
        self._locations = [location for location in locations if location.guarded]
        self._reported: dict[int, list[Location]] = {}  # By the identity of their owner.
        self._asked: list[Location] = []  # These hold no object, as an array's elements do not.
        entries, attributes, containers = list[Location](), list[Location](), list[Location]()
        for location in self._locations:
            if id(location.owner) in reporting:
                self._reported.setdefault(id(location.owner), []).append(location)
            elif isinstance(location, Entry):
                entries.append(location)
            elif _is_plain_attribute(location):
                attributes.append(location)
            elif isinstance(location, Contents | Names):
                containers.append(location)
            else:
                self._asked.append(location)
        self._compared = _ByIdentity(entries, attributes, containers)
        self._alarm = Alarm(self._reported)
        self._alarm.rung.update(self._reported)

    def hold(self) -> bool:
        """Return whether every location holds what the trace saw."""
        if self._alarm.rung and not self._reported_hold():
            return False
        return self._compared.hold() and (not self._asked or all(location.holds() for location in self._asked))

    def broken(self) -> list[Location]:
        """Return the locations that have changed."""
        return [location for location in self._locations if not location.holds()]

    def _reported_hold(self) -> bool:
        rung = self._alarm.rung
        while rung:
            owner = rung.pop()
            if not all(location.holds() for location in self._reported[owner]):
                rung.add(owner)
                return False
        return True
