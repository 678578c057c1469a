"""A causal language model, and how it writes."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from minidl import ops
from minidl.compiler.function import compile
from minidl.core.conversion import operands, tensor
from minidl.core.dispatch import untaped
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import INT64, Array
from minidl.ir.spec import Shape
from minidl.layers import Dense, Dropout, Layer, LayerNorm, init
from minidl.layers.transformer import KeyValueCache
from minidl.models.sampling import Chosen, Sampler
from minidl.ops.indexing import integers
from minidl.ops.products import product_type
from minidl.support.arguments import flag, integer
from minidl.support.containers import unwrapped
from minidl.support.errors import ArgumentError, ShapeError
from minidl.support.forks import Lock
from minidl.support.sizes import power_of_two_above, round_up

EMBEDDING = init.normal(std=0.02)  # A tied head then starts with logits near zero.
CHUNK = 32  # A prompt is read this many tokens at a time, so that one program serves prompts of every length.
LONG_CHUNK = 256  # This uses each weight more often. A prompt with two of these repays a program for them.
SMALLEST_CACHE, SMALLEST_CACHES = 128, 512  # These are the fewest positions for one row, and for a whole batch.
AHEAD = 8  # A GPU writes so many tokens before the host waits for them, and looks for `stop`.


def require_tokens(tokens: Tensor, positions: int) -> None:
    """Raise unless `tokens` is (batch, length), and no longer than a model's positions."""
    if tokens.ndim != 2:
        raise ShapeError(f"expected tokens as (batch, length), but got shape {tokens.shape}.")
    if tokens.shape[1] > positions:
        raise ShapeError(f"this model has {positions} positions, but got {tokens.shape[1]} tokens. Give it fewer.")


class _Caches:
    """The caches that `generate` keeps between calls, since its programs are compiled for these very Variables."""

    def __init__(self) -> None:
        self.turn = Lock()
        self.made_for: object = None
        self.size = 0
        self.each: list[KeyValueCache] = []

    def __reduce__(self) -> tuple[Any, ...]:
        return _Caches, ()  # A copy of the model starts without any.


class _Programs:
    """The compiled functions with which a model writes into some caches.

    They are traced on a twin that shares the model's attributes, and the model keeps them in a slot outside those.
    Nothing then leads back to the model, so its memory is free as soon as it is dropped.
    """

    def __init__(self, model: "LanguageModel", caches: list[KeyValueCache]) -> None:
        twin = object.__new__(type(model))
        object.__setattr__(twin, "__dict__", vars(model))
        self.caches, self.sample = caches, compile(Sampler.choose)
        # A compiled function writes its quickest kernels for the first shapes that it meets, so each length has one.
        self.read_long_chunk, self.read_chunk, self.read_token = (compile(twin._step) for _ in range(3))


class _WithPrograms:
    """The slot for a model's programs, which a layer's own class cannot have."""

    __slots__ = ("_programs",)
    _programs: _Programs


