"""How an object's attributes are searched for layers and Variables."""

from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from types import MappingProxyType
from typing import Any

from minidl.support import tree

_SEQUENCES = (list, tuple, deque, UserList)
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)


class Wrapper:
    """The base of objects that are searched as what they wrap, as a compiled layer is searched as the layer."""

    __wrapped__: Callable[..., Any]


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
    return None


def members(name: str, value: Any, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """Yield (name, value) or, for a container, each item in it at any depth under a dotted name.

    `above` has the identities of the enclosing containers, so that one that holds itself is entered only once.
    """
    if (parts := _parts(value)) is None:
        yield name, value
    elif id(value) not in above:
        for key, item in parts:
            yield from members(joined(name, str(key)), item, (*above, id(value)))


def holders(value: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    """Yield the containers that `members` goes through."""
    if (parts := _parts(value)) is not None and id(value) not in above:
        yield value
        for _, item in parts:
            yield from holders(item, (*above, id(value)))


def joined(prefix: str, name: str) -> str:
    """Return the dotted path of two names, either of which may be empty."""
    return f"{prefix}.{name}" if prefix and name else prefix or name
