"""Refusing a model that holds layers or Variables where they would be neither trained nor saved."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Iterable, Iterator, Mapping, MappingView
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from minidl.core.tensor import Variable
from minidl.layers.base import LayerBase
from minidl.support import containers, tree
from minidl.support.errors import StateError


def _inside(thing: Any) -> Iterable[Any]:
    """What an object of the user's holds. An optimiser, or a library's object, is not looked into."""
    if isinstance(thing, FunctionType):
        return (*(thing.__closure__ or ()), *(thing.__defaults__ or ()))
    if isinstance(thing, CellType | MethodType | functools.partial | set | frozenset | MappingView | Iterator):
        return gc.get_referents(thing)
    if isinstance(thing, np.ndarray):
        return thing.flat if thing.dtype.hasobject else ()
    package = str(type(thing).__module__).partition(".")[0]
    return () if package == "minidl" or package in sys.stdlib_module_names else tree.attributes_of(thing).values()


def _held_by(holder: Any) -> Iterator[Any]:
    """The layers and Variables that can be reached from an object without going through a layer."""
    waiting, seen = [holder], {id(holder): holder}
    while waiting:
        thing = waiting.pop()
        if isinstance(thing, LayerBase | Variable):
            yield thing
        elif not isinstance(thing, int | float | str | type | None):
            inside = list(_inside(thing))
            for _, part in containers.members("", [inside, *_layers_among_keys(inside)]):
                if id(part) not in seen:
                    seen[id(part)] = part
                    waiting.append(part)


def _layers_among_keys(value: Any) -> Iterator[LayerBase]:
    """The layers that are keys of a dict in `value`. A Variable there is taken for the key of a table about it."""
    keys = [key for holder in containers.holders(value) if isinstance(holder, Mapping) for key in holder]
    return (part for _, part in containers.members("", keys) if isinstance(part, LayerBase))


def _unnamed(layer: LayerBase) -> Iterator[tuple[str, str, list[Any]]]:
    """Yield each attribute's name, how it holds things without giving them a name, and those layers and Variables."""
    for name, value in layer._attributes().items():
        yield name, "has as a dict's key", list(_layers_among_keys(value))
    for name, value in layer._members(object):
        if not isinstance(value, LayerBase | Variable):
            yield name, f"is a {type(value).__name__} that holds", list(_held_by(value))
    for kind in type(layer).__mro__:
        for name, value in vars(kind).items() if not kind.__module__.startswith("minidl.") else ():
            parts = [part for _, part in containers.members(name, value) if isinstance(part, LayerBase | Variable)]
            yield name, "belongs to the class, not to the object, and holds", parts


def _refuse_shared_names(named: list[tuple[str, Variable]]) -> None:
    firsts: dict[str, Variable] = {}
    for name, variable in named:
        if firsts.setdefault(name, variable) is not variable:
            raise StateError(
                f"two Variables have the name {name}, so only one would be saved. Give the dict that holds them keys "
                "that differ as text, and have no dots."
            )


def refuse_unregistered(root: LayerBase) -> None:
    """Raise if a model holds a layer or a Variable that has no name of its own among the model's."""
    _refuse_shared_names(named := root._named_variables())
    variables = {variable for _, variable in named}
    layers = {id(layer) for _, layer in root._named_layers()}

    def is_left_out(held: Any) -> bool:
        if isinstance(held, Variable):
            return held not in variables
        unbuilt = any(not layer._built and id(layer) not in layers for _, layer in held._named_layers())
        return unbuilt or any(variable not in variables for _, variable in held._named_variables())

    for prefix, layer in root._named_layers("model"):
        for name, how, held in _unnamed(layer):
            left_out = list(filter(is_left_out, held))
            # Something that holds this layer in turn, such as its trainer, is no part of it.
            below = (inner for each in held if isinstance(each, LayerBase) for _, inner in each._named_layers())
            if left_out and not any(inner is layer for inner in below):
                raise StateError(
                    f"{containers.joined(prefix, name)} {how} a {type(left_out[0]).__name__}, which would be neither "
                    "trained nor saved there. Keep that in an attribute of the layer too, or in a list, a dict or a "
                    "dataclass. Freeze it if it is not to be trained."
                )