class LanguageModel(Layer, _WithPrograms):
    """From (batch, length) tokens to the (batch, length, vocabulary) logits of the token after each.

    `blocks` are `TransformerBlock`s with causal `SelfAttention`, and `norm` makes the norm after them. A sequence has
    at most `positions` tokens. Turn `learned_positions` off if the attention is rotary. A `tied` head is the embedding.
    `forward(tokens, mask=None)`: the mask is 0 or False for padding, which may be on either side.
    """

    def __init__(
        self,
        vocabulary: int,
        width: int,
        blocks: Sequence[Any],
        *,
        positions: int,
        learned_positions: bool = True,
        norm: Callable[[], Layer] = LayerNorm,
        tied: bool = True,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        self.vocabulary, self.width = integer("vocabulary", vocabulary), integer("width", width)
        self.positions = integer("positions", positions)
        self.learned_positions = flag("learned_positions", learned_positions)
        self.dropout, self.blocks, self.norm = Dropout(dropout), list(blocks), norm()
        if not all(getattr(getattr(block, "attention", None), "causal", False) for block in self.blocks):
            raise ArgumentError("each block needs SelfAttention(..., causal=True), or it would see the next token.")
        self.head = None if flag("tied", tied) else Dense(vocabulary, bias=False)
        self._caches = _Caches()

    def build(self, *input_shapes: Shape) -> None:
        self.token_embedding = self.parameter((self.vocabulary, self.width), EMBEDDING)
        if self.learned_positions:
            self.position_embedding = self.parameter((self.positions, self.width), EMBEDDING)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, 1),)

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        require_tokens(tokens, self.positions)
        mask = None if mask is None else operands(tokens, mask)[1]
        if mask is not None and mask.shape != tokens.shape:
            raise ShapeError(f"the mask must have the tokens' shape {tokens.shape}, but has {mask.shape}.")
        first = 0 if mask is None else (mask != 0).astype(INT64).argmax(1, keepdims=True)
        x = self._embedded(tokens, np.arange(tokens.shape[1]) - first)
        for block in self.blocks:
            x = block(x, mask)
        return self._logits(x)

    def _embedded(self, tokens: Tensor, positions: Any) -> Any:
        """Return the input of the first block. The padding before a row has negative positions."""
        x = ops.embedding(tokens, self.token_embedding)
        if self.learned_positions:
            x = x + ops.embedding(positions * (positions > 0), self.position_embedding)
        return self.dropout(x)

    def _logits(self, x: Tensor) -> Tensor:
        x = self.norm(x)
        return ops.linear(x, self.token_embedding) if self.head is None else self.head(x)

    def _step(
        self, tokens: Tensor, start: Tensor, padding: Tensor, caches: list[KeyValueCache]
    ) -> tuple[Tensor, Chosen]:
        """Read tokens into the caches at `start`, and return the logits of the next ones, and the likeliest.

        Each row's first `padding` is masked.
        """
        x = self._embedded(tokens, start + np.arange(tokens.shape[1]) - padding)
        for block, cache in zip(self.blocks, caches, strict=True):
            x = block(x, np.arange(cache.keys.shape[2]) >= padding, cache, start)
        logits = self._logits(x[:, -1]).astype("float32")
        return logits, Chosen.of(logits.argmax(1, keepdims=True), logits)

    def _following(
        self, prompts: Array, padding: Array, n: int, sampler: Sampler | None, programs: _Programs
    ) -> Iterator[Array]:
        """Yield each of the `n` next columns of tokens. They go from step to step without leaving the device."""
        end, device, unread = prompts.shape[1], self.token_embedding.device, list[Chosen]()
        masked, ahead = tensor(padding, device), AHEAD if device.asynchronous else 1
        start, before_last, caches = 0, end - CHUNK if n else 0, programs.caches
        while start < before_last:
            is_long = before_last >= 2 * LONG_CHUNK and start + LONG_CHUNK <= before_last
            read, length = (programs.read_long_chunk, LONG_CHUNK) if is_long else (programs.read_chunk, CHUNK)
            read(tensor(prompts[:, start : start + length], device), np.array([start]), masked, caches)
            start += length
        tokens = tensor(prompts[:, -CHUNK:], device)
        # One draw serves all the steps, so later random numbers do not depend on how far a device has run ahead.
        uniform = ops.random_uniform((n, len(prompts), 1)).numpy() if sampler else np.empty(0)
        for position in range(end, end + n):
            read = programs.read_chunk if position == end else programs.read_token
            logits, likeliest = read(tokens, np.array([position - tokens.shape[1]]), masked, caches)
            unread.append(programs.sample(sampler, logits, uniform[position - end]) if sampler else likeliest)
            tokens = unread[-1].tokens
            if len(unread) == ahead or position + 1 == end + n:
                yield from map(Chosen.read, unread)
                unread.clear()

    def generate(
        self,
        tokens: Any,
        n: int,
        *,
        temperature: float | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        stop: int | Sequence[int] | None = None,
    ) -> Tensor:
        """The (batch, length) `tokens` with `n` more in each row: the likeliest, unless a way to sample is given.

        Sampling divides the logits by `temperature`, keeps the `top_k` best, and of those the fewest that make up
        `top_p`. It follows `md.seed`. `stop` is a token or a list of them, and a row that has written one repeats it to
        the end. Prompts of unequal length are a list of lists, and come back padded on the left with the first `stop`,
        or else with 0.
        """
        sampler, n = Sampler.of(self.vocabulary, temperature, top_k, top_p), integer("n", n, least=0)
        stops = [] if stop is None else [integer("stop", each, least=0) for each in np.ravel(stop).tolist()]
        if max(stops, default=0) >= self.vocabulary:
            raise ArgumentError(f"stop must be one of the {self.vocabulary} tokens, but got {stop}.")
        prompts = self._prompts(tokens, n)
        longest = max(map(len, prompts))
        end = round_up(longest, CHUNK)
        written = np.full((len(prompts), end + n), stops[0] if stops else 0, INT64)
        padding = np.array([[end - len(prompt)] for prompt in prompts])
        for row, prompt in zip(written, prompts, strict=True):
            row[end - len(prompt) : end] = prompt

        with self._writing(*written.shape) as programs:
            going = np.ones(len(prompts), bool)
            for position, column in enumerate(self._following(written[:, :end], padding, n, sampler, programs), end):
                written[going, position] = column[going]
                stopping = going & np.isin(column, stops)
                written[stopping, position:] = column[stopping, None]
                going &= ~stopping
                if not going.any():
                    break
        return tensor(written[:, end - longest :], self.token_embedding.device)

    def _prompts(self, tokens: Any, n: int) -> list[Array]:
        """Return the prompts as vectors, or raise unless each is made of tokens and leaves room for `n` more."""
        rows = tokens if isinstance(tokens, list | tuple) else np.atleast_1d(tokens)
        if not len(rows) or any(np.ndim(row) != 1 or not len(row) for row in rows):
            raise ShapeError("generate takes (batch, length) tokens, or a list of lists, and no row may be empty.")
        prompts = [np.asarray(integers("tokens", row)) for row in rows]
        for prompt in prompts:
            if (unknown := prompt[(prompt < 0) | (prompt >= self.vocabulary)]).size:
                raise ArgumentError(f"got the token {unknown[0]}, but this model's are 0 to {self.vocabulary - 1}.")
            if len(prompt) + n > self.positions:
                raise ArgumentError(
                    f"this model has {self.positions} positions, but a prompt of {len(prompt)} tokens and {n} more "
                    f"need {len(prompt) + n}. Shorten the prompt, or ask for fewer."
                )
        return prompts

    @contextmanager
    def _writing(self, batch: int, length: int) -> Iterator[_Programs]:
        """Give programs for at least `length` positions, with the model in eval mode and to this thread alone."""
        with self._caches.turn, untaped():
            layers, kept = [layer for _, layer in self._named_layers()], self._caches
            if not all(layer._built for layer in layers):
                self.setup((1,), dtype=INT64)
            weight = self.token_embedding
            wanted = batch, len(self.blocks), weight.device, product_type(weight.dtype)
            if kept.made_for != wanted or kept.size < length:
                size = power_of_two_above(max(length, SMALLEST_CACHE, SMALLEST_CACHES // batch))
                size = min(size, self.positions + CHUNK)
                kept.each = [block.attention.new_cache(batch, size) for block in self.blocks]
                kept.made_for, kept.size = wanted, size
            model = unwrapped(self)
            if not hasattr(model, "_programs") or model._programs.caches is not kept.each:
                object.__setattr__(model, "_programs", _Programs(model, kept.each))
            training = [layer for layer in layers if layer.training]
            try:
                for layer in training:
                    layer._training = False
                yield model._programs
            finally:
                for layer in training:
                    layer._training = True
