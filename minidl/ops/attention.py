"""Scaled dot-product attention."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from minidl.core import shapes
from minidl.core.conversion import operands
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.op import Op
from minidl.core.settings import current_scope, settings
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import BOOL, FLOATS, HALVES, require_floats, widened
from minidl.ir.scope import LOW_PRECISION
from minidl.ir.spec import Spec, broadcast
from minidl.ops.dropout import dropout_by_draw, dropout_draw
from minidl.ops.manipulation import matrix_transpose
from minidl.ops.products import Matmul, product_type, require_one_float_type
from minidl.ops.softmax import MaskedSoftmax
from minidl.support.arguments import flag, real
from minidl.support.errors import DTypeError, ShapeError

_T = TypeVar("_T")


def _finite_part(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return `x` with zeros for what is not finite, and whether each row of it held any such value."""
    spoiled = compute(lambda x: ~expr.is_finite(x), x)
    return compute(lambda x, bad: expr.where(bad, 0, x), x, spoiled, masks=True), spoiled.sum(-1, keepdims=True) > 0


def _scores(query: Tensor, key: Tensor, scale: float) -> Tensor:
    """Return the scaled products, in at least 32 bits. TF32 holds both 16-bit types exactly, and is nearly as fast."""
    precision = current_scope().settings.precision
    if precision in LOW_PRECISION or {query.dtype, key.dtype} <= HALVES:
        precision = "tf32" if "tf32" in query.device.precisions else "fp32"
    with settings(precision=precision):
        query, key = (x.astype(widened(x.dtype)) for x in (query, key))
        return (query @ matrix_transpose(key)) * scale


def masked(scores: Tensor, mask: Tensor) -> Tensor:
    """Return the scores with minus infinity where a bool mask is False, or with a float mask added."""
    if mask.dtype == BOOL:
        return compute(expr.where, mask, scores, -math.inf)
    mask = mask.astype(scores.dtype)
    return compute(lambda x, mask: expr.where(mask.equals(-math.inf), mask, x + mask), scores, mask)


@dataclass(frozen=True)
class Attention(Op):
    """From (query, key, value, *masks) to the result, each query's log-sum-exp of scores and, if asked, the weights.

    A mask is True where attention is allowed, or floats to add to the scores. With dropout, the seed and the number of
    the draw are two more inputs. A fused backward gets all the inputs, the result and the log-sum-exps.
    """

    family = "matmul"
    takes_strided_rows = True
    scale: float
    is_causal: bool = False
    dropout_p: float = 0.0
    gives_weights: bool = False

    @property
    def is_tuned(self) -> bool:
        return True

    def masks(self, inputs: Sequence[_T]) -> Sequence[_T]:
        """Return the masks among the op's inputs."""
        return inputs[3 : -2 if self.dropout_p else None]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        query, key, value = inputs[:3]
        ranks = [len(x.shape) for x in inputs[:3]]
        if min(ranks) < 2 or (query.shape[-1], value.shape[-2]) != key.shape[:-3:-1]:
            raise ShapeError(
                "attention takes (..., queries, width), (..., keys, width) and (..., keys, any), "
                f"but got {query.shape}, {key.shape} and {value.shape}."
            )
        wide = widened(query.dtype)
        require_one_float_type("attention", Spec((), wide), Spec((), widened(key.dtype)))
        require_floats("attention", value.dtype)
        rows = (*broadcast(query.shape[:-2], key.shape[:-2], value.shape[:-2]), query.shape[-2])
        scores = (*rows, key.shape[-2])
        for mask in self.masks(inputs):
            if mask.dtype != BOOL and mask.dtype not in FLOATS:
                raise DTypeError(f"an attention mask holds bools or floats, but got {mask.dtype}. Try astype('bool').")
            if broadcast(mask.shape, scores) != scores:
                raise ShapeError(f"a mask of shape {mask.shape} does not fit attention scores of shape {scores}.")
        weights = [Spec(scores, wide)] if self.gives_weights else []
        y = Spec.like((*rows, value.shape[-1]), value.dtype, query)  # Heads that a view split can be joined by one.
        return y, Spec((*rows, 1), wide), *weights

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        """Return the outputs of two products around a softmax.

        A masked pair still meets in the products, where its weight of 0 would not cancel a NaN. So the products get
        only finite values, and a query that is allowed to meet any other gets NaN afterwards.
        """
        (query, key, value), masks = inputs[:3], self.masks(inputs)
        stack = broadcast(query.shape[:-2], key.shape[:-2], value.shape[:-2])
        query, key, value = (shapes.broadcast_to(x, (*stack, *x.shape[-2:])) for x in (query, key, value))
        is_masked = self.is_causal or bool(masks)
        if is_masked:
            (query, bad_queries), (key, bad_keys), (value, bad_values) = map(_finite_part, (query, key, value))
        scores = _scores(query, key, self.scale)
        if self.is_causal:
            rows, columns = (shapes.positions(scores, axis) for axis in (len(stack), len(stack) + 1))
            scores = compute(expr.where, columns <= rows, scores, -math.inf)
        for mask in masks:
            scores = masked(scores, mask)
        weights, log_sums = apply(MaskedSoftmax(), scores)
        if self.dropout_p:
            weights = dropout_by_draw(weights, self.dropout_p, *inputs[-2:])
        (y,) = apply(Matmul(), weights.astype(value.dtype), value)
        results = [y, weights] if self.gives_weights else [y]
        if is_masked:
            bad_pairs = bad_queries | matrix_transpose(bad_keys | bad_values)
            spoiled = (bad_pairs & (scores != -math.inf)).max(-1, keepdims=True)
            results = [compute(lambda x, bad: x * expr.where(bad, math.nan, 1), x, spoiled) for x in results]
        return [results[0], log_sums, *results[1:]]

    def operations(self, *inputs: Spec) -> int:
        pairs = self.infer(*inputs)[1].size * inputs[1].shape[-2]
        return 2 * pairs * (inputs[0].shape[-1] + inputs[2].shape[-1])

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return range(len(inputs) + 2)

    def mixed_axes(self, position: int, *inputs: Spec) -> tuple[int, ...] | None:
        return None if self.is_causal or self.dropout_p else [(-1,), (-2, -1), (-2,)][position]

    def spreads_infinities(self) -> bool:
        return True

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        hides_last_keys = self.is_causal and inputs[1].shape[-2] > inputs[0].shape[-2]
        return later or hides_last_keys or bool(self.masks(inputs))


