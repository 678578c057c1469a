"""The container, the dense layer, dropout and the embedding."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.layers import init
from minidl.layers.layer import Layer
from minidl.layers.state import saved_width
from minidl.ops.indexing import padding_row
from minidl.support.arguments import flag, integer, real
from minidl.support.errors import ArgumentError, ShapeError


class Sequential(Layer):
    """Layers applied in order. It can be indexed, sliced and changed like a list."""

    def __init__(self, *layers: Layer) -> None:
        super().__init__()
        self._hold(list(layers))

    def _hold(self, layers: list[Layer]) -> None:
        for layer in layers:
            if not isinstance(layer, Layer):
                hint = "Unpack a list with Sequential(*layers)" if isinstance(layer, list) else "Subclass Layer"
                hint = f"Make one with {layer.__name__}(...)" if isinstance(layer, type) else hint
                raise ArgumentError(f"Sequential takes layers, but got {layer!r}. {hint}.")
        self._layers = tuple(layers)

    def forward(self, *inputs: Any) -> Any:
        if not inputs:
            raise ArgumentError("expected an input, but got none.")
        for layer in self._layers:
            inputs = (layer(*inputs),)
        return inputs[0]

    def append(self, layer: Layer) -> None:
        """Add a layer at the end."""
        self._hold([*self._layers, layer])

    def extend(self, layers: Iterable[Layer]) -> None:
        """Add several layers at the end."""
        self._hold([*self._layers, *layers])

    def insert(self, index: int, layer: Layer) -> None:
        """Add a layer before the one at a position."""
        self._hold([*self._layers[:index], layer, *self._layers[index:]])

    def __len__(self) -> int:
        return len(self._layers)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._layers)

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._layers[index]
        part = Sequential(*self._layers[index])
        part._training = self._training
        return part

    def __setitem__(self, index: int, layer: Layer) -> None:
        layers = list(self._layers)
        layers[index] = layer
        self._hold(layers)

    def __delitem__(self, index: int | slice) -> None:
        layers = list(self._layers)
        del layers[index]
        self._hold(layers)

    def _put(self, name: str, child: Any) -> None:
        if name.isdecimal():
            self[int(name)] = child
        else:
            super()._put(name, child)

    def _attributes(self) -> dict[str, Any]:
        return {"" if name == "_layers" else name: value for name, value in super()._attributes().items()}


class Dense(Layer):
    """A fully connected layer, `x @ weight.T + bias`. It takes its input width from the first input."""

    def __init__(self, out_features: int, bias: bool = True) -> None:
        super().__init__()
        self.out_features = integer("out_features", out_features)
        self._has_bias = flag("bias", bias, " Dense takes only its output width: the first input gives the other.")

    def build(self, input_shape: Shape) -> None:
        if not input_shape:
            raise ShapeError("expected (batch, features), but got a tensor of no dimensions.")
        self.weight = self.parameter((self.out_features, input_shape[-1]), init.fan_in_uniform(input_shape[-1]))
        self.bias = self.parameter((self.out_features,), init.zeros) if self._has_bias else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.linear(x, self.weight, self.bias)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, saved_width(saved, 1)),)


class Dropout(Layer):
    """In training, zeroes each value with probability `p` and scales the rest up to match."""

    def __init__(self, p: float = 0.5) -> None:
        super().__init__()
        self.p = real("p", p, most=1)

    def forward(self, x: Tensor) -> Tensor:
        return ops.dropout(x, self.p) if self.training else x


class Embedding(Layer):
    """Looks up each integer of its input in `weight`, a table of normal values. The row `padding_idx` stays zero."""

    def __init__(self, num_embeddings: int, embedding_dim: int, padding_idx: int | None = None) -> None:
        super().__init__()
        self.num_embeddings = integer("num_embeddings", num_embeddings)
        self.embedding_dim = integer("embedding_dim", embedding_dim)
        self.padding_idx = None if padding_idx is None else padding_row(padding_idx, num_embeddings)

    def build(self, input_shape: Shape) -> None:
        def table(shape: Shape, generator: np.random.Generator) -> Array:
            values = init.normal()(shape, generator)
            if self.padding_idx is not None:
                values[self.padding_idx] = 0
            return values

        self.weight = self.parameter((self.num_embeddings, self.embedding_dim), table)

    def forward(self, x: Tensor) -> Tensor:
        return ops.embedding(x, self.weight, self.padding_idx)

    def _given_shapes(self) -> tuple[Shape, ...]:
        return ((1,),)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1,),)
