"""How an object's attributes are searched for layers and Variables."""

from collections import ChainMap, UserDict, UserList, deque
from collections.abc import Callable, Iterable, Iterator
from types import MappingProxyType
from typing import Any

from minidl.support import tree

_SEQUENCES = (list, tuple, deque, UserList)
_MAPPINGS = (dict, UserDict, ChainMap, MappingProxyType)


class Wrapper:
    """Stands in for what it wraps, as a compiled layer does for the layer."""

    __wrapped__: Callable[..., Any]


def _parts(value: Any) -> Iterable[tuple[Any, Any]] | None:
    """What a container holds, each with its name there; None for anything else."""
    if isinstance(value, Wrapper):
        return [("", value.__wrapped__)]
    if isinstance(value, _SEQUENCES):
        return enumerate(value)
    if isinstance(value, _MAPPINGS):
        return value.items()
    return tree.attributes_of(value).items() if type(value) not in tree.leaf_types and tree.is_record(value) else None


def members(name: str, value: Any, above: tuple[int, ...] = ()) -> Iterator[tuple[str, Any]]:
    """A value under its name or, through any containers, dataclasses and wrappers, each item under a dotted one."""
    if (parts := _parts(value)) is None:
        yield name, value
    elif id(value) not in above:
        for key, item in parts:
            yield from members(joined(name, str(key)), item, (*above, id(value)))


def holders(value: Any, above: tuple[int, ...] = ()) -> Iterator[Any]:
    """The containers that `members` goes through."""
    if (parts := _parts(value)) is not None and id(value) not in above:
        yield value
        for _, item in parts:
            yield from holders(item, (*above, id(value)))


def joined(prefix: str, name: str) -> str:
    return f"{prefix}.{name}" if prefix and name else prefix or name
