"""Normalisation layers."""

from collections.abc import Mapping, Sequence

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.layers import init
from minidl.layers.calling import require_tensor
from minidl.layers.layer import Layer
from minidl.layers.state import saved_width
from minidl.ops.batch_norm import BatchNormTraining, batch_norm_by
from minidl.support.arguments import flag, integer, real, sizes
from minidl.support.errors import ShapeError


def channels_of(shape: Shape) -> Shape:
    if len(shape) < 2:
        raise ShapeError(f"expected (batch, channels, ...), but got shape {shape}.")
    return shape[1:2]


class BatchNorm(Layer):
    """Normalises each channel of (batch, channels, ...). `momentum` weights the new value in the running statistics.

    In eval mode, and while frozen, it uses the running statistics and leaves them as they are. Like the other
    norms, it has no weight and no bias with `affine=False`.
    """

    _op = BatchNormTraining

    def __init__(self, momentum: float = 0.1, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
        self.momentum = real("momentum", momentum, most=1)
        self.eps = real("eps", eps)
        self.affine = flag("affine", affine)

    def build(self, input_shape: Shape) -> None:
        channels = channels_of(input_shape)
        self.weight = self.parameter(channels, init.ones) if self.affine else None
        self.bias = self.parameter(channels, init.zeros) if self.affine else None
        self.running_mean = self.parameter(channels, init.zeros, trainable=False)
        self.running_var = self.parameter(channels, init.ones, trainable=False)

    def forward(self, x: Tensor) -> Tensor:
        variables = self.running_mean, self.running_var, self.weight, self.bias
        return batch_norm_by(self._op, (x, *variables), self.training and not self._frozen, self.momentum, self.eps)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, saved_width(saved, 0, "running_mean")),)


class LayerNorm(Layer):
    """Normalises over the last axis, or over the last axes of `normalized_shape`, then scales and shifts each cell."""

    def __init__(
        self, normalized_shape: int | Sequence[int] | None = None, eps: float = 1e-5, affine: bool = True
    ) -> None:
        super().__init__()
        self.normalized_shape = None if normalized_shape is None else sizes("normalized_shape", normalized_shape, 1)
        self.eps = real("eps", eps)
        self.affine = flag("affine", affine)

    def build(self, input_shape: Shape) -> None:
        shape = self.normalized_shape or input_shape[-1:]
        self.weight = self.parameter(shape, init.ones) if self.affine else None
        self.bias = self.parameter(shape, init.zeros) if self.affine else None

    def forward(self, x: Tensor) -> Tensor:
        shape = self.normalized_shape or require_tensor(x).shape[-1:]
        return ops.layer_norm(x, shape, self.weight, self.bias, self.eps)

    def _given_shapes(self) -> tuple[Shape, ...] | None:
        return ((),) if vars(self).get("normalized_shape") else super()._given_shapes()

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, saved_width(saved, 0)),)


class RMSNorm(Layer):
    """Divides by the root mean square over the last axis, or the last axes of `normalized_shape`, then scales."""

    def __init__(
        self, normalized_shape: int | Sequence[int] | None = None, eps: float | None = None, affine: bool = True
    ) -> None:
        super().__init__()
        self.normalized_shape = None if normalized_shape is None else sizes("normalized_shape", normalized_shape, 1)
        self.eps = None if eps is None else real("eps", eps)
        self.affine = flag("affine", affine)

    def build(self, input_shape: Shape) -> None:
        self.weight = self.parameter(self.normalized_shape or input_shape[-1:], init.ones) if self.affine else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.rms_norm(x, self.normalized_shape or require_tensor(x).shape[-1:], self.weight, self.eps)

    def _given_shapes(self) -> tuple[Shape, ...] | None:
        return ((),) if vars(self).get("normalized_shape") else super()._given_shapes()

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, saved_width(saved, 0)),)


class GroupNorm(Layer):
    """Normalises each sample's channels in `num_groups` groups, then scales and shifts each channel."""

    def __init__(self, num_groups: int, *, eps: float = 1e-5, affine: bool = True) -> None:
        super().__init__()
        self.num_groups = integer("num_groups", num_groups)
        self.eps = real("eps", eps)
        self.affine = flag("affine", affine)

    def build(self, input_shape: Shape) -> None:
        self.weight = self.parameter(channels_of(input_shape), init.ones) if self.affine else None
        self.bias = self.parameter(channels_of(input_shape), init.zeros) if self.affine else None

    def forward(self, x: Tensor) -> Tensor:
        return ops.group_norm(x, self.num_groups, self.weight, self.bias, self.eps)

    def _shapes_for(self, saved: Mapping[str, Array]) -> tuple[Shape, ...]:
        return ((1, saved_width(saved, 0)),)


class InstanceNorm(GroupNorm):
    """Normalises each channel of each sample on its own. It has a weight and a bias only with `affine=True`."""

    def __init__(self, *, eps: float = 1e-5, affine: bool = False) -> None:
        super().__init__(1, eps=eps, affine=affine)

    def forward(self, x: Tensor) -> Tensor:
        (channels,) = channels_of(require_tensor(x).shape)
        return ops.group_norm(x, channels, self.weight, self.bias, self.eps)


class LRN(Layer):
    """Local response normalisation: `x / (k + alpha / size * s) ** beta`, where `s` sums `size` channels' squares."""

    def __init__(self, size: int = 5, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size = integer("size", size)
        self.alpha, self.beta, self.k = real("alpha", alpha), real("beta", beta), real("k", k)

    def forward(self, x: Tensor) -> Tensor:
        return ops.local_response_norm(x, self.size, self.alpha, self.beta, self.k)
