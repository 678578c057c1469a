"""A compiled layer, which is still a layer: of a subclass of its class, and with the very same dict of attributes."""

import copy
import functools
from collections.abc import Callable
from typing import Any

from minidl.layers.layer import Layer
from minidl.support.containers import Wrapper


class CompiledLayer(Wrapper):
    """What a compiled layer does differently from the layer that it wraps."""

    __wrapped__: Layer
    _compile: Callable[[Layer], Any]
    _compiled_call: Any

    def __init_subclass__(cls) -> None:
        """The hooks of the layer's own class, such as one that fills a registry, do not hear of its compiled form."""

    @property
    def __call__(self) -> Any:
        return self._compiled_call

    def forward(self, *inputs: Any, **options: Any) -> Any:
        """In training mode it is the plain layer's, which keeps the record that `backward` needs."""
        layer = self.__wrapped__
        return (layer.forward if layer.training else self._compiled_call)(*inputs, **options)

    def backward(self, dy: Any) -> Any:
        return self.__wrapped__.backward(dy)

    def explain(self, *inputs: Any, **options: Any) -> Any:
        return self._compiled_call.explain(*inputs, **options)

    def __copy__(self) -> Any:
        return compiled_layer(copy.copy(self.__wrapped__), self._compile)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return compiled_layer(copy.deepcopy(self.__wrapped__, memo), self._compile)

    def __reduce__(self) -> tuple[Any, ...]:
        return compiled_layer, (self.__wrapped__, self._compile)


@functools.lru_cache(maxsize=256)
def _subclass_of(kind: type) -> type:
    slots = ("__wrapped__", "_compile", "_compiled_call")
    members = {"__slots__": slots, "__module__": kind.__module__, "__doc__": kind.__doc__}
    return type(kind.__name__, (CompiledLayer, kind), members)


def compiled_layer(layer: Layer, compile: Callable[[Layer], Any]) -> Any:
    """Return a layer whose calls go to `compile(layer)`."""
    if isinstance(layer, CompiledLayer):
        return layer
    kind: type = type(layer)
    twin: Any = object.__new__(_subclass_of(kind))
    members = {"__dict__": vars(layer), "__wrapped__": layer, "_compile": compile, "_compiled_call": compile(layer)}
    for name, value in members.items():
        object.__setattr__(twin, name, value)
    return twin
