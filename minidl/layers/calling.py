"""Around a layer's `forward`: inputs are placed, the layer is built, and a record is kept for `backward`."""

from __future__ import annotations

import functools
import inspect
import threading
import warnings
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np

from minidl.core import alarms
from minidl.core.conversion import from_foreign, is_foreign, placed
from minidl.core.device import device as find_device
from minidl.core.dispatch import open_tapes, untraced
from minidl.core.settings import current_scope, scope_variable
from minidl.core.tape import Tape
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir.dtypes import FLOAT64, FLOATS
from minidl.ir.graph import Value
from minidl.ir.scope import Scope
from minidl.layers import state
from minidl.layers.base import LayerBase, Outline
from minidl.ops import stop_gradient
from minidl.support import tree
from minidl.support.containers import unwrapped
from minidl.support.context import holding
from minidl.support.errors import ArgumentError, DTypeError, MinidlError, ShapeError, StateError

observers: ContextVar[tuple[tuple[LayerBase, list[Any]], ...]] = ContextVar("observers", default=())

_PLAIN_TYPES = (type(None), bool, int, float, str)


class Record(NamedTuple):
    tape: Tape
    inputs: tuple[Any, ...]
    outputs: Any


@contextmanager
def record(layer: LayerBase) -> Iterator[list[Any]]:
    """Collect a layer's output from each call inside the block, for example to ask a Tape for its gradient."""
    if not hasattr(layer, "_named_layers"):
        raise ArgumentError(f"md.record takes one of the model's layers, such as model[2], but got {layer!r}.")
    seen: list[Any] = []
    with holding(observers, (*observers.get(), (unwrapped(layer), seen))):
        yield seen


def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
    ours = str(forward.__module__).startswith("minidl.")
    # An op would read a list of tensors as one array, which has no gradient.
    takes_one = ours and forward.__annotations__.get("x") in (Tensor, "Tensor")

    @functools.wraps(forward)
    def wrapped(layer: LayerBase, *inputs: Any, **options: Any) -> Any:
        outer = current_scope()
        callers = outer.layers
        if callers and (callers[-1] is layer or (len(callers) == 1 and callers[0] is weakref.proxy(layer))):
            return forward(layer, *inputs, **options)  # This is super().forward.
        layers = (*callers, layer) if callers else (_as_outermost(layer),)
        scope = tuple.__new__(Scope, (outer.settings, layers, *outer[2:]))  # `_replace` is slow.
        try:
            if callers:
                callers[-1]._adopt(layer)  # type: ignore[attr-defined]
            if options or not _are_placed(inputs):
                inputs, options = _placed(layer, inputs, options)
                if takes_one and inputs and isinstance(inputs[0], (tuple, list)):
                    require_tensor(inputs[0])
            unready = not layer._built or id(layer) in state.being_built
            if unready and build_once(layer, _by_position(layer, forward, inputs, options) if options else inputs):
                _warn_if_stray(layer, callers)
            token = scope_variable.set(layer._scope(scope))
            try:
                if callers:
                    outputs = forward(layer, *inputs, **options)
                else:
                    outputs = _run_outermost(layer, functools.partial(forward, layer, **options), inputs)
            finally:
                scope_variable.reset(token)
        except MinidlError as error:
            error.where = error.where or scope.where
            raise
        except TypeError:
            _require_signature(scope.where, forward, (layer, *inputs), options)
            raise
        if not callers and layer._first_call is None:
            vars(layer)["_first_call"] = tree.map_leaves(_outline, (inputs, options))
            state.note_unused(layer)
        for observed, seen in observers.get():
            if observed is layer:
                seen.append(outputs)
        return outputs

    wrapped._wrapped = True  # type: ignore[attr-defined]
    return wrapped


def _as_outermost(layer: LayerBase) -> LayerBase:
    """Return the layer for its scope. The record that it keeps for `backward` has that scope, and must not hold it."""
    keeps_record = layer._training and not open_tapes.get() and tracing.get() is None
    return weakref.proxy(layer) if keeps_record else layer


def _outline(x: Any) -> Any:
    return Value(x._spec) if isinstance(x, Tensor) else x


def sketch(layer: LayerBase, call: Outline) -> Any:
    """Trace a call without computing anything, for the shapes of its outputs. What is unbuilt gets built."""
    trace, device = Trace(), layer._placement()[0]
    inputs, options = tree.map_leaves(lambda x: Tensor._traced(trace, x, device) if isinstance(x, Value) else x, call)
    with untraced():
        tracing.set(trace)
        try:
            return layer.forward(*inputs, **options)
        finally:
            trace.records.clear()  # They point back to the trace, and would keep the model alive with it.


def _require_signature(
    where: str | None, method: Callable[..., Any], inputs: Sequence[Any], options: dict[str, Any]
) -> None:
    """Called only after a TypeError, to tell a call that does not fit from a fault inside the method."""
    try:
        inspect.signature(method).bind(*inputs, **options)
    except TypeError as mismatch:
        error = ArgumentError(
            f"the {len(inputs) - 1} inputs given do not fit its {method.__name__} method: {mismatch}."
        )
        error.where = where
        raise error from None


def require_tensor(x: Any) -> Tensor:
    """For a layer that reads its input's shape before any op has seen it. A layer may be given numbers as well."""
    if not isinstance(x, Tensor):
        hint = "If it is a recurrent layer's (y, state), pass on y alone" if isinstance(x, tuple) else "Try md.tensor"
        raise DTypeError(f"expected a tensor or a NumPy array, but got {type(x).__name__}. {hint}.")
    return x


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or (isinstance(x, Tensor) and x._device is None and not x._number)


