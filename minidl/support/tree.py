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

Structure = Any  # This is an optree.PyTreeSpec, whose own annotations cannot say what `unflatten` returns.

_NAMESPACE = "minidl"
# By default optree sorts a dict's keys, but the keys of gradients are Variables, which have no order. Its only switch
# is a context manager, so that is entered here and never left. tests/support/test_tree.py fails if that stops working.
_insertion_order = optree.dict_insertion_ordered(True, namespace=_NAMESPACE)
_insertion_order.__enter__()

leaf_types: set[type] = set()  # These classes have been met, and are not containers.
_container_types: set[type] = {tuple, list, dict, OrderedDict, defaultdict, deque}
_registering = Lock()


def is_record(value: object) -> bool:
    """Return whether a value is a user's dataclass or namespace. A callable one, such as a layer, is not a record."""
    kind = type(value)
    has_fields = dataclasses.is_dataclass(kind) or hasattr(kind, "__attrs_attrs__") or issubclass(kind, SimpleNamespace)
    return has_fields and not callable(value) and not str(kind.__module__).startswith("minidl.")


def attributes_of(thing: object) -> dict[str, Any]:
    """Return an object's own attributes, whether they are in its `__dict__` or in slots."""
    state: Any = object.__getstate__(thing)
    own, slots = state if isinstance(state, tuple) else (state, {})
    return {**(own or {}), **slots}


def with_attributes(kind: type, attributes: dict[str, Any]) -> Any:
    """Return a new object of a class with these attributes, without calling its `__init__`."""
    thing = kind.__new__(kind)  # type: ignore[call-overload]
    for name, value in attributes.items():
        object.__setattr__(thing, name, value)
    return thing


def _register_record(kind: type) -> None:
    """Register a class whose children are its attributes."""

    def flatten_record(record: Any) -> tuple[Iterable[Any], tuple[str, ...]]:
        attributes = attributes_of(record)
        return attributes.values(), tuple(attributes)

    def unflatten_record(names: Any, values: Iterable[Any]) -> Any:
        return with_attributes(kind, dict(zip(names, values, strict=True)))

    optree.register_pytree_node(kind, flatten_record, unflatten_record, namespace=_NAMESPACE)


def _register_subclass(kind: type, base: Any) -> None:
    """Register a subclass of dict, list or tuple. Its children are its items, as a plain `base`, and its attributes."""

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
    """Register the value's class with optree if it is a container, or else add it to `leaf_types`."""
    kind = type(value)
    with undisturbed(), _registering:
        if kind in _container_types:
            return
        base = next((builtin for builtin in (dict, list, tuple) if isinstance(value, builtin)), None)
        if base is not None:
            _register_subclass(kind, base)
        elif is_record(value) or isinstance(value, UserDict | UserList):
            _register_record(kind)
        else:
            leaf_types.add(kind)
            return
        _container_types.add(kind)


def flatten(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> tuple[list[Any], Structure]:
    """Return the tree's leaves, and the structure whose `unflatten` puts them together again.

    A container for which `is_leaf` is true is kept whole.
    """
    while True:
        with undisturbed():  # optree aborts the process if Python ends a daemon thread inside it.
            leaves, structure = optree.tree_flatten(tree, is_leaf, none_is_leaf=True, namespace=_NAMESPACE)
        if leaf_types.issuperset(map(type, leaves)):
            return leaves, structure
        unclassified = [leaf for leaf in leaves if type(leaf) not in leaf_types and not (is_leaf and is_leaf(leaf))]
        if not unclassified:
            return leaves, structure
        for leaf in unclassified:
            _classify(leaf)


def leaves_of(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[Any]:
    """Return the tree's leaves in order."""
    return flatten(tree, is_leaf)[0]


def map_leaves(function: Callable[[Any], Any], tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
    """Return a tree of the same structure, with `function` applied to each leaf."""
    leaves, structure = flatten(tree, is_leaf)
    return structure.unflatten(map(function, leaves))


def replace_leaves(tree: Any, wanted: Callable[[Any], bool], convert: Callable[[Any], Any]) -> Any:
    """Return a tree with the wanted leaves converted, or the very same tree if it has none."""
    leaves, structure = flatten(tree)
    if not any(map(wanted, leaves)):
        return tree
    return structure.unflatten([convert(leaf) if wanted(leaf) else leaf for leaf in leaves])


def _is_record_type(kind: type | None) -> bool:
    return kind in _container_types and not issubclass(kind, dict | list | tuple | deque | UserDict | UserList)


def in_records(structure: Structure) -> list[bool]:
    """Return for each leaf whether it is inside a record."""
    if structure.is_leaf():
        return [False]
    if _is_record_type(structure.type):
        return [True] * int(structure.num_leaves)
    return [inside for child in structure.children() for inside in in_records(child)]


def classes_in(structure: Structure) -> set[type]:
    """Return the classes of all the containers in a structure."""
    if structure.type is None:
        return set()
    return {structure.type}.union(*map(classes_in, structure.children()))


def mutable_containers(tree: Any) -> list[Any]:
    """Return the containers other than tuples, outermost first. Trees of one structure give the same order."""
    nodes: list[Any] = []

    def visit(node: Any) -> bool:
        nodes.append(node)
        return False

    flatten(tree)  # This registers any new classes, which would otherwise make the next walk start again.
    flatten(tree, is_leaf=visit)
    return [node for node in nodes if type(node) not in leaf_types and not isinstance(node, tuple)]
