"""Transformers in which every position sees every other: BERT for text, and ViT for images."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.layers import Convolution, Dense, Dropout, Embedding, Layer, LayerNorm, init
from minidl.layers.transformer import ACTIVATIONS
from minidl.models.language import EMBEDDING, require_tokens
from minidl.support.errors import ShapeError


class Bert(Layer):
    """From (batch, length) tokens to (batch, length, width) states, or to the logits that a head makes of those."""

    def __init__(
        self,
        vocabulary: int,
        width: int,
        blocks: Sequence[Layer],
        positions: int,
        types: int,
        eps: float,
        dropout: float,
        head: Layer | None,
    ) -> None:
        super().__init__()
        self.token_embedding, self.type_embedding = Embedding(vocabulary, width), Embedding(types, width)
        self.position_embedding = Embedding(positions, width)
        self.norm, self.dropout, self.blocks, self.head = LayerNorm(eps=eps), Dropout(dropout), list(blocks), head

    def forward(self, tokens: Tensor, mask: Tensor | None = None, token_types: Tensor | None = None) -> Any:
        require_tokens(tokens, self.position_embedding.num_embeddings)
        types = self.type_embedding.weight[0] if token_types is None else self.type_embedding(token_types)
        x = self.token_embedding(tokens) + types + self.position_embedding(np.arange(tokens.shape[1]))
        x = self.dropout(self.norm(x))
        for block in self.blocks:
            x = block(x, mask)
        if isinstance(self.head, MaskedTokenHead):
            return self.head(x, self.token_embedding.weight)
        return x if self.head is None else self.head(x)


class MaskedTokenHead(Layer):
    """From BERT's states, and its embedding, to the logits of each position's own token."""

    def __init__(self, vocabulary: int, width: int, activation: str, eps: float) -> None:
        super().__init__()
        self.vocabulary, self.activation = vocabulary, activation
        self.transform, self.norm = Dense(width), LayerNorm(eps=eps)

    def build(self, *input_shapes: Shape) -> None:
        self.bias = self.parameter(self.vocabulary, init.zeros)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ()

    def forward(self, x: Tensor, embedding: Tensor) -> Tensor:
        return ops.linear(self.norm(ACTIVATIONS[self.activation](self.transform(x))), embedding, self.bias)


class ClassHead(Layer):
    """From BERT's states to the logits of classes: the whole text's, by way of a `pooler`, or else each token's."""

    def __init__(self, classes: int, pooler: Dense | None, dropout: float) -> None:
        super().__init__()
        self.pooler, self.dropout, self.fc = pooler, Dropout(dropout), Dense(classes)

    def forward(self, x: Tensor) -> Any:
        return self.fc(self.dropout(x if self.pooler is None else ops.tanh(self.pooler(x[:, 0]))))


class VisionTransformer(Layer):
    """From images of `input_shape` to the logits of classes or, with none, to (batch, 1 + patches, width) states."""

    # With pretrained weights, each channel's mean and deviation: it then takes (image - mean) / std, images in [0, 1].
    input_statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    _config: dict[str, Any] | None = None  # A run keeps this, so that it opens without the published files.

    def __init__(
        self,
        input_shape: Shape,
        patch: int,
        width: int,
        blocks: Sequence[Layer],
        eps: float,
        dropout: float,
        classes: int | None,
    ) -> None:
        super().__init__()
        self.input_shape, self.patch, self.width = input_shape, patch, width
        self.patches, self.dropout = Convolution(width, (patch, patch), patch), Dropout(dropout)
        self.blocks, self.norm = list(blocks), LayerNorm(eps=eps)
        self.fc = None if classes is None else Dense(classes)

    def build(self, *input_shapes: Shape) -> None:
        rows, columns = (side // self.patch for side in self.input_shape[1:])
        self.class_token = self.parameter((1, 1, self.width), EMBEDDING)
        self.position_embedding = self.parameter((1, 1 + rows * columns, self.width), EMBEDDING)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ()

    def forward(self, x: Tensor) -> Any:
        if x.shape[1:] != self.input_shape:
            raise ShapeError(f"this model takes a batch of images of {self.input_shape}, but got shape {x.shape}.")
        batch, count = len(x), self.position_embedding.shape[1] - 1
        patches = self.patches(x).transpose(0, 2, 3, 1).reshape(batch, count, self.width)
        first = ops.broadcast_to(self.class_token, (batch, 1, self.width))
        x = self.dropout(ops.concatenate([first, patches], 1) + self.position_embedding)
        for block in self.blocks:
            x = block(x)
        return self.norm(x) if self.fc is None else self.fc(self.norm(x[:, 0]))
