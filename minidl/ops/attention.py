"""Scaled dot-product attention."""

import math
from typing import Any

from minidl.core import shapes
from minidl.core.conversion import operands
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.settings import current_scope, settings
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, FLOATS, HALVES, widened
from minidl.ir.scope import LOW_PRECISION
from minidl.ir.spec import broadcast
from minidl.ops.pointwise import stop_gradient
from minidl.ops.products import Matmul, product_type, stacked
from minidl.ops.random import dropout
from minidl.support.arguments import flag, real
from minidl.support.errors import DTypeError, ShapeError


def softmax_or_zeros(scores: Tensor) -> Tensor:
    """Along the last axis. A row of nothing but minus infinity, which attends to nothing, gets zeros."""
    top = stop_gradient(scores).max(-1, keepdims=True)
    powers = compute(lambda x, top: expr.call("exp", x - expr.where(top.equals(-math.inf), 0, top)), scores, top)
    # A weight of 0 passes no gradient back, whatever the value that it was multiplied by.
    return compute(lambda p, total: expr.where(p.equals(0), 0, p / total), powers, powers.sum(-1, keepdims=True))


def _finite_part(x: Tensor, masks: bool) -> tuple[Tensor, Tensor]:
    """`x` with zeros for what is not finite, and whether each row of it held any such value."""
    spoiled = compute(lambda x: ~expr.is_finite(x), x)
    return compute(lambda x, bad: expr.where(bad, 0, x), x, spoiled, masks=masks), spoiled.sum(-1, keepdims=True) > 0


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """The scaled products, in at least 32 bits. TF32 holds both 16-bit types exactly, and is nearly as fast."""
    precision = current_scope().settings.precision
    if precision in LOW_PRECISION or {query.dtype, key.dtype} <= HALVES:
        precision = "tf32" if "tf32" in query.device.precisions else "fp32"
    with settings(precision=precision):
        (products,) = apply(Matmul(transpose_b=True), *(x.astype(widened(x.dtype)) for x in (query, key)))
    return products * scale


def _masked(scores: Tensor, mask: Tensor) -> Tensor:
    if mask.dtype != BOOL and mask.dtype not in FLOATS:
        raise DTypeError(f"an attention mask holds bools or floats, but got {mask.dtype}. Try astype('bool').")
    if broadcast(mask.shape, scores.shape) != scores.shape:
        raise ShapeError(f"a mask of shape {mask.shape} does not fit attention scores of shape {scores.shape}.")
    if mask.dtype == BOOL:
        return compute(expr.where, mask, scores, -math.inf)
    mask = mask.astype(scores.dtype)
    return compute(lambda x, mask: expr.where(mask.equals(-math.inf), mask, x + mask), scores, mask)


def attend(
    query: Tensor, key: Tensor, value: Tensor, masks: list[Tensor], dropout_p: float, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    """The result and the weights. A mask is True where attention is allowed, or floats to add to the scores.

    A masked pair still meets in the products, where its weight of 0 would not cancel a NaN. So the products get only
    finite values, and a query that is allowed to meet any other gets NaN afterwards.
    """
    stack = broadcast(query.shape[:-2], key.shape[:-2], value.shape[:-2])
    shape = (*stack, query.shape[-2], key.shape[-2])
    query, key, value = (stacked(x, stack) for x in (query, key, value.astype(product_type(value.dtype))))
    if is_causal or masks:
        drops = bool(masks) or shape[-1] > shape[-2]  # Causality alone hides only the keys after the last query.
        (query, bad_queries), (key, bad_keys), (value, bad_values) = (
            _finite_part(x, drops) for x in (query, key, value)
        )
    scores = _scores(query, key, scale)
    if is_causal:
        scores = compute(expr.where, shapes.positions(scores, 2) <= shapes.positions(scores, 1), scores, -math.inf)
    for mask in masks:
        scores = _masked(scores.reshape(shape), mask).reshape(scores.shape)
    weights = dropout(softmax_or_zeros(scores), dropout_p)
    (y,) = apply(Matmul(), weights.astype(value.dtype), value)
    if is_causal or masks:
        bad_pairs = bad_queries | (bad_keys | bad_values).reshape(len(key), 1, key.shape[1])
        spoiled = (bad_pairs & (scores != -math.inf)).max(-1, keepdims=True)
        y, weights = (compute(lambda x, bad: x * expr.where(bad, math.nan, 1), x, spoiled) for x in (y, weights))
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
    1 / sqrt(width). A query that may attend to nothing gets zeros, and what is masked may be anything, even NaN.
    """
    query, key, value, *masks = operands(query, key, value, *([] if attn_mask is None else [attn_mask]))
    if min(query.ndim, key.ndim, value.ndim) < 2 or (query.shape[-1], value.shape[-2]) != key.shape[:-3:-1]:
        raise ShapeError(
            "attention takes (..., queries, width), (..., keys, width) and (..., keys, any), "
            f"but got {query.shape}, {key.shape} and {value.shape}."
        )
    scale = 1 / math.sqrt(max(query.shape[-1], 1)) if scale is None else real("scale", scale, least=-math.inf)
    return attend(query, key, value, masks, dropout_p, flag("is_causal", is_causal), scale)[0]
