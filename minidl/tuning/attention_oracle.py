"""Operands for a search over attention, and the results that they must give, in float64.

All heads hold the same matrices, but for a power of two on their values and on their result's gradient. The results
are linear in both, so all of them are known for the cost of one head.
"""

import math

import numpy as np

from minidl.codegen.heads import attention_of
from minidl.core.backprop import Backward
from minidl.core.device import strided
from minidl.ir.dtypes import BOOL, FLOAT64, UINT8, Array
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.attention import Attention

FACTORS = np.array([1, -0.5, 0.5, -1, 0.25])  # Their number is a prime, so heads that change places are noticed.
BLOCK = 512  # This many queries are taken at a time, which bounds the memory.


def _stored(spec: Spec, values: Array) -> Array:
    """Return the buffer of a tensor that holds these values."""
    memory = np.zeros(spec.span, spec.dtype)
    strided(memory.view(UINT8), 0, spec)[...] = values
    return memory


def _split(spec: Spec, memory: Array) -> tuple[Array, Array]:
    """Return a tensor's first matrix, and each matrix as a multiple of it."""
    values = np.atleast_2d(strided(memory.view(UINT8), 0, spec))
    first = values[(0,) * (values.ndim - 2)]
    return first, values[..., :1, :1].astype(FLOAT64) / (float(first[0, 0]) or 1)


def _one_head(op: Attention, q: Array, k: Array, v: Array, masks: list[Array], dy: Array | None) -> list[Array]:
    """Return the result and the log-sum-exps or, given the result's gradient, the three operands' gradients."""
    q, k, v = (x.astype(FLOAT64) for x in (q, k, v))
    y, log_sums = np.zeros((len(q), v.shape[1])), np.zeros((len(q), 1))
    dq, dk, dv = map(np.zeros_like, (q, k, v))
    for start in range(0, len(q), BLOCK):
        rows = np.s_[start : start + BLOCK]
        scores = q[rows] @ k.T * op.scale
        for mask in (np.broadcast_to(mask, (len(q), len(k)))[rows] for mask in masks):
            scores += np.where(mask, 0, -math.inf) if mask.dtype == BOOL else mask.astype(FLOAT64)
        if op.is_causal:
            scores[np.arange(len(k)) > np.arange(len(q))[rows, None]] = -math.inf
        top = scores.max(1, keepdims=True)
        weights = np.exp(scores - top)
        total = weights.sum(1, keepdims=True)
        weights /= total
        y[rows], log_sums[rows] = weights @ v, top + np.log(total)
        if dy is not None:
            g = dy[rows].astype(FLOAT64)
            d_scores = weights * (g @ v.T - (g * y[rows]).sum(1, keepdims=True)) * op.scale
            dq[rows] = d_scores @ k
            dk += d_scores.T @ q[rows]
            dv += weights.T @ g
    return [y, log_sums] if dy is None else [dq, dk, dv]


def _forward(op: Attention, specs: tuple[Spec, ...], arrays: list[Array]) -> list[Array]:
    (q, _), (k, _), (v, factors), *masks = map(_split, specs, arrays)
    y, log_sums = _one_head(op, q, k, v, [mask for mask, _ in masks], None)
    return [y * factors, log_sums]


def operands(problem: Problem) -> list[Array]:
    op, random = attention_of(problem), np.random.default_rng(0)
    assert op is not None and not op.dropout_p

    def matrices(spec: Spec, varies: bool) -> Array:
        matrix = random.standard_normal(spec.shape[-2:]).astype(np.float32)
        matrix.flat[:1] = 1
        return _stored(spec, matrix * np.resize(FACTORS, (*spec.shape[:-2], 1, 1)) if varies else matrix)

    def mask(spec: Spec) -> Array:
        shape = [size if stride else 1 for size, stride in zip(spec.shape, spec.strides, strict=True)][-2:]
        values = np.atleast_1d(random.standard_normal(shape))
        values[..., 0] = 1  # Every query may attend to the first key.
        return _stored(spec, (values > -1 if spec.dtype == BOOL else values).reshape(shape))

    inputs = problem.inputs[:-3] if isinstance(problem.op, Backward) else problem.inputs
    arrays = [matrices(spec, varies=n == 2) for n, spec in enumerate(inputs[:3])] + list(map(mask, inputs[3:]))
    if isinstance(problem.op, Backward):
        arrays += map(_stored, problem.inputs[-3:-1], _forward(op, inputs, arrays))
        arrays.append(matrices(problem.inputs[-1], varies=True))
    return arrays


def results(problem: Problem, arrays: list[Array]) -> list[Array]:
    """Return the true outputs for these inputs, each in the order of memory."""
    op = attention_of(problem)
    assert op is not None
    if isinstance(problem.op, Backward):
        (q, _), (k, _), (v, of_v), *masks, _, _, (dy, of_dy) = map(_split, problem.inputs, arrays)
        dq, dk, dv = _one_head(op, q, k, v, [mask for mask, _ in masks], dy)
        shape = (1,) * (of_dy.ndim - of_v.ndim) + of_v.shape
        of_group = of_dy.sum(tuple(axis for axis, size in enumerate(shape) if size == 1)).reshape(of_v.shape)
        gradients = [dq * of_v * of_dy, dk * of_v * of_group, dv * of_group]
        found = [gradient for gradient, needed in zip(gradients, problem.op.needs_grad, strict=False) if needed]
    else:
        found = _forward(op, problem.inputs, arrays)
    return [np.broadcast_to(x, y.shape).transpose(y.order) for x, y in zip(found, problem.outputs, strict=True)]