def attend(op: Attention, query: Tensor, key: Tensor, value: Tensor, masks: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Return the op's outputs, for operands in the type that the current precision gives them, and a new draw."""
    draw = dropout_draw(query._device) if op.dropout_p else ()
    return apply(op, *(x.astype(product_type(x.dtype)) for x in (query, key, value)), *masks, *draw)


def attend_in_groups(op: Attention, query: Tensor, key: Tensor, value: Tensor, masks: Sequence[Tensor]) -> Tensor:
    """Return attention in which neighbouring query heads share a head of the keys and one of the values.

    The axis of the heads is split into (groups, heads of a group), and keys and values broadcast along the second.
    """
    heads, *shared = (x.shape[-3] if x.ndim > 2 else 0 for x in (query, key, value))
    if not all(count and heads % count == 0 for count in shared) or query.ndim < 3:
        raise ShapeError(
            "with enable_gqa, attention takes (..., heads, length, width), and the heads of the keys and of the values "
            f"must divide those of the queries, but got {query.shape}, {key.shape} and {value.shape}."
        )
    groups = math.lcm(*shared)
    if groups in (1, heads) and set(shared) <= {1, heads}:
        return attend(op, query, key, value, masks)[0]

    def grouped(x: Tensor) -> Tensor:
        if x.ndim < 3:
            return x
        *outer, count, rows, columns = x.shape
        if count == heads:
            return x.reshape(*outer, groups, heads // groups, rows, columns)
        if count not in (1, groups):
            repeated = (*outer, count, groups // count, rows, columns)
            x, count = shapes.broadcast_to(x.reshape(*outer, count, 1, rows, columns), repeated), groups
        return x.reshape(*outer, count, 1, rows, columns)

    for mask in masks:
        if mask.ndim > 2 and mask.shape[-3] not in (1, heads):
            raise ShapeError(f"a mask of shape {mask.shape} does not fit attention in {heads} heads.")
    y = attend(op, grouped(query), grouped(key), grouped(value), list(map(grouped, masks)))[0]
    return y.reshape(*y.shape[:-4], heads, *y.shape[-2:])


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.T * scale) @ value` over the last two axes, which are (length, width).

    `attn_mask` is True where attention is allowed, or floats that are added to the scores. `scale` defaults to
    1 / sqrt(width). A query that may attend to nothing gets zeros, and what is masked may be anything, even NaN.
    With `enable_gqa`, keys and values may have fewer heads, on the axis before those two: each serves as many
    neighbouring heads of the queries.
    """
    query, key, value, *masks = operands(query, key, value, *([] if attn_mask is None else [attn_mask]))
    width = query.shape[-1] if query.ndim else 1
    scale = 1 / math.sqrt(max(width, 1)) if scale is None else real("scale", scale, least=-math.inf)
    op = Attention(scale, flag("is_causal", is_causal), real("dropout_p", dropout_p, most=1))
    if flag("enable_gqa", enable_gqa):
        return attend_in_groups(op, query, key, value, masks)
    return attend(op, query, key, value, masks)[0]
