"""The parts of a transformer: rotary positions, self-attention with its cache, the MLP, and the block."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from minidl import ops
from minidl.core.conversion import operands
from minidl.core.tensor import Tensor, Variable
from minidl.ir.dtypes import Array, widened
from minidl.ir.spec import Shape
from minidl.layers.basic import Dense, Dropout
from minidl.layers.calling import require_tensor
from minidl.layers.layer import Layer
from minidl.layers.normalisation import LayerNorm
from minidl.layers.state import saved_width
from minidl.ops.gathering import overwritten
from minidl.ops.indexing import checked_integers, integers
from minidl.ops.products import product_type
from minidl.support.arguments import flag, integer, one_of, real
from minidl.support.errors import ArgumentError, ShapeError

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "gelu": ops.gelu,
    "gelu_tanh": partial(ops.gelu, approximate="tanh"),
    "relu": ops.relu,
    "silu": ops.silu,
}


class RotaryPositions(Layer):
    """Rotates the pairs of features `(i, i + width / 2)` of (..., length, width), each by its position times a rate.

    The rates are `base ** (-2 * i / width) / stretch`, where `stretch` is one number or one for each pair.
    `forward(x, positions=None)` takes integers that broadcast to (..., length), by default 0, 1, 2 and so on.
    """

    def __init__(self, base: float = 10000.0, stretch: float | Sequence[float] = 1.0) -> None:
        super().__init__()
        self.base = real("base", base, least=1)
        self.stretch = tuple(real("stretch", each, least=1e-6) for each in np.ravel(stretch).tolist())

    def forward(self, x: Tensor, positions: Any = None) -> Tensor:
        stretches = np.size(self.stretch)
        if require_tensor(x).ndim < 2 or x.shape[-1] % 2 or stretches not in (1, x.shape[-1] // 2):
            width = "an even width" if stretches == 1 else 2 * stretches
            raise ShapeError(f"expected (..., length, {width}), but got shape {x.shape}.")
        (length, width), wide = x.shape[-2:], widened(x.dtype)
        rates = self.base ** (-np.arange(0, width, 2) / width) / self.stretch
        positions = operands(x, np.arange(length) if positions is None else positions)[1]
        angles = positions.astype(wide)[..., None] * rates.astype(wide)
        cos, sin, (first, second) = ops.cos(angles), ops.sin(angles), ops.split(x, 2, -1)
        return ops.concatenate([first * cos - second * sin, second * cos + first * sin], -1).astype(x.dtype)


class KeyValueCache(NamedTuple):
    """The keys and values of earlier calls, each as (batch, heads, size, width)."""

    keys: Variable
    values: Variable

    def updated(self, key: Tensor, value: Tensor, start: Tensor) -> tuple[Tensor, Tensor]:
        """Store keys and values from the position `start` on, and return all that the cache then holds."""
        keys, values = overwritten(self.keys, key, start, 2), overwritten(self.values, value, start, 2)
        self.keys.assign(keys)
        self.values.assign(values)
        return keys, values


class SelfAttention(Layer):
    """Attention of (batch, length, width) to itself, through the Dense layers `query`, `key`, `value` and `output`.

    The query's heads share `kv_heads` heads of keys and values. `rotary` is a `RotaryPositions` for queries and keys.
    `output_bias` is as `bias` unless given. With a `window`, a position sees only those less than so far from it.

    `forward(x, mask=None, cache=None, start=0)`: `mask` is (batch, keys), and is 0 or False for padding. `x` begins at
    the position `start`. With a `cache` from `new_cache`, its keys and values are stored there, and it attends to the
    earlier ones too, so a mask has the cache's size. A compiled function should get `start` as an array.
    """

    def __init__(
        self,
        num_heads: int,
        *,
        kv_heads: int | None = None,
        head_width: int | None = None,
        causal: bool = False,
        window: int | None = None,
        rotary: RotaryPositions | None = None,
        bias: bool = True,
        output_bias: bool | None = None,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        self.num_heads = integer("num_heads", num_heads)
        self.kv_heads = self.num_heads if kv_heads is None else integer("kv_heads", kv_heads)
        if self.num_heads % self.kv_heads:
            raise ArgumentError(f"num_heads must be a multiple of kv_heads, but got {num_heads} and {kv_heads}.")
        if not isinstance(rotary, Layer | None):
            raise ArgumentError(f"rotary is a layer, such as RotaryPositions(), or None, but got {rotary!r}.")
        self.head_width = None if head_width is None else integer("head_width", head_width)
        self.causal, self.rotary, self.dropout = flag("causal", causal), rotary, real("dropout", dropout, most=1)
        self.window = None if window is None else integer("window", window)
        self._has_bias = flag("bias", bias)
        self._has_output_bias = self._has_bias if output_bias is None else flag("output_bias", output_bias)

    def build(self, input_shape: Shape, *other_shapes: Any) -> None:
        width = _sequence_shape(input_shape)[2]
        if self.head_width is None and width % self.num_heads:
            raise ShapeError(f"the width must be a multiple of num_heads={self.num_heads}, but got {input_shape}.")
        head_width = self.head_width or width // self.num_heads
        self.query, self.key, self.value = (
            Dense(heads * head_width, self._has_bias) for heads in (self.num_heads, self.kv_heads, self.kv_heads)
        )
        self.output, self._head_width = Dense(width, self._has_output_bias), head_width
        for projection in (self.query, self.key, self.value):
            self._build_child(projection, (1, width))
        self._build_child(self.output, (1, self.num_heads * head_width))

    def new_cache(self, batch: int, size: int) -> KeyValueCache:
        """A cache for the keys and values of `size` positions. It passes no gradient on to earlier calls."""
        weight = self.parameters()[0]
        shape = (integer("batch", batch), self.kv_heads, integer("size", size), self._head_width)
        zeros = np.zeros(shape, product_type(weight.dtype))
        return KeyValueCache(*(Variable(zeros, trainable=False, device=weight.device) for _ in range(2)))

    def forward(self, x: Tensor, mask: Any = None, cache: KeyValueCache | None = None, start: Any = 0) -> Tensor:
        batch, length, _ = _sequence_shape(x.shape)
        query, key, value = (
            y.reshape(batch, length, y.shape[2] // self._head_width, self._head_width).transpose(0, 2, 1, 3)
            for y in (self.query(x), self.key(x), self.value(x))
        )
        positions = integers("positions", start + np.arange(length))
        if self.rotary is not None:
            query, key = self.rotary(query, positions), self.rotary(key, positions)
        allowed: Any = None
        if cache is not None:
            cached_batch, _, size, _ = cache.keys.shape
            if cached_batch != batch:
                raise ShapeError(f"this cache is for a batch of {cached_batch}, but got shape {x.shape}.")
            message = f"the position {{value}} is outside this cache of {size}. Make a larger one."
            rows = checked_integers(positions, x, range(size), message)
            key, value = cache.updated(key, value, rows[0])
            allowed = np.arange(size) <= (rows[:, None] if self.causal else rows[-1])
        if self.window is not None and key.shape[2] > self.window:
            places = ops.arange(key.shape[2], like=x)
            near = abs((places if cache is None else operands(x, rows)[1])[:, None] - places) < self.window
            allowed = near if allowed is None else near & allowed
        if mask is not None:
            mask = operands(x, mask)[1]
            if mask.shape != (batch, key.shape[2]):
                raise ShapeError(f"the mask must have shape {(batch, key.shape[2])}, but has {mask.shape}.")
            unpadded = (mask != 0)[:, None, None]
            allowed = unpadded if allowed is None else allowed & unpadded
        dropout, is_causal = self.dropout if self.training else 0, self.causal and cache is None
        y = ops.scaled_dot_product_attention(query, key, value, allowed, dropout, is_causal, enable_gqa=True)
        output: Tensor = self.output(y.transpose(0, 2, 1, 3).reshape(batch, length, self.num_heads * self._head_width))
        return output

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        width, multiple = saved_width(saved, 0, "output.weight"), 1 if self.head_width else self.num_heads
        return ((1, 1, max(width // multiple, 1) * multiple),)


def _sequence_shape(shape: Shape) -> Shape:
    if len(shape) != 3:
        raise ShapeError(f"expected (batch, length, width), but got shape {shape}.")
    return shape


class MLP(Layer):
    """`down(activation(up(x)))` through `hidden` features, back to the input's width.

    If `gated`, it is `down(activation(gate(x)) * up(x))`, which with "silu" is SwiGLU. The activation is "gelu",
    "gelu_tanh", "relu" or "silu".
    """

    def __init__(self, hidden: int, activation: str = "gelu", *, gated: bool = False, bias: bool = True) -> None:
        super().__init__()
        self.hidden, self.activation = integer("hidden", hidden), one_of("activation", activation, ACTIVATIONS)
        self.gated, self._has_bias = flag("gated", gated), flag("bias", bias)

    def build(self, input_shape: Shape) -> None:
        if self.gated:
            self.gate = Dense(self.hidden, self._has_bias)
            self._build_child(self.gate, input_shape)
        self.up = Dense(self.hidden, self._has_bias)
        self._build_child(self.up, input_shape)
        self.down = Dense(input_shape[-1], self._has_bias)
        self._build_child(self.down, (1, self.hidden))

    def forward(self, x: Tensor) -> Tensor:
        activation = ACTIVATIONS[self.activation]
        y: Tensor = self.down(activation(self.gate(x)) * self.up(x) if self.gated else activation(self.up(x)))
        return y

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, saved_width(saved, 0, "down.weight")),)


class TransformerBlock(Layer):
    """An `attention` and then an `mlp`, each added to its input after dropout, and each with a norm that `norm` makes.

    The norm comes before the layer if `norm_first`, and otherwise after the sum. `forward` hands any arguments after
    `x` on to the attention.
    """

    def __init__(
        self,
        attention: Layer,
        mlp: Layer,
        *,
        norm: Callable[[], Layer] = LayerNorm,
        norm_first: bool = True,
        dropout: float = 0,
    ) -> None:
        super().__init__()
        if not (isinstance(attention, Layer) and isinstance(mlp, Layer)) or isinstance(norm, Layer):
            raise ArgumentError(
                "a block takes two layers, and a function that makes a norm, as in "
                "TransformerBlock(SelfAttention(8), MLP(1024), norm=RMSNorm)."
            )
        self.attention_norm, self.attention, self.mlp_norm, self.mlp = norm(), attention, norm(), mlp
        self.norm_first, self.dropout = flag("norm_first", norm_first), Dropout(dropout)

    def forward(self, x: Tensor, *inputs: Any, **options: Any) -> Tensor:
        x = self._residual(x, self.attention_norm, lambda x: self.attention(x, *inputs, **options))
        return self._residual(x, self.mlp_norm, self.mlp)

    def _residual(self, x: Tensor, norm: Layer, branch: Callable[[Tensor], Tensor]) -> Tensor:
        y: Tensor = x + self.dropout(branch(norm(x))) if self.norm_first else norm(x + self.dropout(branch(x)))
        return y
