"""Reductions, and what is made of them: softmax and the normalisations."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl import ops
from minidl.core import shapes
from minidl.core.dispatch import apply
from minidl.core.tensor import Tensor, Variable
from minidl.ir.bounds import of_dtype
from minidl.ir.dtypes import FLOAT64, FLOATS, INT64, widened
from minidl.onnx.operators.elementwise import divide
from minidl.onnx.operators.table import among, operator
from minidl.ops.losses import REDUCTIONS
from minidl.ops.manipulation import along
from minidl.ops.normalisation import LayerNorm, LocalResponseNorm, with_affine
from minidl.support.arguments import axis_number, axis_numbers, integer

Axes = tuple[int, ...]


def _sum(x: Tensor, axes: Axes) -> Tensor:
    return x.sum(axes, keepdims=True)


def _mean(x: Tensor, axes: Axes) -> Tensor:
    if x.dtype in FLOATS:
        return x.mean(axes, keepdims=True)
    total = _sum(x, axes).astype(x.dtype if x.dtype.itemsize == 8 else INT64)
    return divide(total, shapes.full((), math.prod(x.shape[axis] for axis in axes), total.dtype, x._device))


def _in_floats(reduce: Callable[[Tensor, Axes], Tensor]) -> Callable[[Tensor, Axes], Tensor]:
    """Return a reduction that takes integers as float64, where minidl's own ops would take them as float32."""
    return lambda x, axes: reduce(x if x.dtype in FLOATS else x.astype(FLOAT64), axes)


def _reduction(name: str, reduce: Callable[[Tensor, Axes], Tensor], of_nothing: Any = 0) -> None:
    @operator(f"Reduce{name}")
    def rule(x: Tensor, *, axes: list[int] | None = None, keepdims: int, noop_with_empty_axes: int = 0) -> Tensor:
        over = axis_numbers(axes or (() if noop_with_empty_axes else None), x.ndim)
        shape = tuple(1 if axis in over else size for axis, size in enumerate(x.shape) if keepdims or axis not in over)
        if x.size:
            return reduce(x.astype(widened(x.dtype)), over).astype(x.dtype).reshape(shape)
        return shapes.full(shape, of_nothing(x.dtype) if callable(of_nothing) else of_nothing, x.dtype, x._device)


_reduction("Sum", _sum)
_reduction("Mean", _mean)
_reduction("Max", lambda x, axes: x.max(axes, keepdims=True), lambda dtype: of_dtype(dtype).low)
_reduction("Min", lambda x, axes: x.min(axes, keepdims=True), lambda dtype: of_dtype(dtype).high)
_reduction("Prod", lambda x, axes: x.prod(axes), 1)
_reduction("L1", lambda x, axes: _sum(abs(x), axes))
_reduction("L2", _in_floats(lambda x, axes: ops.vector_norm(x, axis=axes)))
_reduction("SumSquare", lambda x, axes: _sum(x * x, axes))
_reduction("LogSum", _in_floats(lambda x, axes: ops.log(_sum(x, axes))), -math.inf)
_reduction("LogSumExp", _in_floats(ops.logsumexp), -math.inf)


def _running(name: str, total: Callable[..., Tensor]) -> None:
    @operator(name)
    def rule(x: Tensor, *, axis: Any, exclusive: int, reverse: int) -> Tensor:
        axis, step = axis_number(np.reshape(axis, ()).item(), x.ndim), -1 if reverse else 1
        y = total(along(x, axis, None, None, step), axis=axis, dtype=x.dtype, include_initial=bool(exclusive))
        return along(along(y, axis, x.shape[axis]), axis, None, None, step)


_running("CumSum", ops.cumulative_sum)
_running("CumProd", ops.cumulative_prod)


