"""PyTorch twins of the benchmarked transformers. Their parameters have minidl's names."""

from functools import partial

import torch
from torch import nn
from torch.nn import functional as F

from benchmarks.transformer_models import SMALL_GPT, rotations


def split_heads(x, heads):
    return x.unflatten(-1, (heads, -1)).transpose(1, 2)


def join_heads(x):
    return x.transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self, width, heads, is_causal, approximate):
        super().__init__()
        self.heads, self.is_causal, self.approximate = heads, is_causal, approximate
        self.norm1, self.qkv, self.out = nn.LayerNorm(width), nn.Linear(width, 3 * width), nn.Linear(width, width)
        self.norm2, self.up, self.down = nn.LayerNorm(width), nn.Linear(width, 4 * width), nn.Linear(4 * width, width)

    def forward(self, x):
        q, k, v = (split_heads(part, self.heads) for part in self.qkv(self.norm1(x)).chunk(3, -1))
        x = x + self.out(join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=self.is_causal)))
        return x + self.down(F.gelu(self.up(self.norm2(x)), approximate=self.approximate))


class VisionTransformer(nn.Module):
    def __init__(self, size, classes, depth=12, width=768, heads=12):
        super().__init__()
        self.token = nn.Parameter(torch.zeros(1, 1, width))
        self.positions = nn.Parameter(torch.zeros(1 + (size // 16) ** 2, width))
        self.patches = nn.Conv2d(3, width, 16, 16)
        self.blocks = nn.Sequential(*(Block(width, heads, False, "none") for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes)

    def forward(self, images):
        x = self.patches(images).flatten(2).transpose(1, 2)
        x = torch.cat([self.token.to(x.dtype).expand(len(x), -1, -1), x], 1) + self.positions
        return self.head(self.norm(self.blocks(x))[:, 0])


class Gpt2(nn.Module):
    def __init__(self, size, classes, depth=12, width=768, heads=12):
        super().__init__()
        self.tokens, self.positions = nn.Embedding(classes, width), nn.Embedding(1024, width)
        self.blocks = nn.Sequential(*(Block(width, heads, True, "tanh") for _ in range(depth)))
        self.norm, self.head = nn.LayerNorm(width), nn.Linear(width, classes, bias=False)

    def forward(self, tokens):
        x = self.tokens(tokens) + self.positions(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.norm(self.blocks(x))).flatten(0, 1)


def rotated(x, cos, sin):
    first, second = x.chunk(2, -1)
    return torch.cat([first * cos - second * sin, second * cos + first * sin], -1)


class LlamaBlock(nn.Module):
    def __init__(self, width, heads, key_heads, hidden):
        super().__init__()
        self.heads, self.key_heads, shared = heads, key_heads, width // heads * key_heads
        self.norm1, self.norm2 = nn.RMSNorm(width, 1e-5), nn.RMSNorm(width, 1e-5)
        self.q, self.k, self.v, self.out = (nn.Linear(width, n, bias=False) for n in (width, shared, shared, width))
        self.gate, self.up = nn.Linear(width, hidden, bias=False), nn.Linear(width, hidden, bias=False)
        self.down = nn.Linear(hidden, width, bias=False)

    def forward(self, x, cos, sin):
        h = self.norm1(x)
        q = rotated(split_heads(self.q(h), self.heads), cos, sin)
        k = rotated(split_heads(self.k(h), self.key_heads), cos, sin)
        v = split_heads(self.v(h), self.key_heads)
        x = x + self.out(join_heads(F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)))
        h = self.norm2(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


class Llama(nn.Module):
    def __init__(self, size, classes, depth=30, width=576, heads=9, key_heads=3, hidden=1536):
        super().__init__()
        self.table = nn.Parameter(torch.zeros(classes, width))
        self.blocks = nn.ModuleList(LlamaBlock(width, heads, key_heads, hidden) for _ in range(depth))
        self.norm = nn.RMSNorm(width, 1e-5)
        for name, values in zip(("cos", "sin"), rotations(size, width // heads), strict=True):
            self.register_buffer(name, torch.from_numpy(values), persistent=False)

    def forward(self, tokens):
        x = F.embedding(tokens, self.table)
        for block in self.blocks:
            x = block(x, self.cos, self.sin)
        return F.linear(self.norm(x), self.table).flatten(0, 1)


MODELS = {"vit": VisionTransformer, "gpt2": Gpt2, "small_gpt": partial(Gpt2, **SMALL_GPT), "llama": Llama}
