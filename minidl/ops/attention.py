"""Scaled dot-product attention."""

import math
from typing import Any

from minidl.core import expr, shapes
from minidl.core.arguments import flag, real
from minidl.core.conversion import operands
from minidl.core.dispatch import apply
from minidl.core.elementwise import broadcast, compute
from minidl.core.errors import DTypeError, ShapeError
from minidl.core.matmul import Matmul, stacked
from minidl.core.spec import BOOL, FLOATS, widened
from minidl.core.tensor import Tensor
from minidl.ops.pointwise import stop_gradient, where
from minidl.ops.random import dropout


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Along the last axis. A row of nothing but minus infinity, which attends to nothing, gets zeros."""
    top = stop_gradient(scores).max(-1, keepdims=True)
    powers = compute(lambda x, top: expr.call("exp", x - expr.where(top.equals(-math.inf), 0, top)), scores, top)
    return compute(lambda p, total: p / expr.where(total.equals(0), 1, total), powers, powers.sum(-1, keepdims=True))


def attend(
    query: Tensor, key: Tensor, value: Tensor, masks: list[Tensor], dropout_p: float, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The result and the weights. A mask is True where attention is allowed, or floats to add to the scores."""
    stack = broadcast(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    shape = (*stack, query.shape[-2], key.shape[-2])
    (products,) = apply(Matmul(transpose_b=True), stacked(query, stack), stacked(key, stack))
    scores = compute(lambda x, scale: x * scale, products, scale, dtype=widened(products.dtype))
    if is_causal:
        scores = where(shapes.positions(scores, 2) <= shapes.positions(scores, 1), scores, -math.inf)
    for mask in masks:
        if mask.dtype != BOOL and mask.dtype not in FLOATS:
            raise DTypeError(f"an attention mask holds bools or floats, but got {mask.dtype}. Try astype('bool').")
        if broadcast(mask.shape, shape) != shape:
            raise ShapeError(f"a mask of shape {mask.shape} does not fit attention scores of shape {shape}.")
        scores = scores.reshape(shape)
        masked = where(mask, scores, -math.inf) if mask.dtype == BOOL else scores + mask.astype(scores.dtype)
        scores = masked.reshape(products.shape)
    weights = dropout(softmax_or_zeros(scores), dropout_p)
    (y,) = apply(Matmul(), weights.astype(products.dtype), stacked(value, stack))
    return y.reshape(*shape[:-1], value.shape[-1]), weights.reshape(shape)


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
) -> Tensor:
    """`softmax(query @ key.T * scale) @ value` over the last two axes, which are (length, width).

    `attn_mask` is True where attention is allowed, or floats that are added to the scores. `scale` defaults to
    1 / sqrt(width). A query that may attend to nothing gets zeros.
    """
    query, key, value, *masks = operands(query, key, value, *([] if attn_mask is None else [attn_mask]))
    if min(query.ndim, key.ndim, value.ndim) < 2 or (query.shape[-1], value.shape[-2]) != key.shape[:-3:-1]:
        raise ShapeError(
            "attention takes (..., queries, width), (..., keys, width) and (..., keys, any), "
            f"but got {query.shape}, {key.shape} and {value.shape}."
        )
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else real("scale", scale, least=-math.inf)
    return attend(query, key, value, masks, dropout_p, flag("is_causal", is_causal), scale)[0]
