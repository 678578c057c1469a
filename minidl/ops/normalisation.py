"""Normalisation, as moments and elementwise maths, so that the compiler can fuse it with its neighbours."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, ClassVar

from minidl.core.conversion import operands
from minidl.core.dispatch import apply, untaped
from minidl.core.elementwise import compute
from minidl.core.op import Call, Composite, Gradients
from minidl.core.reductions import Moments, Reduce
from minidl.core.shapes import broadcast_to, full
from minidl.core.tensor import Tensor, Variable
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT16, DType, require_floats, widened
from minidl.ir.spec import Shape, Spec
from minidl.ops.products import has_gradient, zero_unless
from minidl.ops.resampling import Neighbours, resample
from minidl.support.arguments import integer, real, sizes
from minidl.support.errors import ArgumentError, DTypeError, ShapeError


def _per_channel(values: Tensor, x: Tensor) -> Tensor:
    return values.reshape(1, x.shape[1], *(1,) * (x.ndim - 2))


def _other_axes(x: Tensor) -> tuple[int, ...]:
    return (0, *range(2, x.ndim))


def _over_deviation(values: Tensor, variance: Tensor, eps: float) -> Tensor:
    dtype = widened(variance.dtype)
    return compute(lambda v, variance, eps: v / expr.call("sqrt", variance + eps), values, variance, eps, dtype=dtype)


def _normalised(x: Tensor, mean: Tensor, variance: Tensor, weight: Tensor, bias: Tensor, eps: float) -> Tensor:
    scale = _over_deviation(_per_channel(weight, x), variance, eps)
    return compute(lambda x, m, s, b: (x - m) * s + b, x, mean, scale, _per_channel(bias, x), dtype=x.dtype)


@dataclass(frozen=True)
class BatchNormalise(Composite):
    """From (x, weight, bias) to the result, the batch's mean and its variance. Only the result has a gradient."""

    eps: float
    whole_batch: ClassVar[bool] = True  # or else `x` is one share of it

    def statistics(self, x: Tensor) -> tuple[Tensor, ...]:
        """The mean and the variance and, where `x` is only a share, the number of values behind each."""
        if not x.size:
            return (full((1, x.shape[1], *(1,) * (x.ndim - 2)), 0, widened(x.dtype), x._device),) * 2
        return apply(Moments(_other_axes(x)), x)

    def over_batch(self, x: Tensor, *sums: Tensor) -> tuple[Tensor | int, ...]:
        """That number, and the whole batch's sums from those over `x`."""
        return x.size // x.shape[1], *sums

    def forward(self, *inputs: Tensor) -> tuple[Tensor, ...]:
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
        if call.selected and self.whole_batch:  # Only a whole channel can be dropped.
            used = has_gradient(g, total.axes)
            x, mean = zero_unless(used, x), zero_unless(used, mean)
            variance = compute(expr.where, used, variance, 1)
        (sum_g,) = apply(total, g)
        (sum_gx,) = apply(total, compute(lambda g, x, m: g * (x - m), g, x, mean))
        by_x = None
        if call.needs_grad[0]:
            count, all_g, all_gx = self.over_batch(x, sum_g, sum_gx)
            scale = _over_deviation(_per_channel(weight, x), variance, self.eps)
            slope = compute(lambda s, t, v, eps, n: s * t / ((v + eps) * n), scale, all_gx, variance, self.eps, count)
            offset = compute(lambda s, t, n: s * t / n, scale, all_g, count)
            by_x = compute(
                lambda g, x, m, s, a, b: g * s - b - (x - m) * a, g, x, mean, scale, slope, offset, dtype=x.dtype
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
    """
    return batch_norm_by(BatchNormalise, (x, running_mean, running_var, weight, bias), training, momentum, eps)


def batch_norm_by(
    op: type[BatchNormalise], inputs: Sequence[Any], training: bool, momentum: float, eps: float
) -> Tensor:
    x, running_mean, running_var, weight, bias = operands(*inputs)
    momentum, eps = real("momentum", momentum, most=1), real("eps", eps)
    for values in (weight, bias, running_mean, running_var):
        if x.ndim < 2 or values.shape != x.shape[1:2]:
            raise ShapeError(f"expected {values.size} channels, as in (batch, channels, ...), but got shape {x.shape}.")
        if widened(values.dtype) != widened(x.dtype):
            raise DTypeError(f"expected {values.dtype} input, but got {x.dtype}. Try astype('{values.dtype}').")
    if not training:
        return _normalised(x, _per_channel(running_mean, x), _per_channel(running_var, x), weight, bias, eps)
    if not isinstance(running_mean, Variable) or not isinstance(running_var, Variable):
        raise ArgumentError("batch_norm updates the running statistics in training, so they must be Variables.")
    if op.whole_batch and x.size == x.shape[1] > 0:
        raise ShapeError(
            f"training needs more than one value per channel, but got shape {x.shape}. Use a larger batch, or eval()."
        )
    y, mean, variance, *counted = apply(op(eps), x, weight, bias)
    if not (counted or x.size):  # an empty batch has no statistics
        return y
    moved: list[Tensor] = []
    with untaped():
        count: Any = compute(lambda n: expr.call("maximum", n, 2), counted[0]) if counted else x.size // x.shape[1]
        for running, batch, unbiasing in ((running_mean, mean, 1.0), (running_var, variance, count / (count - 1))):
            weights = (1 - momentum, momentum * unbiasing)
            new = compute(lambda old, new, a, b: old * a + new * b, running, batch.reshape(-1), *weights)
            if x.dtype == FLOAT16:  # Its activations overflow now and then, which must not spoil the statistics.
                new = compute(lambda old, new: expr.where(expr.is_finite(new), new, old), running, new)
            moved.append(new)
    running_mean.assign(moved[0])  # An open Tape sees this, and undoes it if an fp16 step overflows.
    running_var.assign(moved[1])
    return y


def _floats(x: Any, *others: Any) -> Tensor:
    tensor = operands(x, *(other for other in others if other is not None))[0]
    require_floats("normalising", tensor.dtype)
    return tensor


def _wide(x: Tensor) -> Tensor:
    """`x` in at least 32 bits. The terms of a norm's gradient nearly cancel, so they are added unrounded."""
    return x.astype(widened(x.dtype))


def _standardised(
    x: Tensor, mean: Tensor, variance: Tensor, eps: float, affine: Sequence[Tensor], dtype: DType
) -> Tensor:
    scale = compute(lambda variance, eps: 1 / expr.call("sqrt", variance + eps), variance, real("eps", eps))
    return compute(lambda x, m, s, w, b: (x - m) * s * w + b, x, mean, scale, *affine, dtype=dtype)


def _affine(x: Tensor, weight: Any, bias: Any, shape: Shape, spread: Shape) -> list[Any]:
    found: list[Any] = [1.0, 0.0]
    for position, given in enumerate((weight, bias)):
        if given is not None:
            _, tensor = operands(x, given)
            if tensor.shape != shape:
                raise ShapeError(f"a weight or bias of shape {tensor.shape} does not fit an input of shape {x.shape}.")
            found[position] = tensor.reshape(spread)
    return found


def layer_norm(
    x: Any, normalized_shape: int | Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Normalise over the last axes, which have `normalized_shape`, then scale and shift by tensors of that shape."""
    x, shape = _floats(x, weight, bias), sizes("normalized_shape", normalized_shape, 1)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ShapeError(f"expected the last axes to have shape {shape}, but got shape {x.shape}.")
    x, dtype = _wide(x), x.dtype
    mean, variance = apply(Moments(tuple(range(x.ndim - len(shape), x.ndim))), x)
    return _standardised(x, mean, variance, eps, _affine(x, weight, bias, shape, shape), dtype)


def group_norm(x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Normalise each sample's groups of channels in (batch, channels, ...), then scale and shift each channel."""
    x, groups = _floats(x, weight, bias), integer("num_groups", num_groups)
    if x.ndim < 2 or x.shape[1] % groups:
        raise ShapeError(f"expected (batch, channels, ...) with channels a multiple of {groups}, but got {x.shape}.")
    x, dtype = _wide(x), x.dtype
    # A group's moments come from its channels', so that only small tensors are reshaped.
    means, variances = apply(Moments(tuple(range(2, x.ndim))), x)
    grouped = (x.shape[0], groups, x.shape[1] // groups)
    mean, between = apply(Moments((2,)), means.reshape(grouped))
    variance = between + variances.reshape(grouped).mean(2, keepdims=True)
    mean, variance = (broadcast_to(each, grouped).reshape(means.shape) for each in (mean, variance))
    return _standardised(x, mean, variance, eps, _affine(x, weight, bias, x.shape[1:2], (1, *means.shape[1:])), dtype)


def local_response_norm(x: Any, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """`x / (k + alpha / size * s) ** beta`, where `s` sums the squares of the `size` channels around each."""
    x, size = _floats(x), integer("size", size)
    if x.ndim < 2 or not x.shape[1]:
        raise ShapeError(f"expected (batch, channels, ...), but got shape {x.shape}.")
    x, dtype = _wide(x), x.dtype
    squares = compute(lambda x: x * x, x)
    sums = resample(squares, 1, Neighbours(x.shape[1], x.shape[1], size // 2, (size - 1) // 2))
    numbers = real("alpha", alpha) / size, -real("beta", beta), real("k", k)
    return compute(lambda x, s, a, b, k: x * expr.call("power", k + a * s, b), x, sums, *numbers, dtype=dtype)