def _replaced(
    inputs: tuple[Any, ...], options: dict[str, Any], wanted: Callable[[Any], bool], convert: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """The arguments with some leaves converted. One that has none is not copied, so that `forward` can change it."""

    def replaced(argument: Any) -> Any:
        leaves, structure = tree.flatten(argument)
        if not any(map(wanted, leaves)):
            return argument
        return structure.unflatten([convert(leaf) if wanted(leaf) else leaf for leaf in leaves])

    return tuple(map(replaced, inputs)), {name: replaced(value) for name, value in options.items()}


def _are_placed(arguments: Iterable[Any], or_plain: bool = False) -> bool:
    """Whether all are tensors on a device or, with `or_plain`, values such as None that hold no array."""
    for x in arguments:
        if x._device is None if isinstance(x, Tensor) else not (or_plain and type(x) in _PLAIN_TYPES):
            return False
    return True


def _placed(layer: LayerBase, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    if _are_placed(inputs) and (not options or (inputs and _are_placed(options.values(), or_plain=True))):
        return inputs, options
    leaves = tree.leaves_of((inputs, options))
    if any(map(is_foreign, leaves)):
        return _placed(layer, *_replaced(inputs, options, is_foreign, from_foreign))
    if any(map(_is_array, leaves)):
        device, dtype = layer._placement()
        device = device or next((x._device for x in leaves if isinstance(x, Tensor) and x._device), find_device("cpu"))
        return _replaced(inputs, options, _is_array, lambda x: placed(x, device, dtype))
    if inputs and not isinstance(inputs[0], int | float) and not any(isinstance(x, Tensor) for x in leaves):
        raise DTypeError(f"a layer takes tensors or NumPy arrays, but got {type(inputs[0]).__name__}. Try md.tensor.")
    return inputs, options


def _by_position(
    layer: LayerBase, forward: Callable[..., Any], inputs: tuple[Any, ...], options: dict[str, Any]
) -> Any:
    """Inputs given by name count for `build` too, as far as it takes them."""
    named = inspect.signature(forward).bind(layer, *inputs, **options).args[1:]
    kinds = [parameter.kind for parameter in inspect.signature(layer.build).parameters.values()]
    return named if inspect.Parameter.VAR_POSITIONAL in kinds else named[: max(len(inputs), len(kinds))]


def build_once(layer: LayerBase, inputs: Sequence[Any]) -> bool:
    """Build a layer, unless another thread has done so meanwhile. Return whether this one did.

    A layer that was not told otherwise is built where its input is, and in float64 for a float64 input.
    """
    with_tensors = [x for x in inputs if any(isinstance(leaf, Tensor) for leaf in tree.leaves_of(x))]
    tensors = [leaf for leaf in tree.leaves_of(with_tensors) if isinstance(leaf, Tensor)]
    shapes = tree.map_leaves(lambda x: x.shape if isinstance(x, Tensor) else x, with_tensors)
    shapes = shapes if inspect.signature(layer.build).parameters else []
    device = tensors[0]._device if tensors else None
    try:
        return state.build(layer, shapes, device, FLOAT64 if any(x.dtype == FLOAT64 for x in tensors) else None)
    except TypeError:
        if inputs and (not tensors or layer._shapes_for({}) is not None):  # minidl's own layers take a tensor
            require_tensor(inputs[0])
        _require_signature(None, type(layer).build, (layer, *shapes), {})
        raise


def _warn_if_stray(layer: LayerBase, callers: Sequence[Any]) -> None:
    held = (found for caller in reversed(callers) for _, found in caller._named_layers())
    if callers and layer._members(Variable) and not any(found is layer for found in held):
        warnings.warn(
            f"{callers[-1].__class__.__name__} calls a {type(layer).__name__} that is not among its attributes, so its "
            "Variables are neither trained nor saved. Keep it in an attribute, or in a list or a dict there.",
            stacklevel=3,
        )


def _keep(layer: LayerBase, kept: Record | None) -> None:
    if trace := tracing.get():
        trace.records[id(layer)], trace.outermost_layers[id(layer)] = kept, layer
    elif kept is None:
        forget_record(layer)
    else:
        (layer._records or vars(layer).setdefault("_records", threading.local())).latest = kept


def forget_record(layer: LayerBase) -> None:
    if layer._records is not None:
        layer._records.latest = None


def _run_outermost(layer: LayerBase, run: Callable[..., Any], inputs: tuple[Any, ...]) -> Any:
    if not layer._training or not open_tapes.get():
        _keep(layer, None)
    if not layer._training or open_tapes.get():
        return run(*inputs)
    # An input gets an identity of its own, so that one tensor passed twice gets two gradients. A container is copied
    # for that only where it must be.
    counts = Counter(map(id, tree.leaves_of(inputs)))

    def is_shared(x: Any) -> bool:
        return _has_gradient(x) and (counts[id(x)] > 1 or isinstance(x, Variable) or any(x is each for each in inputs))

    inputs, _ = _replaced(inputs, {}, is_shared, stop_gradient)
    as_given = tree.map_leaves(lambda x: x, inputs)
    with Tape() as tape:
        for x in filter(_has_gradient, tree.leaves_of(inputs)):
            tape.watch(x)
        outputs = run(*inputs)
    _keep(layer, Record(tape, as_given, outputs))
    return outputs


def _has_gradient(x: Any) -> bool:
    return isinstance(x, Tensor) and x.dtype in FLOATS and not x._number


def backward(layer: LayerBase, dy: Any) -> tuple[Any, dict[Variable, Tensor]]:
    trace = tracing.get()
    kept: Record | None = trace.records.get(id(layer)) if trace else getattr(layer._records, "latest", None)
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
