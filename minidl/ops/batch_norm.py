"""Batch normalisation: an op for inference, one for training, and the moving of the running statistics."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core.conversion import operands
from minidl.core.dispatch import apply, are_on_one_device, note_on_tapes, open_tapes, untaped
from minidl.core.elementwise import compute
from minidl.core.fusing import fused
from minidl.core.op import Call, Gradients, Op
from minidl.core.reductions import Moments, Reduce
from minidl.core.settings import current_scope
from minidl.core.shapes import full, snapshot
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing, unobserved
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT16, FLOATS, require_floats, widened
from minidl.ir.spec import Spec
from minidl.ops.normalisation import per_channel, with_affine
from minidl.ops.products import has_gradient, zero_unless
from minidl.ops.spatial import channel_shape
from minidl.support.arguments import real
from minidl.support.errors import ArgumentError, DTypeError, ShapeError


def _other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _over_deviation(values: Tensor, variance: Tensor, eps: float) -> Tensor:
    dtype = widened(variance.dtype)
    return compute(lambda v, variance, eps: v / expr.call("sqrt", variance + eps), values, variance, eps, dtype=dtype)


def _normalised(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    scale = _over_deviation(per_channel(weight, x), variance, eps)
    return compute(lambda x, m, s, b: (x - m) * s + b, x, mean, scale, per_channel(bias, x), dtype=x.dtype)


def _require_channels(x: Spec, *vectors: Spec) -> None:
    for values in vectors:
        if len(x.shape) < 2 or values.shape != x.shape[1:2]:
            raise ShapeError(f"expected {values.size} channels, as in (batch, channels, ...), but got shape {x.shape}.")
        if widened(values.dtype) != widened(x.dtype):
            raise DTypeError(f"expected {values.dtype} input, but got {x.dtype}. Try astype('{values.dtype}').")
    require_floats("normalising", x.dtype)


@dataclass(frozen=True)
class BatchNormInference(Op):
    """From (x, weight, bias, mean, variance) to each channel of `x` normalised by those statistics."""

    family = "elementwise"
    eps: float

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        _require_channels(*inputs)
        return (Spec(inputs[0].shape, inputs[0].dtype),)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, bias, mean, variance = inputs
        return [_normalised(x, per_channel(mean, x), per_channel(variance, x), weight, bias, self.eps)]

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1, 3, 4)


@dataclass(frozen=True)
class BatchNormTraining(Op):
    """From (x, weight, bias) to the result, and the batch's mean and variance.

    A subclass that is `collective` takes `x` as one rank's part of the batch.
    """

    family = "reduce"
    eps: float

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        _require_channels(*inputs)
        shape, dtype = inputs[0].shape, inputs[0].dtype
        if not self.collective and inputs[0].size == shape[1] > 0:
            raise ShapeError(
                f"training needs more than one value per channel, but got shape {shape}. Use a larger batch, or eval()."
            )
        statistic = Spec(channel_shape(shape), widened(dtype))
        return Spec(shape, dtype), statistic, statistic

    def statistics(self, x: Tensor) -> tuple[Tensor, ...]:
        """Return the mean and the variance and, where `x` is only a part, the number of values behind each."""
        if not x.size:
            return (full(channel_shape(x.shape), 0, widened(x.dtype), x._device),) * 2
        return apply(Moments(_other_axes(x)), x)

    def over_batch(self, x: Tensor, *sums: Tensor) -> tuple[Tensor | int, ...]:
        """Return how many values each channel has in the whole batch, and its sums from those over `x`."""
        return x.size // x.shape[1], *sums

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, bias = inputs
        mean, variance, *count = self.statistics(x)
        return _normalised(x, mean, variance, weight, bias, self.eps), mean, variance, *count

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1, 4, 5)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return False  # Every sample and position reaches all the others through the statistics.

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        x, weight, mean, variance = (call.saved[position] for position in self.saves())
        g, total = outputs[0], Reduce("sum", _other_axes(x), mean.dtype)
        if call.selected and not self.collective:  # Only a whole channel can be dropped.
            used = has_gradient(g, total.axes)
            x, mean, variance = zero_unless(used, x), zero_unless(used, mean), zero_unless(used, variance, instead=1)
        (sum_g,) = apply(total, g)
        (sum_gx,) = apply(total, compute(lambda g, x, m: g * (x - m), g, x, mean))
        by_x = None
        if call.needs_grad[0]:
            count, all_g, all_gx = self.over_batch(x, sum_g, sum_gx)
            scale = _over_deviation(per_channel(weight, x), variance, self.eps)
            factor = compute(lambda s, t, v, eps, n: s * t / ((v + eps) * n), scale, all_gx, variance, self.eps, count)
            offset = compute(lambda s, t, n: s * t / n, scale, all_g, count)
            by_x = compute(
                lambda g, x, m, s, a, b: g * s - b - (x - m) * a, g, x, mean, scale, factor, offset, dtype=x.dtype
            )
        by_weight, by_bias = _over_deviation(sum_gx, variance, self.eps), sum_g
        return [by_x, by_weight.reshape(-1).astype(weight.dtype), by_bias.reshape(-1).astype(call.specs[2].dtype)]


def batch_norm(
    x: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any,
    bias: Any,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalise each channel of (batch, channels, ...), then scale and shift it.

    In training it uses the batch's statistics, and moves the running ones (Variables) towards them by `momentum`.
    They may then both be None.
    """
    if training and running_mean is None and running_var is None:
        return apply(BatchNormTraining(real("eps", eps)), *with_affine(x, None, weight, bias))[0]
    return batch_norm_by(BatchNormTraining, (x, running_mean, running_var, weight, bias), training, momentum, eps)


