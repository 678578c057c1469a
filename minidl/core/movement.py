"""Ops that move values without changing them. Most are views, which only describe the same memory anew."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from minidl.core.dispatch import apply, reordered
from minidl.core.op import Call, Gradients, Op
from minidl.ir.layout import reshaped_strides
from minidl.ir.spec import ALIGNMENT, Shape, Spec, broadcast
from minidl.support.errors import ShapeError

_T = TypeVar("_T")
MOST_JOINED = 12  # Each part of a concatenation costs its kernel a test for every element.


@dataclass(frozen=True)
class Rearrangement(Op):
    """An op whose output holds only values of its inputs."""

    family = "shape"
    takes_views = True

    def copies(self, *inputs: Spec) -> Sequence[int]:
        return range(len(inputs))


@dataclass(frozen=True)
class View(Rearrangement):
    """An op that gives its input's memory another layout, and so launches nothing."""

    def is_view(self, *inputs: Spec) -> bool:
        return True

    def reads_in_step(self, position: int, *inputs: Spec) -> bool:
        (x,), (y,) = inputs, self.infer(*inputs)
        return self.is_view(x) and x.is_dense and y.is_dense and x.size == y.size


@dataclass(frozen=True)
class Reshape(View):
    """The same values under another shape. Where no strides can express that, it is a row-major copy."""

    shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if math.prod(self.shape) != inputs[0].size:
            raise ShapeError(f"shape {inputs[0].shape}, of {inputs[0].size} elements, cannot become {self.shape}.")
        return (_reshaped(inputs[0], self.shape) or Spec(self.shape, inputs[0].dtype),)

    def is_view(self, *inputs: Spec) -> bool:
        return _reshaped(inputs[0], self.shape) is not None

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        (x,), gradient = call.specs, outputs[0].reshape(call.specs[0].shape)
        return [gradient if self.is_view(x) else reordered(gradient, x.order)]  # What made `x` wants it in that order.


@functools.lru_cache(maxsize=4096)
def _reshaped(x: Spec, shape: Shape) -> Spec | None:
    if x.layout == "native":
        return Spec(shape, x.dtype)
    strides = reshaped_strides(x.shape, x.strides, shape)
    return None if strides is None else Spec.strided(shape, x.dtype, strides, x.offset)


@dataclass(frozen=True)
class StopGradient(Reshape):
    """The same values, through which no gradient passes."""

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [None]


@dataclass(frozen=True)
class Stored(View):
    """The same values, which fusion must write to memory.

    Fusion judges one node at a time, so it cannot see that a value is a link of a long chain: a recurrent state, a
    round of a scan, or one group of a long concatenation. It would compute some links again inside later ones, which
    takes more distinct kernels, launches and memory. The ops that build such chains mark the links with this.
    """

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (inputs[0],)

    def needs_in_memory(self, position: int, *inputs: Spec) -> bool:
        return True

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return outputs


@dataclass(frozen=True)
class Transpose(View):
    """The input with its axis `axes[n]` as axis `n`."""

    axes: tuple[int, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        shape = inputs[0].shape
        if len(self.axes) != len(shape):
            hint = " To exchange two, as PyTorch's does, write ops.swapaxes(x, a, b)." if len(self.axes) == 2 else ""
            raise ShapeError(f"transpose needs every axis of shape {shape} once, but got {self.axes}.{hint}")
        return (inputs[0].transposed(self.axes),)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [outputs[0].transpose([self.axes.index(axis) for axis in range(len(self.axes))])]


@dataclass(frozen=True)
class Broadcast(View):
    """The input repeated to fill `shape`, by strides of 0."""

    shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        (x,) = inputs
        if broadcast(x.shape, self.shape) != self.shape:
            raise ShapeError(f"shape {x.shape} cannot be broadcast to {self.shape}.")
        return (Spec.strided(self.shape, x.dtype, x.broadcast_strides(len(self.shape)), x.offset),)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return outputs


@dataclass(frozen=True)
class Slice(View):
    """The elements at `ranges`.

    Most of the way to them goes into the view's address, and only what is less than `ALIGNMENT` into its offset. Slices
    of one shape therefore share their kernels, wherever they start.
    """

    ranges: tuple[range, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return _located(inputs[0], self.ranges)[:1]

    def view_start(self, *inputs: Spec) -> int:
        return _located(inputs[0], self.ranges)[1]

    def drops_values(self, later: bool, *inputs: Spec) -> bool:
        return later or tuple(map(len, self.ranges)) != inputs[0].shape

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return apply(Unslice(self.ranges, call.specs[0].shape), outputs[0])


@functools.lru_cache(maxsize=4096)
def _located(x: Spec, ranges: tuple[range, ...]) -> tuple[Spec, int]:
    """Return a slice's spec, and how many bytes into the buffer of `x` its own starts."""
    shape = tuple(map(len, ranges))
    if 0 in shape:
        return Spec(shape, x.dtype), 0
    first = lowest = x.offset
    strides = []
    for taken, stride in zip(ranges, x.strides, strict=True):
        first += taken[0] * stride
        lowest += min(taken[0] * stride, taken[-1] * stride)
        strides.append(taken.step * stride)
    start = lowest - lowest % (ALIGNMENT // x.dtype.itemsize)
    return Spec.strided(shape, x.dtype, strides, first - start), start * x.dtype.itemsize


@dataclass(frozen=True)
class Unslice(Op):
    """Zeros of `shape`, with the input at `ranges`."""

    family = "shape"
    takes_views = True
    ranges: tuple[range, ...]
    shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (inputs[0].resized(self.shape),)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return apply(Slice(self.ranges), outputs[0])


@dataclass(frozen=True)
class Concatenate(Rearrangement):
    """The inputs, one after another along an axis."""

    axis: int

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        rests = {(len(spec.shape), spec.shape[: self.axis], spec.shape[self.axis + 1 :]) for spec in inputs}
        if len(rests) > 1:
            listed = ", ".join(str(spec.shape) for spec in inputs)
            raise ShapeError(f"concatenated tensors may differ only along axis {self.axis}, but got {listed}.")
        _, before, after = rests.pop()
        shape = (*before, sum(spec.shape[self.axis] for spec in inputs), *after)
        return (Spec.like(shape, inputs[0].dtype, *inputs),)

    def needs_in_memory(self, position: int, *inputs: Spec) -> bool:
        return len(inputs) > MOST_JOINED // 2  # A kernel computes every part for each of its elements.

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        edges = itertools.pairwise(itertools.accumulate((spec.shape[self.axis] for spec in call.specs), initial=0))
        return [
            outputs[0][(slice(None),) * self.axis + (slice(*edge),)] if wanted else None
            for edge, wanted in zip(edges, call.needs_grad, strict=True)
        ]


def joined(parts: Sequence[_T], axis: int, run: Callable[..., _T]) -> _T:
    """Return a concatenation, made in groups that one kernel can hold. `run(op, *inputs)` gives an op's result."""
    op = Concatenate(axis)
    while len(parts) > MOST_JOINED:
        parts = [run(Stored(), run(op, *parts[n : n + MOST_JOINED])) for n in range(0, len(parts), MOST_JOINED)]
    return run(op, *parts)
