"""Finding what one run of a function has changed in Python's objects."""

from collections.abc import Sequence
from types import ModuleType
from typing import Any, NamedTuple

from minidl.compiler.guards.introspection import holds_traced
from minidl.compiler.guards.locations import ABSENT, Draws, Location, Mode, equivalent
from minidl.compiler.guards.reads import Reads
from minidl.compiler.guards.roles import is_installed


class Change(NamedTuple):
    """A location, with what it held before a run and what the run left there."""

    location: Location
    before: Any
    after: Any

    @property
    def is_private(self) -> bool:
        """Whether it is an installed library's own business, as filling a cache is. To undo it could do harm."""
        in_library = is_installed(self.location.source.file) and not isinstance(self.location, Mode | Draws)
        return in_library and not holds_traced(self.after)

    @property
    def repeatable(self) -> bool:
        return self.location.repeatable and not self.is_private


class Carried(NamedTuple):
    """A location whose tensors are inputs of the trace. It holds stand-ins for them while the function runs."""

    location: Location
    original: Any
    stand_in: Any


def changes_made(reads: Reads, carried: Sequence[Carried]) -> list[Change]:
    """Return what the function has changed. A carried location that it has left alone gets its own value back."""
    changes, identities = [], {each.location.identity for each in carried}
    for location in list(reads.locations.values()):
        if location.identity in identities or location.holds():
            continue
        is_import = location.seen is ABSENT and isinstance(location.read(), ModuleType)
        if is_import:  # That happens once, and stays.
            reads.add_root(location.noted(location.source).seen, location.path)
        elif _is_own_change(reads, location):
            changes.append(Change(location, location.seen, location.read()))
    afters = [each.location.read() for each in carried]  # Two locations may overlap, so all are read before any write.
    for (location, original, stand_in), after in zip(carried, afters, strict=True):
        if equivalent(after, stand_in):
            location.write(original)
        elif _is_own_change(reads, location):
            changes.append(Change(location, original, after))
    return changes


def _is_own_change(reads: Reads, location: Location) -> bool:
    """Return whether the function, rather than another thread, has changed a location."""
    return reads.could_have_changed(location) or holds_traced(location.read())
