"""A layer as a node of a tree: its flags, its children and its Variables.

Calling, building, loading and describing a layer are written against this class, and `Layer` puts them together.
"""

from __future__ import annotations

import inspect
import threading
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from minidl.core.device import Device
from minidl.core.tensor import Variable
from minidl.ir.dtypes import FLOAT32, FLOATS, Array, DType
from minidl.ir.scope import Scope
from minidl.ir.spec import Shape
from minidl.support import containers

Outline = tuple[tuple[Any, ...], dict[str, Any]]  # A call's inputs and options, with a Value for each tensor.

# These attributes are minidl's own. None of them holds a member.
MODES = ("_training", "_frozen", "_device", "_dtype")
BOOKKEEPING = ("_records", "_first_call", "_loaded", "_compiled_methods", "_unused", "_listed_without")
INTERNAL_NAMES = frozenset({*MODES, *BOOKKEEPING, "_built"})


class LayerBase:
    """The part of `Layer` that holds its state and finds its children and Variables."""

    _training = True
    _frozen = False
    _built = True
    _device: Device | None = None  # This is None unless the layer was told where to be.
    _dtype: DType | None = None  # This is None unless the layer was told which float type to have.
    _loaded: dict[str, Array] | None = None  # These values are waiting for `build`.
    _records: threading.local | None = None  # Each thread's latest call is kept for `backward`.
    _first_call: Outline | None = None  # The first call is kept for `summary`.
    _unused = False  # Whether its model has run, or was saved, without building it.
    _listed_without: tuple[Variable, ...] = ()  # What `parameters()` gave while this layer had none to add.

    # `Layer` defines these. They are called on the layer, since a subclass may override them.
    build: Callable[..., None]
    forward: Callable[..., Any]
    load_state_dict: Callable[..., Any]
    _moved: Callable[..., None]

    # For minidl's own layers to override

    def _attributes(self) -> dict[str, Any]:
        """The attributes, under the names that their children and Variables go by."""
        attributes = vars(self).copy()
        for name in BOOKKEEPING:
            attributes.pop(name, None)
        return attributes

    def _unless_saved(self) -> Mapping[str, Array]:
        """The values of the Variables that an earlier release's files lack."""
        return {}

    def _scope(self, scope: Scope) -> Scope:
        """The scope of this layer's ops."""
        return scope

    def _given_shapes(self) -> tuple[Shape, ...] | None:
        """Input shapes for `build` if any will do, because the layer has been given all its sizes, or its weight."""
        if not inspect.signature(self.build).parameters:
            return ()
        own = dict(self._members(Variable))
        return self._shapes_for(own) if "weight" in own else None

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...] | None:
        """Input shapes for which `build` would make Variables like the saved ones, if the layer can tell."""
        return None

    # The tree of layers

    def _members(self, kind: Any) -> list[tuple[str, Any]]:
        """Return the attributes of a type, and those inside containers, each under its dotted name."""
        return containers.search(kind, self._attributes().items())

    def _named_layers(self, prefix: str = "", above: tuple[LayerBase, ...] = ()) -> Iterator[tuple[str, Any]]:
        """Yield this layer and every layer below it, parents first, each under its path."""
        yield prefix, self
        for name, child in self._members(LayerBase):
            if child is not self and not any(child is ancestor for ancestor in above):
                yield from child._named_layers(containers.joined(prefix, name), (*above, self))

    def _named_variables(self) -> list[tuple[str, Variable]]:
        """Return the Variables of the whole tree. A tied Variable appears under each of its names."""
        return [
            (containers.joined(prefix, name), variable)
            for prefix, layer in self._named_layers()
            for name, variable in layer._members(Variable)
        ]

    def _unnamed_variables(self) -> dict[Variable, None]:
        """Return each Variable of the tree once, in the order of `_named_variables` and in a fraction of its time."""
        variables: dict[Variable, None] = {}
        waiting, seen = [self], set[int]()
        while waiting:
            if id(layer := waiting.pop()) not in seen:
                seen.add(id(layer))
                members = [member for _, member in layer._members((LayerBase, Variable))]
                variables.update((each, None) for each in members if isinstance(each, Variable))
                waiting += [each for each in reversed(members) if isinstance(each, LayerBase)]
        return variables

    def _names_below(self) -> dict[int, str]:
        """Return the name of each layer in the tree, by its `id`. A layer with several gets its nearest."""
        nearest_first = [*self._members(LayerBase), *self._named_layers()]
        return {id(layer): name for name, layer in reversed(nearest_first)}

    def _placement(self) -> tuple[Device | None, DType | None]:
        """Where the weights are and their float type, or will be; None where nothing says."""
        device, dtype, unbuilt = self._device, self._dtype, False
        for _, layer in self._named_layers():
            for _, variable in layer._members(Variable):
                if variable.dtype in FLOATS:
                    # A child put into a list or a dict follows its parent only once it is called.
                    device = self._device if layer._device is None else None
                    dtype = self._dtype if layer._dtype is None else None
                    return device or variable.device, variable.dtype if dtype is None else dtype
            if not layer._built:  # It may have been told where to be, although this layer was not.
                device, dtype, unbuilt = device or layer._device, dtype or layer._dtype, True
        return device, dtype or (FLOAT32 if unbuilt else None)
