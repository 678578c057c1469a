"""Multi-head attention, with PyTorch's formulas and its names for the Variables."""

import math
from collections.abc import Mapping
from typing import Any

from minidl import ops
from minidl.core.conversion import operands
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, Array
from minidl.ir.spec import Shape
from minidl.layers import init
from minidl.layers.basic import Dense
from minidl.layers.calling import require_tensor
from minidl.layers.layer import Layer
from minidl.layers.state import saved_width
from minidl.ops.attention import Attention, attend
from minidl.support.arguments import flag, integer, real
from minidl.support.errors import ArgumentError, ShapeError

_SEPARATE = ("q_proj_weight", "k_proj_weight", "v_proj_weight")  # for keys or values of another width


class MultiheadAttention(Layer):
    """Attention in `num_heads` heads over (batch, length, width). It takes the widths from the first inputs.

    `forward(query, key=None, value=None, *, key_padding_mask=None, attn_mask=None, is_causal=False,
    need_weights=False)`: the key defaults to the query and the value to the key. A mask is True where attention is
    **not** allowed, or floats that are added to the scores: (batch, keys) for padding, and (queries, keys) or
    (batch × heads, queries, keys) for `attn_mask`. With `need_weights` it also returns the heads' mean weights.
    """

    def __init__(self, num_heads: int, *, dropout: float = 0, bias: bool = True) -> None:
        super().__init__()
        self.num_heads = integer("num_heads", num_heads)
        self.dropout = real("dropout", dropout, most=1)
        self._has_bias = flag("bias", bias)

    def build(self, *input_shapes: Shape) -> None:
        shapes = (*input_shapes, *input_shapes[-1:] * 2, (), (), ())[:3]
        _require_fit(*shapes)
        width, *others = (shape[2] for shape in shapes)
        if width % self.num_heads:
            raise ShapeError(f"the width must be a multiple of num_heads={self.num_heads}, but got {input_shapes[0]}.")
        packed = others == [width, width]
        self.in_proj_weight = self.parameter((3 * width, width), init.xavier_uniform()) if packed else None
        for name, inputs in zip(() if packed else _SEPARATE, (width, *others), strict=False):
            setattr(self, name, self.parameter((width, inputs), init.xavier_uniform()))
        self.in_proj_bias = self.parameter(3 * width, init.zeros) if self._has_bias else None
        self.out_proj = Dense(width, self._has_bias)
        self._build_child(self.out_proj, (1, width))

    def forward(
        self,
        query: Tensor,
        key: Tensor | None = None,
        value: Tensor | None = None,
        *,
        key_padding_mask: Any = None,
        attn_mask: Any = None,
        is_causal: bool = False,
        need_weights: bool = False,
    ) -> Any:
        if key is None and value is not None:
            raise ArgumentError("a value needs its key. Pass both, in the order query, key, value.")
        key = query if key is None else key
        value = key if value is None else value
        _require_fit(*(require_tensor(x).shape for x in (query, key, value)))
        (batch, queries, width), heads, keys = query.shape, self.num_heads, key.shape[1]
        padding = _allowing("key_padding_mask", key_padding_mask, key, {(batch, keys): (batch, 1, 1, keys)})
        if padding:
            allowed = padding[0].reshape(batch, keys, 1)
            cleaned = {x: _without_padding(x, allowed, is_query=x is query) for x in dict.fromkeys((key, value))}
            query, key, value = (cleaned.get(x, x) for x in (query, key, value))
        masks = [
            *padding,
            *_allowing(
                *("attn_mask", attn_mask, key),
                {(queries, keys): (queries, keys), (batch * heads, queries, keys): (batch, heads, queries, keys)},
            ),
        ]
        q, k, v = (
            x.reshape(batch, x.shape[1], heads, width // heads).transpose(0, 2, 1, 3)
            for x in self._projected(query, key, value)
        )
        dropout, scale = self.dropout if self.training else 0, 1 / math.sqrt(width // heads)
        op = Attention(scale, flag("is_causal", is_causal), real("dropout", dropout, most=1), bool(need_weights))
        y, _, *weights = attend(op, q, k, v, masks)
        y = self.out_proj(y.transpose(0, 2, 1, 3).reshape(batch, queries, width))
        return (y, weights[0].mean(1)) if need_weights else y

    def _projected(self, *inputs: Tensor) -> list[Tensor]:
        if self.in_proj_weight is not None and inputs[0] is inputs[1] is inputs[2]:
            return ops.split(ops.linear(inputs[0], self.in_proj_weight, self.in_proj_bias), 3, 2)
        separate = self.in_proj_weight is None
        weights = [getattr(self, name) for name in _SEPARATE] if separate else ops.split(self.in_proj_weight, 3)
        biases = [None] * 3 if self.in_proj_bias is None else ops.split(self.in_proj_bias, 3)
        return list(map(ops.linear, inputs, weights, biases))

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        width = max(saved_width(saved, 0, "out_proj.weight") // self.num_heads, 1) * self.num_heads
        return (
            (1, 1, width),
            *((1, 1, saved_width(saved, 1, name) if name in saved else width) for name in _SEPARATE[1:]),
        )


def _without_padding(x: Tensor, allowed: Tensor, is_query: bool) -> Tensor:
    """`x` with zeros for its padding, where a NaN would reach the gradients of the projections.

    A padded query still gets a result, so its finite values stay.
    """
    allowed = allowed if allowed.dtype == BOOL else allowed != -math.inf
    return compute(
        lambda x, kept: expr.where(kept | expr.is_finite(x) if is_query else kept, x, 0), x, allowed, masks=True
    )


def _require_fit(query: Shape, key: Shape, value: Shape) -> None:
    if {len(query), len(key), len(value)} != {3} or query[0] != key[0] or key[:2] != value[:2]:
        raise ShapeError(
            "attention takes (batch, queries, width), and keys and values of one length as (batch, keys, width), "
            f"but got {query}, {key} and {value}."
        )


def _allowing(name: str, mask: Any, beside: Tensor, shapes: dict[Shape, Shape]) -> list[Tensor]:
    """A mask, if there is one, as `attend` takes it. `shapes` gives each that it may have, and what that becomes."""
    if mask is None:
        return []
    _, tensor = operands(beside, mask)
    if tensor.shape not in shapes:
        raise ShapeError(f"{name} must have shape {' or '.join(map(str, shapes))}, but has {tensor.shape}.")
    return [(~tensor if tensor.dtype == BOOL else tensor).reshape(shapes[tensor.shape])]
