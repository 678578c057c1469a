"""Taking apart the results that are no containers to `tree`, so that a replay can put them together again."""

import abc
from collections.abc import Container
from typing import Any, Generic, NamedTuple

from minidl.compiler.guards.introspection import is_traced
from minidl.compiler.guards.roles import is_users
from minidl.support import tree


class _Pairs(NamedTuple):
    """A dict whose keys are traced too, as those of the gradients of inputs are."""

    items: list[tuple[Any, Any]]


class _Object(NamedTuple):
    """An object of the user's own class that the function makes anew at each call."""

    kind: type
    attributes: dict[str, Any]


def _has_traced_keys(value: Any) -> bool:
    return isinstance(value, dict) and any(map(is_traced, value))


def _is_only_attributes(value: Any) -> bool:
    """Whether an object of the user's has no more to it than its attributes. A new layer is not made again."""
    kinds = type(value).__mro__[:-1]
    ordinary = all(is_users(kind.__module__) or kind in (abc.ABC, Generic) for kind in kinds)
    return bool(kinds) and ordinary and not any({"__new__", "__del__"} & vars(kind).keys() for kind in kinds)


def unpacked(value: Any, known: Container[int], done: dict[int, _Object], above: tuple[int, ...] = ()) -> Any:
    """A tree in which what `tree` cannot take apart, but a replay can put together, is `_Pairs` or an `_Object`.

    `done` gains the objects by their identity, so that one that is met twice stays one.
    """

    def is_opaque(node: Any) -> bool:
        is_new = id(node) not in known and id(node) not in above
        return _has_traced_keys(node) or (is_new and _is_only_attributes(node) and not tree.is_record(node))

    def unpack(node: Any) -> Any:
        if _has_traced_keys(node):
            return _Pairs([(key, unpacked(item, known, done, above)) for key, item in node.items()])
        if not is_opaque(node):
            return node
        if id(node) not in done:
            done[id(node)] = _Object(type(node), unpacked(tree.attributes_of(node), known, done, (*above, id(node))))
        return done[id(node)]

    def is_leaf(node: Any) -> bool:
        return is_opaque(node) or not any(map(is_opaque, tree.leaves_of(node, is_opaque)))

    return tree.map_leaves(unpack, value, is_leaf)


def repacked(value: Any, done: dict[int, Any]) -> Any:
    """The inverse of `unpacked`. `done` gains the objects by the identity of their attributes."""

    def is_unpacked(node: Any) -> bool:
        return isinstance(node, _Pairs | _Object)

    def repack(node: Any) -> Any:
        if isinstance(node, _Pairs):
            return {key: repacked(item, done) for key, item in node.items}
        if not isinstance(node, _Object):
            return node
        if id(node.attributes) not in done:
            done[id(node.attributes)] = tree.with_attributes(node.kind, repacked(node.attributes, done))
        return done[id(node.attributes)]

    return tree.map_leaves(
        repack, value, lambda node: is_unpacked(node) or not any(map(is_unpacked, tree.leaves_of(node, is_unpacked)))
    )
