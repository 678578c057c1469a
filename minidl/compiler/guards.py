"""Noticing when something that a trace read is no longer as it was."""

import operator
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain, repeat
from typing import Any

from minidl.compiler.places import ABSENT, ClassEntry, Contents, Entry, Field, Names, Place
from minidl.core.alarms import Alarm

_END = (object(),)
_NOTHING = repeat(ABSENT)


def _is_bound_anew(place: ClassEntry) -> bool:
    """Whether each lookup on the class gives a new object, as it does for a class method."""
    return getattr(place.owner, place.key, ABSENT) is not getattr(place.owner, place.key, ABSENT)


class Guards:
    """The places that a trace read, with a test of them all that runs no Python code for each.

    `reporting` has the identities of the owners that ring an alarm when they change. Of the other places, the quick
    test asks whether each holds the very same object as before. Only if it fails are they asked one by one, since an
    equal number in another object is no change.
    """

    def __init__(self, places: Iterable[Place], reporting: Container[int]) -> None:
        self._places = [place for place in places if place.guarded]
        self._reported: dict[int, list[Place]] = {}
        self._compared: list[Place] = []
        self._asked: list[Place] = []  # Those that hold no object, such as an array's values.
        self._containers: list[Any] = []
        self._views: list[Iterable[Any]] = []
        entries, attributes = list[Place](), list[Place]()
        for place in self._places:
            owner = place.owner
            if id(owner) in reporting:
                self._reported.setdefault(id(owner), []).append(place)
            elif isinstance(place, Entry | Field) or (isinstance(place, ClassEntry) and not _is_bound_anew(place)):
                (entries if isinstance(place, Entry) else attributes).append(place)
                self._compared.append(place)
            elif isinstance(place, Contents | Names):
                with_values = isinstance(place, Contents) and isinstance(owner, Mapping)
                self._views += [owner, owner.values()] if with_values else [owner]
                self._containers.append(owner)
                self._compared.append(place)
            else:
                self._asked.append(place)
        self._dicts, self._keys = [place.owner for place in entries], [place.key for place in entries]
        self._owners, self._names = [place.owner for place in attributes], [place.key for place in attributes]
        self._objects: list[Any] = [None]  # So the first test fails, and takes them.
        self._sizes: list[int] = []
        self._alarm = Alarm(self._reported)
        self._alarm.rung.update(self._reported)

    def hold(self) -> bool:
        if self._alarm.rung and not self._reported_places_hold():
            return False
        return self._compared_places_hold() and (not self._asked or all(place.holds() for place in self._asked))

    def broken(self) -> list[Place]:
        """The places that have changed."""
        return [place for place in self._places if not place.holds()]

    def _reported_places_hold(self) -> bool:
        rung = self._alarm.rung
        while rung:
            owner = rung.pop()
            if not all(place.holds() for place in self._reported[owner]):
                rung.add(owner)
                return False
        return True

    def _current_objects(self) -> Iterator[Any]:
        entries = map(dict.get, self._dicts, self._keys, _NOTHING)
        return chain(entries, map(getattr, self._owners, self._names, _NOTHING), *self._views, _END)

    def _compared_places_hold(self) -> bool:
        try:
            same = all(map(operator.is_, self._current_objects(), self._objects))
            if same and (not self._containers or list(map(len, self._containers)) == self._sizes):
                return True
            # These are taken first, so that what another thread changes meanwhile is noticed at the next call.
            objects, sizes = list(self._current_objects()), list(map(len, self._containers))
        except (ValueError, RuntimeError):  # A closure's cell is empty, or another thread is adding to a dict.
            objects, sizes = [None], []
        if not all(place.holds() for place in self._compared):
            return False
        self._objects, self._sizes = objects, sizes
        return True
