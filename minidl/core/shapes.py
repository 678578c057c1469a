"""Ops that move values without changing them, and the two that make a tensor from nothing."""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from minidl.core import conversion, elementwise, expr, reductions
from minidl.core.arguments import axis_number, axis_numbers, is_integer, sizes
from minidl.core.dispatch import apply
from minidl.core.errors import ShapeError
from minidl.core.op import Call, Gradients, Op
from minidl.core.spec import BOOL, INT64, DType, Shape, Spec, promoted

if TYPE_CHECKING:
    from minidl.core.device import Device
    from minidl.core.tensor import Tensor

MOST_JOINED = 12  # parts in one concatenation, each of which costs its kernel a test for every element
SELECTING_BY_MASK = (
    "To select by a mask, use ops.take(x, np.flatnonzero(mask), axis=0). "
    "In a compiled function, where shapes cannot depend on values, use ops.where."
)


@dataclass(frozen=True)
class Fill(Op):
    family = "elementwise"
    shape: Shape
    constant: expr.Expr
    dtype: DType

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(self.shape, self.dtype),)


@dataclass(frozen=True)
class Arange(Op):
    family = "elementwise"
    count: int

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec((self.count,), INT64),)


def _in_memory(spec: Spec) -> list[tuple[int, int]]:
    """The runs of the row-major order as they nest in memory, each as (length, row-major stride)."""
    runs: list[tuple[int, int]] = []
    for axis in spec.order:
        size, stride = spec.shape[axis], math.prod(spec.shape[axis + 1 :])
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    return runs


@dataclass(frozen=True)
class Reshape(Op):
    family = "shape"
    shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if math.prod(self.shape) != inputs[0].size:
            raise ShapeError(f"shape {inputs[0].shape}, of {inputs[0].size} elements, cannot become {self.shape}.")
        return (Spec(self.shape, inputs[0].dtype),)

    def is_view(self, *inputs: Spec) -> bool:
        return _in_memory(inputs[0]) == _in_memory(Spec(self.shape, inputs[0].dtype))

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [reshape(outputs[0], call.specs[0].shape)]


@dataclass(frozen=True)
class StopGradient(Reshape):
    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [None]


@dataclass(frozen=True)
class Stored(Op):
    """The same values, which fusion must store: a link of a long chain, say, that it would keep computing again."""

    family = "shape"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (inputs[0],)

    def is_view(self, *inputs: Spec) -> bool:
        return True

    def needs_in_memory(self, position: int, *inputs: Spec) -> bool:
        return True

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return outputs


