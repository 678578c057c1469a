"""Noticing when something that a trace read is no longer as it was."""

import operator
from collections.abc import Container, Iterable, Iterator, Mapping
from itertools import chain, repeat
from types import MappingProxyType
from typing import Any

from minidl.compiler.places import ABSENT, ClassEntry, Contents, Entry, Field, Names, Place
from minidl.core.alarms import Alarm

_END = (object(),)
_NOTHING = repeat(ABSENT)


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
        lookups: dict[Any, list[tuple[Any, Any]]] = {}
        for place in self._places:
            owner = place.owner
            if id(owner) in reporting:
                self._reported.setdefault(id(owner), []).append(place)
            elif isinstance(place, Entry | ClassEntry | Field):
                get = {Entry: dict.get, ClassEntry: MappingProxyType.get, Field: getattr}[type(place)]
                lookups.setdefault(get, []).append((vars(owner) if type(place) is ClassEntry else owner, place.key))
                self._compared.append(place)
            elif isinstance(place, Contents | Names):
                with_values = isinstance(place, Contents) and isinstance(owner, Mapping)
                self._views += [owner, owner.values()] if with_values else [owner]
                self._containers.append(owner)
                self._compared.append(place)
            else:
                self._asked.append(place)
        self._lookups = [(get, *zip(*pairs, strict=True)) for get, pairs in lookups.items()]
        self._objects: list[Any] = [None]  # So the first test fails, and takes them.
        self._sizes: list[int] = []
        self._alarm = Alarm(self._reported)
        self._alarm.rung.update(self._reported)

    def hold(self) -> bool:
        if self._alarm.rung and not self._reported_places_hold():
            return False
        return self._compared_places_hold() and (not self._asked or all(place.holds() for place in self._asked))

    def broken(self) -> Place | None:
        """The first place that has changed, if any has."""
        return next((place for place in self._places if not place.holds()), None)

    def _reported_places_hold(self) -> bool:
        rung = self._alarm.rung
        while rung:
            owner = rung.pop()
            if not all(place.holds() for place in self._reported[owner]):
                rung.add(owner)
                return False
        return True

    def _current_objects(self) -> Iterator[Any]:
        looked_up = [map(get, owners, keys, _NOTHING) for get, owners, keys in self._lookups]
        return chain(*looked_up, *self._views, _END)

    def _compared_places_hold(self) -> bool:
        try:
            same = all(map(operator.is_, self._current_objects(), self._objects))
            if same and list(map(len, self._containers)) == self._sizes:
                return True
            # These are taken first, so that what another thread changes meanwhile is noticed at the next call.
            objects, sizes = list(self._current_objects()), list(map(len, self._containers))
        except (ValueError, RuntimeError):  # A closure's cell is empty, or another thread is adding to a dict.
            objects, sizes = [None], []
        if not all(place.holds() for place in self._compared):
            return False
        self._objects, self._sizes = objects, sizes
        return True
