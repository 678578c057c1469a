"""How an object's attributes are searched for layers and Variables."""

import copy
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from types import MappingProxyType
from typing import Any

from minidl.support import tree

_SEQUENCES = (list, tuple, deque, UserList)
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)
_plain_types: set[type] = set()  # These classes have been met, and are not searched.


class Wrapper:
    """The base of objects that are searched as what they wrap, as a compiled layer is searched as the layer."""

    __wrapped__: Callable[..., Any]


def unwrapped(value: Any) -> Any:
    """Return what a wrapper wraps, and any other value as it is."""
    return value.__wrapped__ if isinstance(value, Wrapper) else value


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return a container's (key, item) pairs, or None if the value is no container."""
    if isinstance(value, Wrapper):
        return [("", value.__wrapped__)]
    if isinstance(value, _SEQUENCES):
        return enumerate(value)
    if isinstance(value, _MAPPINGS):
        return value.items()
    if type(value) not in tree.leaf_types and tree.is_record(value):
        return tree.attributes_of(value).items()
    if value.__class__ is type(value):  # A proxy poses as whatever it stands for.
        _plain_types.add(type(value))
    return None


def members(name: str, value: Any) -> list[tuple[str, Any]]:
    """Return (name, value) or, for a container, each item in it at any depth under a dotted name."""
    return search(object, [(name, value)])


def search(
    kind: Any, items: Iterable[tuple[Any, Any]], prefix: str = "", above: tuple[int, ...] = ()
) -> list[tuple[str, Any]]:
    """Return the values of a type among named items, and inside those that are containers, under dotted names.

    `above` has the identities of the enclosing containers, so that one that holds itself is entered only once.
    """
    found = []
    for key, value in items:
        if type(value) in _plain_types or (parts := _parts(value)) is None:
            if isinstance(value, kind):
                found.append((joined(prefix, str(key)), value))
        elif id(value) not in above:
            found += search(kind, parts, joined(prefix, str(key)), (*above, id(value)))
    return found


def holders(value: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield the containers that `members` goes through."""
    if (parts := _parts(value)) is not None and id(value) not in above:
        yield value
        for _, item in parts:
            yield from holders(item, (*above, id(value)))


def with_member(value: Any, name: str, path: str, new: Any) -> Any:
    """Put `new` where `members(name, value)` finds `path`. Return `value`, or what must take its place.

    A list or a dict is changed where it is. A tuple cannot be, and a wrapper belongs to what it wraps.
    """
    if isinstance(value, Wrapper) or (parts := _parts(value)) is None:
        return new
    key, item = next(part for part in parts if path in dict(members(joined(name, str(part[0])), part[1])))
    replacement = with_member(item, joined(name, str(key)), path, new)
    if replacement is item:
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))((*value[:key], replacement, *value[key + 1 :]))
    if isinstance(value, MappingProxyType):
        return MappingProxyType({**value, key: replacement})
    if isinstance(value, (*_SEQUENCES, *_MAPPINGS)):
        value[key] = replacement  # type: ignore[index]
        return value
    record = copy.copy(value)  # It may be frozen.
    object.__setattr__(record, key, replacement)
    return record


def joined(prefix: str, name: str) -> str:
    """Return the dotted path of two names, either of which may be empty."""
    return f"{prefix}.{name}" if prefix and name else prefix or name
