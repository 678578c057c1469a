"""How an object's attributes are searched for layers and Variables, and compared between compiled calls."""

from collections.abc import Hashable, Iterator
from typing import Any

CONTAINERS = (list, tuple, dict)
_PLAIN = (bool, int, float, str, type(None))


def members(name: str, value: Any) -> Iterator[tuple[str, Any]]:
    """A value under its name or, through any lists, tuples and dicts, each item under a dotted one."""
    if isinstance(value, CONTAINERS):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from members(joined(name, str(key)), item)
    else:
        yield name, value


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name


def mutable_containers(value: Any) -> Iterator[Any]:
    if isinstance(value, CONTAINERS):
        if not isinstance(value, tuple):
            yield value
        for item in value.values() if isinstance(value, dict) else value:
            yield from mutable_containers(item)


class Same:
    """Compares by identity, and keeps its object alive so that the identity cannot be reused."""

    def __init__(self, thing: object) -> None:
        self.thing = thing

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.thing is self.thing

    def __hash__(self) -> int:
        return id(self.thing)


def fingerprint(attributes: dict[str, Any]) -> Hashable:
    """Equal for two sets of attributes that hold the same plain values and the very same other objects."""
    found = (member for name, value in attributes.items() for member in members(name, value))
    return frozenset((name, value if isinstance(value, _PLAIN) else Same(value)) for name, value in found)
