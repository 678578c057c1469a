"""Running a model on tensors without values, for its shapes, and then taking back what `forward` did to its layers.

Such a run computes nothing. A hidden state or a table that `forward` kept would be a tensor without values, and a flag
that it set would claim work that was never done.
"""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

from minidl.core.device import Device
from minidl.core.dispatch import untraced
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir.graph import Value
from minidl.layers.base import INTERNAL_NAMES, LayerBase, Outline
from minidl.support import containers, tree
from minidl.support.context import holding


class _Snapshot:
    """The attributes of some layers, with the contents of the containers among them."""

    def __init__(self) -> None:
        self._layers: dict[int, tuple[LayerBase, set[int], list[Any]]] = {}  # Each with its members and containers.
        self._contents: dict[int, dict[Any, Any]] = {}  # By the identity of a container, which layers may share.

    def add(self, root: LayerBase) -> None:
        for _, layer in root._named_layers():
            holders = [vars(layer), *(x for value in layer._attributes().values() for x in containers.holders(value))]
            self._layers[id(layer)] = layer, _members_of(layer), holders
            self._contents |= {id(holder): containers.contents(holder) for holder in holders}

    def restore(self) -> None:
        """A layer that has made children or Variables keeps them, and all else but the tensors without values."""
        grown = {key for key, (layer, members, _) in self._layers.items() if not members >= _members_of(layer)}
        for key, (layer, _, holders) in self._layers.items():
            for holder in reversed(holders):  # A container is put right before it is judged as a value.
                now = containers.contents(holder)
                if key in grown:
                    kept = {name: value for name, value in now.items() if not _holds_traced(value)}
                else:
                    kept = {name: now[name] for name in INTERNAL_NAMES & now.keys()} if holder is vars(layer) else {}
                containers.refill(holder, self._contents[id(holder)] | kept)


def _members_of(layer: LayerBase) -> set[int]:
    return {id(member) for _, member in layer._members((LayerBase, Variable))}


def _holds_traced(value: Any) -> bool:
    return any(x._value is not None for _, x in containers.search(Tensor, [("", value)]))


_snapshot: ContextVar[_Snapshot | None] = ContextVar("snapshot", default=None)


@contextmanager
def attributes_restored(root: LayerBase) -> Iterator[None]:
    """Take back the changes that a block makes to the attributes of a model's layers, apart from building them."""
    snapshot = _Snapshot()
    snapshot.add(root)
    try:
        with holding(_snapshot, snapshot):
            yield
    finally:
        snapshot.restore()


def keep_as_built(layer: LayerBase) -> None:
    """Make what a layer's `build` has just done outlast any dry run that is under way."""
    if (snapshot := _snapshot.get()) is not None:
        snapshot.add(layer)


def _device_of_state(root: LayerBase) -> Device | None:
    """Return the device of the tensors that a model without weights keeps, such as a hidden state."""
    held = (x for _, layer in root._named_layers() for _, x in layer._members(Tensor))
    return next((x._device for x in held if x._device), None)


def dry_run(layer: LayerBase, call: Outline) -> Any:
    """Return a call's outputs, as tensors that have shapes but no values. What is unbuilt gets built."""
    trace, device = Trace(), layer._placement()[0] or _device_of_state(layer)
    inputs, options = tree.map_leaves(lambda x: Tensor._traced(trace, x, device) if isinstance(x, Value) else x, call)
    with untraced(), attributes_restored(layer):
        tracing.set(trace)
        try:
            return layer.forward(*inputs, **options)
        finally:
            trace.records.clear()  # They point back to the trace, and would keep the model alive with it.
