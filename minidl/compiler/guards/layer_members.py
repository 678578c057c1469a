"""Guarding which children and Variables a layer has. The code that finds and builds those is not followed."""

from typing import Any

from minidl.compiler.guards.contents import items_of
from minidl.compiler.guards.locations import Contents, Draws, Names
from minidl.compiler.guards.reads import Reads
from minidl.core.tensor import Variable
from minidl.layers.base import INTERNAL_NAMES
from minidl.layers.layer import Layer
from minidl.support import containers, tree


class LayerMembers:
    """Adds to a trace's `reads` when minidl lists a known layer's members, or builds it."""

    def __init__(self, reads: Reads) -> None:
        self._reads = reads
        self._guarded: set[int] = set()  # These layers and containers have been gone through.

    def guard(self, layer: Layer) -> None:
        """Guard each attribute that holds a member, or that is empty and so is likely to be given one."""
        reads = self._reads
        if not self._is_first_visit(layer):
            return
        reads.guard(Names(vars(layer), INTERNAL_NAMES, reads.path_of(layer)))
        for name, value in vars(layer).copy().items():
            if name not in INTERNAL_NAMES:
                found = [member for _, member in containers.members(name, value)]
                if value is None or not found or any(isinstance(member, Layer | Variable) for member in found):
                    self._guard_holder(reads.attribute(layer, name))
        reads.finish()

    def accept_building(self, layer: Layer) -> None:
        """Take a layer that has just been built or placed as if it had been so from the start."""
        reads = self._reads
        owners = {id(vars(each)) for _, each in layer._named_layers()}
        owners |= {id(holder) for value in vars(layer).values() for holder in containers.holders(value)}
        for location in list(reads.locations.values()):
            if (id(location.owner) in owners or isinstance(location, Draws)) and not location.holds():
                location.seen = location.read()
                parts = items_of(location.owner) if isinstance(location, Contents) else [("", location.seen)]
                for name, part in parts:
                    reads.escape(part, f"{location.path}{name}")
        self._guarded.discard(id(layer))
        reads.guard_loose_attributes(layer)
        reads.finish()

    def _is_first_visit(self, thing: object) -> bool:
        if not self._reads.knows(thing) or id(thing) in self._guarded:
            return False
        self._guarded.add(id(thing))
        return True

    def _guard_holder(self, holder: Any) -> None:
        if not isinstance(holder, Layer) and self._is_first_visit(holder):
            self._reads.escape(holder)
            self._reads.finish()
            attributes = self._reads.every_attribute(holder) if tree.is_record(holder) else []
            for part in (*attributes, *(item for _, item in items_of(holder))):
                self._guard_holder(part)
