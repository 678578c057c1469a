"""The norms within a sample. Each decomposes into moments and elementwise maths, which fuse with their neighbours."""

import operator
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from minidl.core.conversion import operands
from minidl.core.dispatch import apply, are_on_one_device
from minidl.core.elementwise import compute
from minidl.core.op import Op
from minidl.core.reductions import Moments
from minidl.core.shapes import broadcast_to, full, snapshot
from minidl.core.tensor import Tensor
from minidl.ir import expr
from minidl.ir.dtypes import FLOATS, DType, require_floats, widened
from minidl.ir.spec import Shape, Spec
from minidl.ops.resampling import Neighbours, resample
from minidl.ops.spatial import channel_shape
from minidl.support.arguments import integer, real, sizes
from minidl.support.errors import ShapeError


def per_channel(values: Tensor, x: Tensor) -> Tensor:
    """Return a value for each channel, shaped to broadcast against `x`."""
    return values.reshape(channel_shape(x.shape))


def _wide(x: Tensor) -> Tensor:
    """Return `x` in at least 32 bits. The terms of a norm's gradient nearly cancel, so they are added unrounded."""
    return x.astype(widened(x.dtype))


def _reciprocal_deviation(variance: Tensor, eps: float) -> Tensor:
    return compute(lambda variance, eps: 1 / expr.call("sqrt", variance + eps), variance, eps)


def _standardised(x: Tensor, mean: Tensor, scale: Tensor, weight: Tensor, bias: Tensor, dtype: DType) -> Tensor:
    return compute(lambda x, m, s, w, b: (x - m) * s * w + b, x, mean, scale, weight, bias, dtype=dtype)


def with_affine(x: Any, shape: Shape | None, *affine: Any) -> list[Tensor]:
    """Return `x`, its weight and its bias as tensors, with ones or zeros of `shape` (or a channel each) for None."""
    if are_on_one_device(usual := [x, *affine]) and x._spec.dtype in FLOATS:
        return usual
    given = [each for each in affine if each is not None]
    x, *placed = operands(x, *given)
    require_floats("normalising", x.dtype)
    if len(given) == len(affine) and all(map(operator.is_, placed, given)):
        return [x, *placed]
    shape, found = x.shape[1:2] if shape is None else shape, [x]
    for each, neutral in zip(affine, (1, 0), strict=False):
        found.append(full(shape, neutral, widened(x.dtype), x._device) if each is None else operands(x, each)[1])
    return found


def _require_affine(x: Spec, shape: Shape, affine: Sequence[Spec]) -> None:
    require_floats("normalising", x.dtype)
    for each in affine:
        if each.shape != shape:
            raise ShapeError(f"a weight or bias of shape {each.shape} does not fit an input of shape {x.shape}.")


@dataclass(frozen=True)
class RowNorm(Op):
    """A norm over the last axes of its first input, which have `shape`, as the other inputs do."""

    family = "reduce"
    shape: Shape
    eps: float

    def axes(self, rank: int) -> tuple[int, ...]:
        return tuple(range(rank - len(self.shape), rank))

    def mixed_axes(self, position: int, *inputs: Spec) -> tuple[int, ...] | None:
        return self.axes(0) if position == 0 else None

    def result_and_statistic(self, x: Spec, *affine: Spec) -> tuple[Spec, Spec]:
        if not self.shape or x.shape[-len(self.shape) :] != self.shape:
            raise ShapeError(f"expected the last axes to have shape {self.shape}, but got shape {x.shape}.")
        _require_affine(x, self.shape, affine)
        return Spec(x.shape, x.dtype), Spec(x.shape[: -len(self.shape)] + (1,) * len(self.shape), widened(x.dtype))

    def saves(self, *inputs: Spec) -> Sequence[int]:
        statistics = range(len(inputs) + 1, len(inputs) + len(self.infer(*inputs)))
        return (0, 1, *statistics)


@dataclass(frozen=True)
class LayerNorm(RowNorm):
    """From (x, weight, bias) to the result, each row's mean, and the reciprocal of its standard deviation."""

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        y, statistic = self.result_and_statistic(*inputs)
        return y, statistic, statistic

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, bias = inputs
        wide = _wide(x)
        mean, variance = apply(Moments(self.axes(x.ndim)), wide)
        scale = _reciprocal_deviation(variance, self.eps)
        return _standardised(wide, mean, scale, weight, bias, x.dtype), mean, scale


