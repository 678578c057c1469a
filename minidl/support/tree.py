"""Nested containers, taken apart into leaves and put together again.

The containers are tuples, lists, dicts and deques with their subclasses, and records: dataclasses and namespaces.
"""

import dataclasses
from collections import OrderedDict, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable
from types import SimpleNamespace
from typing import Any

import optree

from minidl.support.forks import Lock, undisturbed

Structure = Any  # an optree.PyTreeSpec, whose own annotations cannot say what `unflatten` gives

_NAMESPACE = "minidl"
# By default optree sorts a dict's keys, and the keys of gradients are Variables. This block is never left.
_insertion_order = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_insertion_order.__enter__()

leaf_types: set[type] = set()  # The classes met so far whose objects are not containers.
_container_types: set[type] = {tuple, list, dict, OrderedDict, defaultdict, deque}
_registering = Lock()


def is_record(value: object) -> bool:
    """Whether a value is a dataclass or a namespace of the user's data. A callable one, such as a layer, is not."""
    kind = type(value)
    has_fields = dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__") or issubclass(kind, SimpleNamespace)
    return has_fields and not callable(value) and not str(kind.__module__).startswith("minidl.")


def attributes_of(thing: object) -> dict[str, Any]:
    """An object's own attributes, whether they are in its `__dict__` or in slots."""
    state: Any = object.__getstate__(thing)
    own, slots = state if isinstance(state, tuple) else (state, {})
    return {**(own or {}), **slots}


def with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    """A new object of a class, with these attributes and without a call of its `__init__`."""
    thing = kind.__new__(kind)  # type: ignore[call-overload]
    for name, value in attributes.items():
        object.__setattr__(thing, name, value)
    return thing


def _register_record(kind: type) -> None:
    def flatten_record(record: Any) -> tuple[Iterable[Any], tuple[str, ...]]:
        attributes = attributes_of(record)
        return attributes.values(), tuple(attributes)

    def unflatten_record(names: Any, values: Iterable[Any]) -> Any:
        return with_attributes(kind, dict(zip(names, values, strict=True)))

    optree.register_pytree_node(kind, flatten_record, unflatten_record, namespace=_NAMESPACE)


def _register_subclass(kind: type, base: Any) -> None:
    """The children of a container of the user's own class are its items, as one plain container, and its attributes."""

    def flatten_subclass(container: Any) -> tuple[Iterable[Any], bool]:
        attributes = attributes_of(container) if getattr(container, "__dict__", None) is not container else None
        return (base(container), attributes or {}), attributes is None

    def unflatten_subclass(items_are_attributes: Any, children: Iterable[Any]) -> Any:
        items, attributes = children
        container = base.__new__(kind, items)
        if base is not tuple:
            (OrderedDict if issubclass(kind, OrderedDict) else base).__init__(container, items)
        for name, value in ({"__dict__": container} if items_are_attributes else attributes).items():
            object.__setattr__(container, name, value)
        return container

    optree.register_pytree_node(kind, flatten_subclass, unflatten_subclass, namespace=_NAMESPACE)


def _classify(value: object) -> None:
    """Tell optree about the value's class if it is a container."""
    kind = type(value)
    with undisturbed(), _registering:
        if kind in _container_types:
            return
        if base := next((base for base in (dict, list, tuple) if isinstance(value, base)), None):
            _register_subclass(kind, base)
        elif is_record(value) or isinstance(value, UserDict | UserList):
            _register_record(kind)
        else:
            leaf_types.add(kind)
            return
        _container_types.add(kind)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """The tree's leaves, and the structure whose `unflatten` puts them together. `is_leaf` keeps containers whole."""
    while True:
        with undisturbed():  # optree aborts the process if Python ends a daemon thread inside it.
            leaves, structure = optree.tree_flatten(tree, is_leaf, none_is_leaf=True, namespace=_NAMESPACE)
        strangers = [leaf for leaf in leaves if type(leaf) not in leaf_types and not (is_leaf and is_leaf(leaf))]
        if not strangers:
            return leaves, structure
        for leaf in strangers:
            _classify(leaf)


def leaves_of(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    return flatten(tree, is_leaf)[0]


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    leaves, structure = flatten(tree, is_leaf)
    return structure.unflatten(map(function, leaves))


def _is_record_type(kind: type | None) -> bool:
    return kind in _container_types and not issubclass(kind, dict | list | tuple | deque | UserDict | UserList)


def in_records(structure: Structure) -> list[bool]:
    """For each leaf, whether it is inside a record."""
    if structure.is_leaf() or _is_record_type(structure.type):
        return [not structure.is_leaf()] * structure.num_leaves
    return [inside for child in structure.children() for inside in in_records(child)]


def classes_in(structure: Structure) -> set[type]:
    """The classes of all the containers."""
    return set() if structure.type is None else {structure.type}.union(*map(classes_in, structure.children()))


def mutable_containers(tree: Any) -> list[Any]:
    """The containers other than tuples, outermost first. Trees of one structure give theirs in the same order."""
    nodes: list[Any] = []
    flatten(tree)  # This meets any new classes, for each of which the walk below would start again.
    flatten(tree, is_leaf=lambda node: bool(nodes.append(node)))  # type: ignore[func-returns-value]
    return [node for node in nodes if type(node) not in leaf_types and not isinstance(node, tuple)]
