"""A vision transformer and two language models, written as a user would write them."""

from functools import partial

import numpy as np

import minidl as md
from minidl import ops
from minidl.layers import Convolution, Dense, Embedding, Layer, LayerNorm, Sequential, init


def split_heads(x, heads):
    return x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def join_heads(x):
    return x.transpose(0, 2, 1, 3).reshape(x.shape[0], x.shape[2], -1)


class Block(Layer):
    def __init__(self, width, heads, is_causal, approximate):
        super().__init__()
        self.heads, self.is_causal, self.approximate = heads, is_causal, approximate
        self.norm1, self.qkv, self.out = LayerNorm(), Dense(3 * width), Dense(width)
        self.norm2, self.up, self.down = LayerNorm(), Dense(4 * width), Dense(width)

    def forward(self, x):
        q, k, v = (split_heads(part, self.heads) for part in ops.split(self.qkv(self.norm1(x)), 3, -1))
        x = x + self.out(join_heads(ops.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)))
        return x + self.down(ops.gelu(self.up(self.norm2(x)), approximate=self.approximate))


class VisionTransformer(Layer):
    """ViT-B/16."""

    def __init__(self, classes, depth=12, width=768, heads=12):
        super().__init__()
        self.width = width
        self.patches = Convolution(width, 16, 16)
        self.blocks = Sequential(*(Block(width, heads, False, "none") for _ in range(depth)))
        self.norm, self.head = LayerNorm(), Dense(classes)

    def build(self, shape):
        self.token = self.parameter((1, 1, self.width), init.normal(std=0.02))
        self.positions = self.parameter((1 + (shape[2] // 16) * (shape[3] // 16), self.width), init.normal(std=0.02))

    def forward(self, images):
        x = self.patches(images).reshape(len(images), self.width, -1).transpose(0, 2, 1)
        token = ops.broadcast_to(self.token.astype(x.dtype), (len(x), 1, self.width))
        x = ops.concatenate([token, x], axis=1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


class Gpt2(Layer):
    """GPT-2 small, with a head of its own."""

    def __init__(self, classes, depth=12, width=768, heads=12):
        super().__init__()
        self.tokens, self.positions = Embedding(classes, width), Embedding(1024, width)
        self.blocks = Sequential(*(Block(width, heads, True, "tanh") for _ in range(depth)))
        self.norm, self.head = LayerNorm(), Dense(classes, bias=False)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(np.arange(tokens.shape[1]))
        return self.head(self.norm(self.blocks(x))).reshape(tokens.size, -1)


class RmsNorm(Layer):
    def build(self, shape):
        self.weight = self.parameter(shape[-1], init.ones)

    def forward(self, x):
        return x / ops.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * self.weight


def rotations(length, width):
    """The cosines and sines of rotary positions, as (length, width / 2)."""
    angles = np.outer(np.arange(length), 10_000.0 ** (-np.arange(0, width, 2) / width))
    return np.cos(angles).astype(np.float32), np.sin(angles).astype(np.float32)


def rotated(x, cos, sin):
    first, second = ops.split(x, 2, -1)
    return ops.concatenate([first * cos - second * sin, second * cos + first * sin], axis=-1)


class LlamaBlock(Layer):
    def __init__(self, width, heads, key_heads, hidden):
        super().__init__()
        self.heads, self.key_heads, shared = heads, key_heads, width // heads * key_heads
        self.norm1, self.norm2 = RmsNorm(), RmsNorm()
        self.q, self.k, self.v, self.out = (Dense(size, bias=False) for size in (width, shared, shared, width))
        self.gate, self.up, self.down = (Dense(size, bias=False) for size in (hidden, hidden, width))

    def forward(self, x, cos, sin):
        h = self.norm1(x)
        q = rotated(split_heads(self.q(h), self.heads), cos, sin)
        k = rotated(split_heads(self.k(h), self.key_heads), cos, sin)
        v = split_heads(self.v(h), self.key_heads)
        x = x + self.out(join_heads(ops.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)))
        h = self.norm2(x)
        return x + self.down(ops.silu(self.gate(h)) * self.up(h))


class Llama(Layer):
    """The shape of SmolLM2-135M: grouped heads, rotary positions, gated MLPs, and a head tied to the embedding."""

    def __init__(self, classes, depth=30, width=576, heads=9, key_heads=3, hidden=1536):
        super().__init__()
        self.head_width = width // heads
        self.table = self.parameter((classes, width), init.normal(std=0.02))
        self.blocks = Sequential(*(LlamaBlock(width, heads, key_heads, hidden) for _ in range(depth)))
        self.norm = RmsNorm()

    def forward(self, tokens):
        x = ops.embedding(tokens, self.table)
        cos, sin = (md.tensor(each, x.device) for each in rotations(tokens.shape[1], self.head_width))
        for block in self.blocks:
            x = block(x, cos, sin)
        return ops.linear(self.norm(x), self.table).reshape(tokens.size, -1)


SMALL_GPT = {"depth": 6, "width": 384, "heads": 6}  # The usual size for learning a text by its characters.
MODELS = {"vit": VisionTransformer, "gpt2": Gpt2, "small_gpt": partial(Gpt2, **SMALL_GPT), "llama": Llama}
