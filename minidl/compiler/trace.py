"""Calling a function on stand-ins for its arguments, to record its graph."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np

from minidl.core import random, tree
from minidl.core.device import Device
from minidl.core.device import device as find_device
from minidl.core.graph import Trace, Value, tracing
from minidl.core.settings import Settings, current_scope
from minidl.core.spec import FLOAT64, Array, Spec, as_dtype
from minidl.core.structure import Same
from minidl.core.tensor import Tensor, Variable


class Input(NamedTuple):
    """The part of a run-time input that a trace depends on."""

    spec: Spec
    device: Device | None  # None for a NumPy array or a number
    number: bool = False


def _key_of(leaf: Any) -> Hashable:
    if isinstance(leaf, Tensor):
        return Same(leaf) if isinstance(leaf, Variable) else Input(leaf._spec, leaf._device)
    if isinstance(leaf, np.ndarray):
        return Input(Spec.row_major(leaf.shape, as_dtype(leaf.dtype)), None)
    if isinstance(leaf, float | np.floating):
        return Input(Spec((), FLOAT64), None, number=True)
    return (type(leaf), leaf) if isinstance(leaf, Hashable) else Same(leaf)


class Arguments(NamedTuple):
    """One call's arguments, taken apart."""

    leaves: list[Any]
    key: tuple[Hashable, tuple[Hashable, ...], Settings]

    @classmethod
    def of(cls, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments:
        leaves: list[Any] = []
        structure = tree.flatten((args, kwargs), leaves)
        return cls(leaves, (structure, tuple(map(_key_of, leaves)), current_scope().settings))

    def __str__(self) -> str:
        keyed = zip(self.leaves, self.key[1], strict=True)
        described = [str(key.spec) if isinstance(key, Input) else repr(leaf)[:40] for leaf, key in keyed]
        changed = [f"{name}={v!r}" for name, v in self.key[2]._asdict().items() if v != Settings._field_defaults[name]]
        return f"({', '.join(described)})" + (f" under {', '.join(changed)}" if changed else "")


class Traced(NamedTuple):
    """How a call's arguments become the graph's inputs, and the graph's outputs its result."""

    device: Device
    positions: list[int]  # of the inputs among the arguments' leaves
    host_checks: list[tuple[int, Callable[[Array], None]]]
    draws: int
    result_structure: Hashable
    result_leaves: list[Any]  # with this class in place of each of the graph's outputs

    def inputs_for(self, arguments: Arguments) -> list[Any]:
        for position, check in self.host_checks:
            check(arguments.leaves[position])
        inputs = [arguments.leaves[position] for position in self.positions]
        return [*inputs, *random.state.advance(self.draws)] if self.draws else inputs


def trace(function: Callable[..., Any], arguments: Arguments) -> tuple[Traced, Trace]:
    recording = Trace()
    graph, stand_ins = recording.graph, list(arguments.leaves)
    inputs = {position: key for position, key in enumerate(arguments.key[1]) if isinstance(key, Input)}
    arrays: dict[Value, int] = {}
    for position, (spec, device, number) in inputs.items():
        graph.inputs.append(Value(spec))
        stand_ins[position] = Tensor._traced(recording, graph.inputs[-1], device, number)
        if device is None:
            arrays[graph.inputs[-1]] = position
        else:
            recording.place(device)
    args, kwargs = tree.unflatten(arguments.key[0], iter(stand_ins))
    token = tracing.set(recording)
    try:
        result = function(*args, **kwargs)
    finally:
        tracing.reset(token)
        recording.records.clear()
    leaves: list[Any] = []
    structure = tree.flatten(result, leaves)
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tensor) and leaf._value is not None:
            graph.outputs.append(recording.value_of(leaf))
            leaves[position] = Traced
    graph.inputs += [recording.value_of(part) for part in recording.random_state or ()]
    checks = [(arrays[value], check) for value, check in recording.host_checks if value in arrays]
    device = recording.device or find_device("cpu")
    return Traced(device, list(inputs), checks, recording.draws, structure, leaves), recording
