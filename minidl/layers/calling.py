"""Around a layer's `forward`: its inputs are placed, it is built, and its ops run in its scope."""

from __future__ import annotations

import functools
import inspect
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import numpy as np

from minidl.core.conversion import from_foreign, is_foreign, placed
from minidl.core.device import device as find_device
from minidl.core.dispatch import open_tapes
from minidl.core.settings import current_scope, scope_variable
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing
from minidl.ir.dtypes import FLOAT64
from minidl.ir.graph import Value
from minidl.ir.scope import Scope
from minidl.layers import state
from minidl.layers.backward import run_outermost
from minidl.layers.base import LayerBase
from minidl.support import tree
from minidl.support.containers import unwrapped
from minidl.support.context import holding
from minidl.support.errors import ArgumentError, DTypeError, MinidlError

observers: ContextVar[tuple[tuple[LayerBase, list[Any]], ...]] = ContextVar("observers", default=())

_PLAIN_TYPES = (type(None), bool, int, float, str)


@contextmanager
def record(layer: LayerBase) -> Iterator[list[Any]]:
    """Collect a layer's output from each call inside the block, for example to ask a Tape for its gradient."""
    if not hasattr(layer, "_named_layers"):
        raise ArgumentError(f"md.record takes one of the model's layers, such as model[2], but got {layer!r}.")
    seen: list[Any] = []
    with holding(observers, (*observers.get(), (unwrapped(layer), seen))):
        yield seen


def wrap(forward: Callable[..., Any]) -> Callable[..., Any]:
    """Return the method that takes the place of a class's own `forward`."""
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
                    outputs = run_outermost(layer, functools.partial(forward, layer, **options), inputs)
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


def _require_signature(
    where: str | None, method: Callable[..., Any], inputs: Sequence[Any], options: dict[str, Any]
) -> None:
    """Raise if a call does not fit a method. After a TypeError, this tells that from a fault inside the method."""
    try:
        inspect.signature(method).bind(*inputs, **options)
    except TypeError as mismatch:
        error = ArgumentError(
            f"the {len(inputs) - 1} inputs given do not fit its {method.__name__} method: {mismatch}."
        )
        error.where = where
        raise error from None


def require_tensor(x: Any) -> Tensor:
    """Return an input, or raise unless it is a tensor. This is for a layer that reads a shape before any op does."""
    if not isinstance(x, Tensor):
        hint = "If it is a recurrent layer's (y, state), pass on y alone" if isinstance(x, tuple) else "Try md.tensor"
        raise DTypeError(f"expected a tensor or a NumPy array, but got {type(x).__name__}. {hint}.")
    return x


def _is_array(x: Any) -> bool:
    return isinstance(x, np.ndarray) or (isinstance(x, Tensor) and x._device is None and not x._number)


def _replaced(
    inputs: tuple[Any, ...], options: dict[str, Any], wanted: Callable[[Any], bool], convert: Callable[[Any], Any]
) -> tuple[tuple[Any, ...], dict[str, Any]]:
    """Return the arguments with some leaves converted. One that has none is not copied, so `forward` can change it."""
    replaced = functools.partial(tree.replace_leaves, wanted=wanted, convert=convert)
    return tuple(map(replaced, inputs)), {name: replaced(value) for name, value in options.items()}


def _are_placed(arguments: Iterable[Any], or_plain: bool = False) -> bool:
    """Whether all are tensors on a device or, with `or_plain`, values such as None that hold no array."""
    for x in arguments:
        if x._device is None if isinstance(x, Tensor) else not (or_plain and type(x) in _PLAIN_TYPES):
            return False
    return True


def _placed(layer: LayerBase, inputs: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Return the inputs and options, with each array as a tensor on the layer's device and in its float type."""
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
    """Return the inputs for `build`, with those that were given by name, as far as it takes them."""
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