@dataclass(frozen=True)
class Transpose(Op):
    family = "shape"
    axes: tuple[int, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        shape = inputs[0].shape
        if len(self.axes) != len(shape):
            raise ShapeError(f"transpose needs every axis of shape {shape} once, but got {self.axes}.")
        return (Spec(tuple(shape[axis] for axis in self.axes), inputs[0].dtype),)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [transpose(outputs[0], [self.axes.index(axis) for axis in range(len(self.axes))])]


@dataclass(frozen=True)
class Broadcast(Op):
    family = "shape"
    shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if elementwise.broadcast(inputs[0].shape, self.shape) != self.shape:
            raise ShapeError(f"shape {inputs[0].shape} cannot be broadcast to {self.shape}.")
        return (Spec(self.shape, inputs[0].dtype),)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [reductions.sum_to(outputs[0], call.specs[0])]


@dataclass(frozen=True)
class Slice(Op):
    family = "shape"
    ranges: tuple[range, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(tuple(map(len, self.ranges)), inputs[0].dtype),)

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return later or tuple(map(len, self.ranges)) != inputs[0].shape

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return apply(Unslice(self.ranges, call.specs[0].shape), outputs[0])


@dataclass(frozen=True)
class Unslice(Op):
    """Zeros of `shape`, with the input at `ranges`."""

    family = "shape"
    ranges: tuple[range, ...]
    shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (Spec(self.shape, inputs[0].dtype),)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return apply(Slice(self.ranges), outputs[0])


@dataclass(frozen=True)
class Concatenate(Op):
    family = "shape"
    axis: int

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        rests = {(len(spec.shape), spec.shape[: self.axis], spec.shape[self.axis + 1 :]) for spec in inputs}
        if len(rests) > 1:
            listed = ", ".join(str(spec.shape) for spec in inputs)
            raise ShapeError(f"concatenated tensors may differ only along axis {self.axis}, but got {listed}.")
        _, before, after = rests.pop()
        return (Spec((*before, sum(spec.shape[self.axis] for spec in inputs), *after), inputs[0].dtype),)

    def needs_in_memory(self, position: int, *inputs: Spec) -> bool:
        return len(inputs) > MOST_JOINED // 2  # a kernel computes every part for each of its elements

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        edges = itertools.pairwise(itertools.accumulate((spec.shape[self.axis] for spec in call.specs), initial=0))
        return [
            outputs[0][(slice(None),) * self.axis + (slice(*edge),)] if wanted else None
            for edge, wanted in zip(edges, call.wanted, strict=True)
        ]


def full(shape: Shape, number: Any, dtype: DType, device: Device | None) -> Tensor:
    return apply(Fill(shape, expr.const(number, dtype), dtype), device=device)[0]


def stored(x: Tensor) -> Tensor:
    return apply(Stored(), x)[0]


def positions(x: Tensor, axis: int) -> Tensor:
    """0, 1, 2, ... along one axis of `x`, shaped to broadcast against it."""
    (counted,) = apply(Arange(x.shape[axis]), device=x._device)
    return counted.reshape([size if number == axis else 1 for number, size in enumerate(x.shape)])


def reshape(x: Any, shape: int | Sequence[int]) -> Tensor:
    """The same values in row-major order under another shape, in which one size may be -1."""
    (tensor,) = conversion.operands(x)
    shape = sizes("a shape", shape, least=-1)
    if -1 in shape:
        known = -math.prod(shape)
        if shape.count(-1) > 1 or not known or tensor.size % known:
            raise ShapeError(f"shape {tensor.shape}, of {tensor.size} elements, cannot become {shape}.")
        shape = tuple(tensor.size // known if size == -1 else size for size in shape)
    return tensor if shape == tensor.shape else apply(Reshape(shape), tensor)[0]


def transpose(x: Any, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in another order; reversed by default."""
    (tensor,) = conversion.operands(x)
    order = axis_numbers(axes, tensor.ndim)
    return apply(Transpose(order[::-1] if axes is None else order), tensor)[0]


def broadcast_to(x: Any, shape: int | Sequence[int]) -> Tensor:
    """`x` repeated along new leading axes, and along those where its size is 1."""
    (tensor,) = conversion.operands(x)
    shape = sizes("a shape", shape)
    return tensor if shape == tensor.shape else apply(Broadcast(shape), tensor)[0]


def concatenate(tensors: Sequence[Any], axis: int = 0) -> Tensor:
    """Tensors joined along an axis that they already have."""
    if not isinstance(tensors, list | tuple) or not tensors:
        raise ShapeError("concatenate needs a list or tuple of at least one tensor.")
    parts = conversion.operands(*tensors)
    dtype = promoted(part.dtype for part in parts)
    op = Concatenate(axis_number(axis, parts[0].ndim))
    op.infer(*(part._spec for part in parts))
    parts = [part.astype(dtype) for part in [part for part in parts if part.size] or parts]
    while len(parts) > MOST_JOINED:
        parts = [stored(apply(op, *parts[n : n + MOST_JOINED])[0]) for n in range(0, len(parts), MOST_JOINED)]
    return apply(op, *parts)[0]


def _instead_of(item: Any, axis: int) -> str:
    """Advice for an index that is an array."""
    if getattr(item, "dtype", None) == BOOL or (isinstance(item, list) and all(type(x) is bool for x in item)):
        if len(getattr(item, "shape", [0])) != 1:
            return "To select by a mask of the tensor's own shape, use ops.take(x, np.flatnonzero(mask))."
        return SELECTING_BY_MASK.replace("axis=0", f"axis={axis}")
    return f"For an array of integers, use ops.take(x, indices, axis={axis})."


def index(x: Tensor, key: Any) -> Tensor:
    """NumPy's basic indexing: integers, slices, None and the ellipsis."""
    items = list(key) if isinstance(key, tuple) else [key]
    taken = sum(item is not None and item is not Ellipsis for item in items)
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    if taken > x.ndim or len(ellipses) > 1:
        raise ShapeError(f"the index {key!r} has too many parts for shape {x.shape}.")
    gap = ellipses[0] if ellipses else len(items)
    items[gap : gap + 1] = [slice(None)] * (x.ndim - taken)
    ranges: list[range] = []
    shape: list[int] = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        size = x.shape[len(ranges)]
        try:
            if not isinstance(item, slice) and not is_integer(item):
                raise TypeError(f"an index is made of integers, slices, None and .... {_instead_of(item, len(ranges))}")
            picked = range(size)[item]
        except (IndexError, TypeError, ValueError) as error:
            raise ShapeError(f"{item!r} cannot index axis {len(ranges)} of shape {x.shape}: {error}") from None
        taken_here = picked if isinstance(picked, range) else range(picked, picked + 1)
        # A step that is never taken may be of any size, which a kernel could not count.
        ranges.append(range(taken_here[0], taken_here[0] + 1) if len(taken_here) == 1 else taken_here)
        shape += [len(picked)] if isinstance(picked, range) else []
    return reshape(apply(Slice(tuple(ranges)), x)[0], shape)
