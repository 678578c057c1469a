"""`Layer.backward`, which is a Tape that the outermost layer's `forward` opens in training mode."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from minidl.core import alarms
from minidl.core.dispatch import open_tapes
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing
from minidl.ir.dtypes import FLOATS
from minidl.layers.base import LayerBase
from minidl.ops import stop_gradient
from minidl.support import tree
from minidl.support.errors import ShapeError, StateError


class SavedCall(NamedTuple):
    """A layer's latest `forward` on one thread, or in one trace."""

    tape: Tape
    inputs: tuple[Any, ...]
    outputs: Any


def _keep(layer: LayerBase, kept: SavedCall | None) -> None:
    if trace := tracing.get():
        trace.records[id(layer)], trace.outermost_layers[id(layer)] = kept, layer
    elif kept is None:
        forget_call(layer)
    else:
        (layer._records or vars(layer).setdefault("_records", threading.local())).latest = kept


def forget_call(layer: LayerBase) -> None:
    """Drop this thread's saved call of a layer, with the activations that it holds."""
    if layer._records is not None:
        layer._records.latest = None


def run_outermost(layer: LayerBase, run: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    """Return `run(*inputs)`, and save the call if the layer is training and no Tape is open."""
    if not layer._training or not open_tapes.get():
        _keep(layer, None)
    if not layer._training or open_tapes.get():
        return run(*inputs)
    # An input gets an identity of its own, so that one tensor passed twice gets two gradients. A container is copied
    # for that only where it must be.
    counts = Counter(map(id, tree.leaves_of(inputs)))

    def is_shared(x: Any) -> bool:
        return _has_gradient(x) and (counts[id(x)] > 1 or isinstance(x, Variable) or any(x is each for each in inputs))

    inputs = tuple(tree.replace_leaves(each, is_shared, stop_gradient) for each in inputs)
    as_given = tree.map_leaves(lambda x: x, inputs)
    with Tape() as tape:
        for x in filter(_has_gradient, tree.leaves_of(inputs)):
            tape.watch(x)
        outputs = run(*inputs)
    _keep(layer, SavedCall(tape, as_given, outputs))
    return outputs


def _has_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in FLOATS and not x._number


def backward(layer: LayerBase, dy: Any) -> tuple[Any, dict[Variable, Tensor]]:
    """Return the gradients of the saved call's inputs and parameters, and use the call up."""
    trace = tracing.get()
    kept: SavedCall | None = trace.records.get(id(layer)) if trace else getattr(layer._records, "latest", None)
    if kept is None:
        raise StateError(
            f"{type(layer).__name__}.backward needs a forward before it: one on this very layer and thread, in "
            "training mode and outside any Tape. Compile both in one function, or neither. Each forward serves one "
            "backward; for more, use md.Tape."
        )
    seeds = [(y, seed) for y, seed in _paired(kept.outputs, dy) if seed is not None and _has_gradient(y)]
    inputs = [x for x in tree.leaves_of(kept.inputs) if _has_gradient(x)]
    used = _own_parameters(layer, {number: x for number, x in kept.tape._variables.items() if x.trainable})
    found = kept.tape._backward(seeds, [*inputs, *used], keep=False, zeros=True)
    _keep(layer, None)
    dx = tree.map_leaves(lambda x: found[x] if _has_gradient(x) else None, kept.inputs)
    return dx[0] if len(dx) == 1 else dx, {variable: found[variable] for variable in used}


def _own_parameters(layer: LayerBase, used: dict[int, Variable]) -> list[Variable]:
    """Return those of some Variables that the layer has, in its order.

    Searching a large model takes a tenth of a plain step. So if it had them all last time, and no layer has changed
    since, it is not searched.
    """
    memory = None if tracing.get() else layer._records
    changes, order = getattr(memory, "searched", (-1, ()))
    if changes != alarms.changes or used.keys() != set(order):
        changes, order = alarms.changes, [x._id for x in layer._unnamed_variables() if x._id in used]
        if memory is not None:
            memory.searched = changes, order
    return [used[number] for number in order]


def _paired(outputs: Any, dy: Any) -> Iterator[tuple[Any, Any]]:
    """Yield each output with its gradient, or with None."""
    if dy is None or not isinstance(outputs, tuple | list | dict):
        yield outputs, dy
    elif isinstance(outputs, dict) and isinstance(dy, dict) and outputs.keys() == dy.keys():
        for key in outputs:
            yield from _paired(outputs[key], dy[key])
    elif not isinstance(outputs, dict) and isinstance(dy, tuple | list) and len(dy) == len(outputs):
        for output, gradient in zip(outputs, dy, strict=True):
            yield from _paired(output, gradient)
    else:
        raise ShapeError(
            f"dy must mirror the outputs, a {type(outputs).__name__} of {len(outputs)}, but got a "
            f"{type(dy).__name__} that does not. Put None for an output without a gradient."
        )
