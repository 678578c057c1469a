"""Noticing when something that a trace read is no longer as it was."""

import operator
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

from minidl.compiler.guards.locations import ABSENT, ClassEntry, Contents, Entry, Field, Location, Names
from minidl.core.alarms import Alarm

_END = (object(),)
_NOTHING = repeat(ABSENT)


def _is_bound_anew(location: ClassEntry) -> bool:
    """Whether each lookup on the class gives a new object, as it does for a class method."""
    return getattr(location.owner, location.key, ABSENT) is not getattr(location.owner, location.key, ABSENT)


class Guards:
    """The locations that a trace read, with a test of them all that runs no Python code for each.

    `reporting` has the identities of the owners that ring an alarm when they change. Of the other locations, the quick
    test asks whether each holds the very same object as before. Only if it fails are they asked one by one, since an
    equal number in another object is no change.
    """

    def __init__(self, locations: Iterable[Location], reporting: Container[int]) -> None:
        self._locations = [location for location in locations if location.guarded]
        self._reported: dict[int, list[Location]] = {}
        self._compared: list[Location] = []
        self._asked: list[Location] = []  # Those that hold no object, such as an array's values.
        self._containers: list[Any] = []
        self._views: list[Iterable[Any]] = []
        entries, attributes = list[Location](), list[Location]()
        for location in self._locations:
            owner = location.owner
            if id(owner) in reporting:
                self._reported.setdefault(id(owner), []).append(location)
            elif isinstance(location, Entry | Field) or (
                isinstance(location, ClassEntry) and not _is_bound_anew(location)
            ):
                (entries if isinstance(location, Entry) else attributes).append(location)
                self._compared.append(location)
            elif isinstance(location, Contents | Names):
                with_values = isinstance(location, Contents) and isinstance(owner, Mapping)
                self._views += [owner, owner.values()] if with_values else [owner]
                self._containers.append(owner)
                self._compared.append(location)
            else:
                self._asked.append(location)
        self._dicts, self._keys = [location.owner for location in entries], [location.key for location in entries]
        self._owners, self._names = (
            [location.owner for location in attributes],
            [location.key for location in attributes],
        )
        self._objects: list[Any] = [None]  # So the first test fails, and takes them.
        self._sizes: list[int] = []
        self._alarm = Alarm(self._reported)
        self._alarm.rung.update(self._reported)

    def hold(self) -> bool:
        if self._alarm.rung and not self._reported_locations_hold():
            return False
        return self._compared_locations_hold() and (
            not self._asked or all(location.holds() for location in self._asked)
        )

    def broken(self) -> list[Location]:
        """The locations that have changed."""
        return [location for location in self._locations if not location.holds()]

    def _reported_locations_hold(self) -> bool:
        rung = self._alarm.rung
        while rung:
            owner = rung.pop()
            if not all(location.holds() for location in self._reported[owner]):
                rung.add(owner)
                return False
        return True

    def _current_objects(self) -> Iterator[Any]:
        entries = map(dict.get, self._dicts, self._keys, _NOTHING)
        return chain(entries, map(getattr, self._owners, self._names, _NOTHING), *self._views, _END)

    def _compared_locations_hold(self) -> bool:
        try:
            same = all(map(operator.is_, self._current_objects(), self._objects))
            if same and (not self._containers or list(map(len, self._containers)) == self._sizes):
                return True
            # These are taken first, so that what another thread changes meanwhile is noticed at the next call.
            objects, sizes = list(self._current_objects()), list(map(len, self._containers))
        except (ValueError, RuntimeError):  # A closure's cell is empty, or another thread is adding to a dict.
            objects, sizes = [None], []
        if not all(location.holds() for location in self._compared):
            return False
        self._objects, self._sizes = objects, sizes
        return True
