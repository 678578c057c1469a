"""Choosing the next token from its logits, on their device."""

from typing import NamedTuple

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOAT64, Array
from minidl.support.arguments import integer, real
from minidl.support.errors import StateError

FEW = 128  # Finding so many of the likeliest tokens takes a fraction of the time of sorting them all.


class Chosen(NamedTuple):
    """The next token of each row."""

    tokens: Tensor  # (batch, 1)
    checked: Tensor  # The same tokens as a vector, with -1 for a row whose logits are not finite.

    @staticmethod
    def of(tokens: Tensor, logits: Tensor) -> "Chosen":
        return Chosen(tokens, ops.where(abs(logits.max(1)) < np.inf, tokens[:, 0], -1))

    def read(self) -> Array:
        if ((tokens := self.checked.numpy()) < 0).any():
            raise StateError("the model's logits are not finite. Check its weights, or use a wider precision.")
        return tokens


class Sampler(NamedTuple):
    """The options of sampling. They are arrays, so that one compiled program serves any values."""

    temperature: Array
    top_k: Array
    top_p: Array
    ranked: int | None  # So many of the likeliest tokens are put in order. None takes all, in their own order.

    @staticmethod
    def of(vocabulary: int, temperature: float | None, top_k: int | None, top_p: float | None) -> "Sampler | None":
        """Return the Sampler that `generate`'s options ask for, or None for the likeliest token."""
        is_greedy = temperature == 0 or (temperature, top_k, top_p) == (None, None, None)
        temperature = 1.0 if temperature is None else real("temperature", temperature)
        top_k = vocabulary if top_k is None else min(integer("top_k", top_k), vocabulary)
        top_p = 1.0 if top_p is None else real("top_p", top_p, most=1)
        ranked = None if (top_k, top_p) == (vocabulary, 1) else min(FEW, vocabulary) if top_k <= FEW else vocabulary
        return None if is_greedy else Sampler(np.array([temperature]), np.array([top_k]), np.array([top_p]), ranked)

    def choose(self, logits: Tensor, uniform: Tensor) -> Chosen:
        """Draw a token for each row of (batch, vocabulary) logits, given (batch, 1) numbers in [0, 1)."""
        kept, order = (logits, None) if self.ranked is None else ops.top_k(logits, self.ranked)
        weights = ops.exp((kept.astype(FLOAT64) - kept.max(1, keepdims=True)) / self.temperature)
        totals = ops.cumsum(ops.where(ops.arange(kept.shape[1], like=kept) < self.top_k, weights, 0), 1)
        total = ops.where(totals >= totals[:, -1:] * self.top_p, totals, np.inf).min(1, keepdims=True)
        drawn = (totals > total * uniform).argmax(1, keepdims=True)
        return Chosen.of(drawn if order is None else ops.take_along_axis(order, drawn, 1), logits)
