"""Searching and changing nested containers where they are, as a layer's attributes are searched for its members.

Unlike `tree`, which takes values apart, this gives each item a dotted name and allows a container to hold itself.
"""

import copy
from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from types import MappingProxyType
from typing import Any

from minidl.support import tree

_SEQUENCES = (list, tuple, deque, UserList)
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)
_ON_ATTRIBUTES = object.__delattr__, object.__setattr__  # These pass over a frozen dataclass's refusal.
_ATOMS = frozenset({bool, int, float, str, bytes})
_plain_types: set[type] = set()  # These classes have been met, and are not searched.


class Wrapper:
    """The base of objects that are searched as what they wrap, as a compiled layer is searched as the layer."""

    __wrapped__: Callable[..., Any]


def unwrapped(value: Any) -> Any:
    """Return what a wrapper wraps, and any other value as it is."""
    return value.__wrapped__ if isinstance(value, Wrapper) else value


def _is_data(value: Any) -> bool:
    """Return whether a value is a list or a dict whose items are all numbers or strings, such as a vocabulary."""
    if type(value) not in (list, tuple, dict) or not value:
        return False
    return _ATOMS.issuperset(map(type, value.values() if type(value) is dict else value))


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


def _searched_parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """Return the same, or None for mere data, which may be long and holds nothing that is looked for."""
    return None if _is_data(value) else _parts(value)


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
        if type(value) in _plain_types or (parts := _searched_parts(value)) is None:
            if isinstance(value, kind):
                found.append((joined(prefix, str(key)), value))
        elif id(value) not in above:
            found += search(kind, parts, joined(prefix, str(key)), (*above, id(value)))
    return found


def holders(value: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield the value if it is a container, and the containers inside it, outermost first."""
    if type(value) not in _plain_types and _parts(value) is not None and id(value) not in above:
        yield value
        for _, item in _searched_parts(value) or ():
            yield from holders(item, (*above, id(value)))


def contents(holder: Any) -> dict[Any, Any]:
    """Return a container's items by their keys, positions or names."""
    return dict(_parts(holder) or ())


def refill(holder: Any, wanted: dict[Any, Any]) -> None:
    """Make a container's `contents` these, if they are not."""
    now = contents(holder)
    surplus = now.keys() - wanted.keys()
    changed = {key: item for key, item in wanted.items() if key not in now or now[key] is not item}
    if not (surplus or changed) or isinstance(holder, MappingProxyType):
        return
    if isinstance(holder, (list, deque, UserList)):
        holder.clear()
        holder.extend(wanted.values())
        return
    kind = type(holder)
    delete, put = (kind.__delitem__, kind.__setitem__) if isinstance(holder, _MAPPINGS) else _ON_ATTRIBUTES
    for key in surplus:
        delete(holder, key)
    for key, item in changed.items():
        put(holder, key, item)


def map_members(function: Callable[[str, Any], Any], name: str, value: Any, above: tuple[int, ...] = ()) -> Any:
    """Put `function(path, member)` in the place of each of `members(name, value)`. Return `value`, or its successor.

    A list or a dict is changed where it is. A tuple or a record is made anew, and a wrapper counts as a member.
    """
    if isinstance(value, Wrapper) or (parts := _searched_parts(value)) is None:
        return function(name, value)
    if id(value) in above:
        return value
    old = dict(parts)
    new = {key: map_members(function, joined(name, str(key)), item, (*above, id(value))) for key, item in old.items()}
    if all(new[key] is item for key, item in old.items()):
        return value
    if isinstance(value, tuple):
        return getattr(value, "_make", type(value))(new.values())
    if isinstance(value, MappingProxyType):
        return MappingProxyType(new)
    holder = value if isinstance(value, (*_SEQUENCES, *_MAPPINGS)) else copy.copy(value)
    refill(holder, new)
    return holder


def joined(prefix: str, name: str) -> str:
    """Return the dotted path of two names, either of which may be empty."""
    return f"{prefix}.{name}" if prefix and name else prefix or name