def _position(name: str, first: Callable[..., Tensor]) -> None:
    @operator(name)
    def rule(x: Tensor, *, axis: int, keepdims: int, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - first(ops.flip(x, axis), axis, keepdims=bool(keepdims))
        return first(x, axis, keepdims=bool(keepdims))


_position("ArgMax", ops.argmax)
_position("ArgMin", ops.argmin)


@operator("TopK", outputs=2)
def _top_k(x: Tensor, *, k: Any, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, Tensor]:
    return ops.top_k(x, np.reshape(k, ()).item(), axis, largest=bool(largest))


def _softmax(name: str, function: Callable[[Tensor, int], Tensor]) -> None:
    @operator(name)
    def rule(x: Tensor, *, axis: int, opset: int) -> Tensor:
        if not x.size:
            return x
        if opset >= 13 or axis in (-1, x.ndim - 1):
            return function(x, axis).astype(x.dtype)
        return function(x.reshape(math.prod(x.shape[:axis]), -1), 1).astype(x.dtype).reshape(x.shape)


def _log_softmax(x: Tensor, axis: int) -> Tensor:
    """Return ONNX's LogSoftmax. It must be accurate for a probability near 1, so the sum leaves out the largest."""
    shifted = x.astype(widened(x.dtype)) - ops.stop_gradient(x).max(axis, keepdims=True)
    rest = _sum(ops.exp(shifted) - (shifted == 0), (axis,)) + (_sum(shifted == 0, (axis,)) - 1)
    return shifted - ops.log1p(rest)


def _hardmax(x: Tensor, axis: int) -> Tensor:
    return shapes.positions(x, axis_number(axis, x.ndim)) == x.argmax(axis, keepdims=True)


_softmax("Hardmax", _hardmax)
_softmax("Softmax", ops.softmax)
_softmax("LogSoftmax", _log_softmax)


@operator("NegativeLogLikelihoodLoss", reduction=among(*REDUCTIONS))
def _negative_log_likelihood(
    x: Tensor, labels: Tensor, weight: Tensor | None = None, *, reduction: str, ignore_index: int = -(2**62)
) -> Tensor:
    return ops.nll_loss(x, labels, weight, ignore_index=ignore_index, reduction=reduction).astype(x.dtype)


@operator("SoftmaxCrossEntropyLoss", outputs=2, reduction=among(*REDUCTIONS))
def _cross_entropy(
    x: Tensor, labels: Tensor, weight: Tensor | None = None, *, reduction: str, ignore_index: int = -(2**62)
) -> tuple[Tensor, Tensor]:
    log_probs = _log_softmax(x, 1)
    loss = _negative_log_likelihood(log_probs, labels, weight, reduction=reduction, ignore_index=ignore_index)
    return loss.astype(x.dtype), log_probs.astype(x.dtype)


@operator("MeanVarianceNormalization")
def _standardise(x: Tensor, *, axes: list[int], epsilon: float = 1e-9) -> Tensor:
    return ((x - x.mean(axes, keepdims=True)) / (x.std(axes, keepdims=True) + epsilon)).astype(x.dtype)


@operator("BatchNormalization")
def _batch_norm(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    mean: Tensor,
    var: Tensor,
    *,
    epsilon: float,
    momentum: float,
    training: bool,
) -> Tensor:
    learning = training and isinstance(mean, Variable) and isinstance(var, Variable)
    if isinstance(weight, Variable) and weight._is_parameter and not weight.trainable:
        learning = False  # The norm is frozen.
    return ops.batch_norm(x, mean, var, weight, bias, learning, 1 - momentum, epsilon)


@operator("InstanceNormalization")
def _instance_norm(x: Tensor, weight: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    return ops.group_norm(x, x.shape[1], weight, bias, epsilon)


@operator("GroupNormalization")
def _group_norm(x: Tensor, *affine: Tensor, num_groups: int, epsilon: float, stash_type: int = 1) -> Tensor:
    # Before opset 21 they have one value for each group.
    weight, bias = (ops.repeat(each, x.shape[1] // each.size) for each in affine)
    return ops.group_norm(x, num_groups, weight, bias, epsilon)


@operator("LayerNormalization", outputs=3)
def _layer_norm(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, axis: int, epsilon: float, stash_type: int
) -> tuple[Tensor, ...]:
    shape = x.shape[axis:]
    fits = weight.shape == shape and (bias is None or bias.shape == shape)
    affine = (weight, bias) if fits else (None, None)
    y, *statistics = apply(LayerNorm(shape, epsilon), *with_affine(x, shape, *affine))
    return y if fits else y * weight + (0 if bias is None else bias), *statistics


@operator("RMSNormalization")
def _rms_norm(x: Tensor, weight: Tensor, *, axis: int, epsilon: float, stash_type: int) -> Tensor:
    if (weight.shape, weight.dtype) == (x.shape[axis:], x.dtype):
        return ops.rms_norm(x, weight.shape, weight, epsilon)
    return ops.rms_norm(x, x.shape[axis:], eps=epsilon) * weight


@operator("LpNormalization", p=among(1, 2))
def _unit_length(x: Tensor, *, axis: int, p: int) -> Tensor:
    length = ops.vector_norm(x, axis=axis, keepdims=True, ord=p)
    return (x / ops.where(length == 0, 1, length)).astype(x.dtype)


@operator("LRN")
def _local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    # A window of even size reaches further up here, and further down in PyTorch's convention.
    return apply(LocalResponseNorm((integer("size", size) - 1) // 2, size // 2, alpha, beta, bias), x)[0]
