"""Refusing a model that holds layers or Variables where they would be neither trained nor saved."""

from __future__ import annotations

import functools
import gc
import sys
from collections.abc import Iterable, Iterator, Mapping
from types import CellType, FunctionType, MethodType
from typing import Any

import numpy as np

from minidl.core.tensor import Variable
from minidl.layers.base import LayerBase
from minidl.support import structure, tree
from minidl.support.errors import StateError


def _inside(thing: Any) -> Iterable[Any]:
    """What an object of the user's holds. An optimiser, or a library's object, is not looked into."""
    if isinstance(thing, FunctionType):
        return (*(thing.__closure__ or ()), *(thing.__defaults__ or ()))
    if isinstance(thing, CellType | MethodType | functools.partial | set | frozenset):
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
            for _, part in structure.members("", list(_inside(thing))):
                if id(part) not in seen:
                    seen[id(part)] = part
                    waiting.append(part)


def _layers_among_keys(value: Any) -> Iterator[LayerBase]:
    """The layers that are keys of a dict in `value`. A Variable there is taken for the key of a table about it."""
    keys = [key for holder in structure.holders(value) if isinstance(holder, Mapping) for key in holder]
    return (part for _, part in structure.members("", keys) if isinstance(part, LayerBase))


def refuse_hidden(root: LayerBase) -> None:
    variables = {variable for _, variable in root._named_variables()}
    layers = {id(layer) for _, layer in root._named_layers()}

    def is_left_out(held: Any) -> bool:
        if isinstance(held, Variable):
            return held not in variables
        unbuilt = any(not layer._built and id(layer) not in layers for _, layer in held._named_layers())
        return unbuilt or any(variable not in variables for _, variable in held._named_variables())

    for prefix, layer in root._named_layers("model"):
        for name, value in layer._attributes().items():
            if any(map(is_left_out, _layers_among_keys(value))):
                raise StateError(
                    f"{structure.joined(prefix, name)} has a layer as a dict's key, where it would be neither trained "
                    "nor saved. Keep that in an attribute too, or make it the value."
                )
        for name, value in layer._members(object):
            held = [] if id(value) in layers else list(_held_by(value))
            left_out = [each for each in held if each is not value and is_left_out(each)]
            # Something that holds this layer in turn, such as its trainer, is no part of it.
            below = (inner for each in held if isinstance(each, LayerBase) for _, inner in each._named_layers())
            if left_out and not any(inner is layer for inner in below):
                raise StateError(
                    f"{structure.joined(prefix, name)} is a {type(value).__name__} that holds a "
                    f"{type(left_out[0]).__name__}, which would be neither trained nor saved there. Keep that in an "
                    "attribute too, or in a list, a dict or a dataclass. Freeze it if it is not to be trained."
                )