def layer_norm(
    x: Any, normalized_shape: int | Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Tensor:
    """Normalise over the last axes, which have `normalized_shape`, then scale and shift by tensors of that shape."""
    op = LayerNorm(sizes("normalized_shape", normalized_shape, 1), real("eps", eps))
    return apply(op, *with_affine(x, op.shape, weight, bias))[0]


@dataclass(frozen=True)
class RMSNorm(RowNorm):
    """From (x, weight) to the result, and the reciprocal of each row's root mean square."""

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.result_and_statistic(*inputs)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight = inputs
        wide = _wide(x)
        scale = _reciprocal_deviation(compute(lambda x: x * x, wide).mean(self.axes(x.ndim), keepdims=True), self.eps)
        return compute(lambda x, s, w: x * s * w, wide, scale, weight, dtype=x.dtype), scale


def rms_norm(x: Any, normalized_shape: int | Sequence[int], weight: Any = None, eps: float | None = None) -> Tensor:
    """Divide by the root mean square over the last axes, which have `normalized_shape`, then scale by `weight`.

    `eps` is added to the mean square. It defaults to the machine epsilon of float32, or of float64 for such an input.
    """
    shape = sizes("normalized_shape", normalized_shape, 1)
    x, weight = with_affine(x, shape, weight)
    eps = float(np.finfo(widened(x.dtype)).eps) if eps is None else real("eps", eps)
    return apply(RMSNorm(shape, eps), x, weight)[0]


@dataclass(frozen=True)
class GroupNorm(Op):
    """From (x, weight, bias) to the result. The weight and the bias have a value for each channel."""

    family = "reduce"
    groups: int
    eps: float

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        x, *affine = inputs
        if len(x.shape) < 2 or x.shape[1] % self.groups:
            raise ShapeError(
                f"expected (batch, channels, ...) with channels a multiple of {self.groups}, but got {x.shape}."
            )
        _require_affine(x, x.shape[1:2], affine)
        return (Spec(x.shape, x.dtype),)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, weight, bias = inputs
        wide = _wide(x)
        # A group's moments come from its channels', so that only small tensors are reshaped.
        means, variances = apply(Moments(tuple(range(2, x.ndim))), wide)
        grouped = (x.shape[0], self.groups, x.shape[1] // self.groups)
        mean, between = apply(Moments((2,)), means.reshape(grouped))
        variance = between + variances.reshape(grouped).mean(2, keepdims=True)
        mean, variance = (broadcast_to(each, grouped).reshape(means.shape) for each in (mean, variance))
        scale = _reciprocal_deviation(variance, self.eps)
        return [_standardised(wide, mean, scale, per_channel(weight, x), per_channel(bias, x), x.dtype)]

    def saves(self, *inputs: Spec) -> Sequence[int]:
        return (0, 1)


def group_norm(x: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Tensor:
    """Normalise each sample's groups of channels in (batch, channels, ...), then scale and shift each channel."""
    x, weight, bias = with_affine(x, None, weight, bias)
    return apply(GroupNorm(integer("num_groups", num_groups), real("eps", eps)), x, snapshot(weight), bias)[0]


@dataclass(frozen=True)
class LocalResponseNorm(Op):
    """Each value over a power of the squares of its own channel, of `before` earlier ones and of `after` later ones."""

    family = "reduce"
    before: int
    after: int
    alpha: float
    beta: float
    k: float

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (x,) = inputs
        require_floats("normalising", x.dtype)
        if len(x.shape) < 2 or not x.shape[1]:
            raise ShapeError(f"expected (batch, channels, ...), but got shape {x.shape}.")
        return (Spec(x.shape, x.dtype),)

    def decompose(self, *inputs: Tensor) -> Sequence[Tensor]:
        x, dtype = _wide(inputs[0]), inputs[0].dtype
        sums = resample(compute(lambda x: x * x, x), 1, Neighbours(x.shape[1], x.shape[1], self.before, self.after))
        numbers = self.alpha / (self.before + 1 + self.after), -self.beta, self.k
        return [compute(lambda x, s, a, b, k: x * expr.call("power", k + a * s, b), x, sums, *numbers, dtype=dtype)]


def local_response_norm(x: Any, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Tensor:
    """`x / (k + alpha / size * s) ** beta`, where `s` sums the squares of the `size` channels around each."""
    size = integer("size", size)
    op = LocalResponseNorm(size // 2, (size - 1) // 2, real("alpha", alpha), real("beta", beta), real("k", k))
    return apply(op, *operands(x))[0]
