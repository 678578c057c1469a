"""Matrix products and attention."""

import math

from minidl import ops
from minidl.core import shapes
from minidl.core.dispatch import apply
from minidl.core.elementwise import compute
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import BOOL, FLOAT64, FLOATS, INT64, widened
from minidl.onnx.operators.table import Operand, enter, operator
from minidl.ops.attention import Attention, attend_in_groups, masked
from minidl.ops.manipulation import along, matrix_transpose
from minidl.ops.softmax import MaskedSoftmax
from minidl.support.errors import ShapeError

enter(MatMul=ops.matmul, Einsum=lambda *factors, equation: ops.einsum(equation, *factors))


@operator("Gemm")
def _gemm(
    a: Tensor, b: Tensor, c: Tensor | None = None, *, alpha: float, beta: float, transA: int, transB: int
) -> Tensor:
    if b.ndim != 2:
        raise ShapeError(f"the second operand is a matrix, but got shape {b.shape}.")
    y = ops.matmul(matrix_transpose(a) if transA and a.ndim > 1 else a, b.T if transB else b)
    if y.dtype not in FLOATS:  # Whole factors keep the sum exact.
        wide, factor = (INT64, int) if alpha.is_integer() and beta.is_integer() else (FLOAT64, float)
        return (y.astype(wide) * factor(alpha) + (0 if c is None else c.astype(wide) * factor(beta))).astype(y.dtype)
    if c is None or not beta:
        return y if alpha == 1 else (y * alpha).astype(y.dtype)
    if alpha == beta == 1:
        return compute(lambda y, c: y + c, y, c, dtype=y.dtype)
    return compute(lambda y, c: y * alpha + c * beta, y, c, dtype=y.dtype)


def _in_heads(x: Tensor, heads: int) -> Tensor:
    """Return `x` as (batch, heads, length, width), if it is (batch, length, heads * width)."""
    return x if x.ndim == 4 else x.reshape(*x.shape[:2], heads, -1).transpose(0, 2, 1, 3)


def _like(y: Tensor, x: Tensor) -> Tensor:
    """Return heads in the form and the type that `x` had before `_in_heads`."""
    return (y if x.ndim == 4 else y.transpose(0, 2, 1, 3).reshape(*x.shape[:2], -1)).astype(x.dtype)


@operator("Attention", outputs=4)
def _attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    past_key: Tensor | None = None,
    past_value: Tensor | None = None,
    lengths: Tensor | None = None,
    *,
    is_causal: int,
    q_num_heads: int = 0,
    kv_num_heads: int = 0,
    scale: float | None = None,
    softcap: float,
    left_window_size: int = -1,
    right_window_size: int = -1,
    softmax_precision: int = 1,
    qk_matmul_output_mode: int = 0,
    count: int,
) -> tuple[Tensor, ...]:
    q, k, v = _in_heads(query, q_num_heads), _in_heads(key, kv_num_heads), _in_heads(value, kv_num_heads)
    own, keys = shapes.positions(q, 2), k.shape[2]  # `own` is each query's place among the keys.
    if past_key is not None and past_value is not None:
        k, v = ops.concatenate([past_key, k], 2), ops.concatenate([past_value, v], 2)
        own, keys = own + past_key.shape[2], k.shape[2]
    (batch, heads, _, width), groups, wide = q.shape, k.shape[1], widened(q.dtype)
    scale = 1 / math.sqrt(width) if scale is None else scale
    is_ours = not softcap and count < 4  # Nothing is asked for that minidl's own op lacks.
    is_plain_causal = is_ours and bool(is_causal) and past_key is None and lengths is None
    at, masks = shapes.positions(k, 2).reshape(-1), []
    if mask is not None:
        bias = ops.where(mask, 0.0, -math.inf) if mask.dtype == BOOL else mask.astype(wide)
        masks.append(ops.pad(bias, [(0, 0)] * (mask.ndim - 1) + [(0, keys - mask.shape[-1])], "constant", -math.inf))
    if lengths is not None:
        masks.append(at < (lengths := lengths.reshape(-1, 1, 1, 1)))
        own = own + lengths - q.shape[2]
    if (is_causal or right_window_size >= 0) and not is_plain_causal:
        masks.append(at <= own + (0 if is_causal else right_window_size))
    if left_window_size >= 0:
        masks.append(at >= own - left_window_size)
    if is_ours:
        return _like(attend_in_groups(Attention(scale, is_plain_causal), q, k, v.astype(wide), masks), query), k, v

    def product(a: Tensor, b: Tensor) -> Tensor:
        """Return each head's product. A group shares its keys and values, so its queries are rows of one matrix."""
        rows = a.astype(wide).reshape(batch, groups, -1, a.shape[3])
        return (rows @ b.astype(wide)).reshape(batch, heads, -1, b.shape[3]).astype(wide)

    raw = product(q, k.transpose(0, 1, 3, 2)) * scale
    scores = capped = softcap * ops.tanh(raw / softcap) if softcap else raw
    for each in masks:
        scores = masked(scores, each)
    stages = raw, capped, scores, apply(MaskedSoftmax(), scores)[0]
    return _like(product(stages[3], v), query), k, v, stages[qk_matmul_output_mode].astype(q.dtype)


@operator("RotaryEmbedding")
def _rotary_embedding(
    x: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Operand = None,
    *,
    num_heads: int = 0,
    rotary_embedding_dim: int = 0,
    interleaved: int = 0,
) -> Tensor:
    heads = _in_heads(x, num_heads)
    turned = rotary_embedding_dim or heads.shape[3]
    cos, sin = ((table if positions is None else ops.take(table, positions, 0))[:, None] for table in (cos, sin))
    halves = ((0, turned, 2), (1, turned, 2)) if interleaved else ((0, turned // 2), (turned // 2, turned))
    a, b = (along(heads, 3, *bounds) for bounds in halves)
    y = ops.stack([cos * a - sin * b, sin * a + cos * b], 4 if interleaved else 3).reshape(*heads.shape[:3], turned)
    return _like(ops.concatenate([y, heads[..., turned:]], 3), x)