def batch_norm_by(
    op: type[BatchNormTraining], inputs: Sequence[Any], training: bool, momentum: float, eps: float
) -> Tensor:
    """Return `batch_norm` of the inputs, with `op` for training, which several ranks replace by their own."""
    x, running_mean, running_var, weight, bias = inputs
    if not are_on_one_device(inputs) or x._spec.dtype not in FLOATS:
        x, running_mean, running_var = operands(x, running_mean, running_var)
        x, weight, bias = with_affine(x, running_mean.shape, weight, bias)
    momentum, eps = real("momentum", momentum, most=1), real("eps", eps)
    if not training:
        if open_tapes.get():
            weight, running_mean, running_var = map(snapshot, (weight, running_mean, running_var))
        return apply(BatchNormInference(eps), x, weight, bias, running_mean, running_var)[0]
    training_op = _training_op(op, eps)  # type: ignore[arg-type]  # mypy takes the class's hash for an instance's
    arguments = training_op, x, weight, bias, running_mean, running_var, momentum
    settings = current_scope().settings
    # The tapes must hear of the assignments of an fp16 step, to undo them if it overflows.
    if tracing.get() is not None or op.collective or settings.debug_nans or settings.precision == "fp16":
        return _train(*arguments)[0]
    with untaped():
        outputs = _train_fused(*arguments)
    note_on_tapes(training_op, (x, weight, bias), outputs)
    return outputs[0]


@functools.lru_cache(maxsize=64)
def _training_op(kind: Callable[[float], BatchNormTraining], eps: float) -> BatchNormTraining:
    """Return the op. A call is looked up sooner if that is the same object as before."""
    return kind(eps)


def _train(
    op: BatchNormTraining, x: Tensor, weight: Tensor, bias: Tensor, means: Tensor, variances: Tensor, momentum: float
) -> tuple[Tensor, ...]:
    """Return the op's outputs, and move the running means and variances."""
    _require_channels(x._spec, weight._spec, means._spec, variances._spec)
    if not isinstance(means, Variable) or not isinstance(variances, Variable):
        raise ArgumentError("batch_norm updates the running statistics in training, so they must be Variables.")
    _, mean, variance, *counted = outputs = apply(op, x, weight, bias)
    if counted or x.size:  # An empty batch has no statistics.
        with untaped():
            count: Any = compute(lambda n: expr.call("maximum", n, 2), counted[0]) if counted else x.size // x.shape[1]
            terms = [(means, mean, 1.0), (variances, variance, count / (count - 1))]
        _move_statistics(terms, momentum, x.dtype == FLOAT16)
    return outputs


_train_fused = fused(_train)


@fused
def _move_statistics(terms: Sequence[tuple[Variable, Tensor, float]], momentum: float, only_finite: bool) -> None:
    """Move each running statistic towards the batch's, times a factor. An overflow in fp16 must not spoil it."""

    def moved(old: expr.Expr, new: expr.Expr, momentum: expr.Expr, factor: expr.Expr) -> expr.Expr:
        return old * (1 - momentum) + new * (momentum * factor)

    for running, batch, factor in terms:
        with untaped(), unobserved():
            new = compute(moved, running, batch.reshape(-1), momentum, factor)
            if only_finite:
                new = compute(lambda old, new: expr.where(expr.is_finite(new), new, old), running, new)
        running.assign(new)
