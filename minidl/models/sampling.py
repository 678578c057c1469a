"""Choosing the next token from its logits."""

import numpy as np

from minidl import ops
from minidl.ir.dtypes import FLOAT64, Array
from minidl.support.arguments import integer, real
from minidl.support.errors import StateError

NOT_FINITE = "the model's logits are not finite. Check its weights, or use a wider precision."


class Sampler:
    """Draws on the host, so that other options need no other program. A greedy choice is left to the device."""

    def __init__(self, temperature: float | None, top_k: int | None, top_p: float | None) -> None:
        self.is_greedy = temperature == 0 or (temperature, top_k, top_p) == (None, None, None)
        self.temperature = 1.0 if temperature is None else real("temperature", temperature)
        self.top_k = None if top_k is None else integer("top_k", top_k)
        self.top_p = 1.0 if top_p is None else real("top_p", top_p, most=1)

    def choose(self, logits: Array) -> Array:
        """Draw a token for each row of (batch, vocabulary) logits."""
        best = logits.max(1, keepdims=True)
        if not np.isfinite(best).all():
            raise StateError(NOT_FINITE)
        order = self._candidates(logits)
        weights = np.exp((np.take_along_axis(logits, order, 1).astype(FLOAT64) - best) / self.temperature)
        totals = weights.cumsum(1)
        last_kept = (totals >= self.top_p * totals[:, -1:]).argmax(1, keepdims=True)
        draws = ops.random_uniform((len(logits), 1)).numpy() * np.take_along_axis(totals, last_kept, 1)
        return np.take_along_axis(order, (totals > draws).argmax(1, keepdims=True), 1)[:, 0]

    def _candidates(self, logits: Array) -> Array:
        """Return each row's `top_k` tokens. A sort takes longer than a GPU's step, so it is only done for `top_p`."""
        tokens = np.broadcast_to(np.arange(logits.shape[1]), logits.shape)
        if self.top_k is not None and self.top_k < logits.shape[1]:
            tokens = np.sort(np.argpartition(logits, -self.top_k, 1)[:, -self.top_k :], 1)
        if self.top_p == 1:
            return tokens
        return np.take_along_axis(tokens, np.argsort(-np.take_along_axis(logits, tokens, 1), 1), 1)
