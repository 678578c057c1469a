"""Ops that move values without changing them."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from minidl.core.dispatch import apply
from minidl.core.op import Call, Gradients, Op
from minidl.ir.spec import Shape, Spec, broadcast
from minidl.support.errors import ShapeError

MOST_JOINED = 12  # parts in one concatenation, each of which costs its kernel a test for every element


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
class Rearrangement(Op):
    """An op whose output holds only values of its inputs."""

    def copies(self, *inputs: Spec) -> Sequence[int]:
        return range(len(inputs))


@dataclass(frozen=True)
class Reshape(Rearrangement):
    family = "shape"
    shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if math.prod(self.shape) != inputs[0].size:
            raise ShapeError(f"shape {inputs[0].shape}, of {inputs[0].size} elements, cannot become {self.shape}.")
        return (Spec(self.shape, inputs[0].dtype),)

    def is_view(self, *inputs: Spec) -> bool:
        return _in_memory(inputs[0]) == _in_memory(Spec(self.shape, inputs[0].dtype))

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [outputs[0].reshape(call.specs[0].shape)]


@dataclass(frozen=True)
class StopGradient(Reshape):
    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [None]


@dataclass(frozen=True)
class Stored(Rearrangement):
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
class Transpose(Rearrangement):
    family = "shape"
    axes: tuple[int, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        shape = inputs[0].shape
        if len(self.axes) != len(shape):
            raise ShapeError(f"transpose needs every axis of shape {shape} once, but got {self.axes}.")
        return (Spec(tuple(shape[axis] for axis in self.axes), inputs[0].dtype),)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return [outputs[0].transpose([self.axes.index(axis) for axis in range(len(self.axes))])]


@dataclass(frozen=True)
class Broadcast(Rearrangement):
    family = "shape"
    shape: Shape

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        if broadcast(inputs[0].shape, self.shape) != self.shape:
            raise ShapeError(f"shape {inputs[0].shape} cannot be broadcast to {self.shape}.")
        return (Spec(self.shape, inputs[0].dtype),)

    def gradient(self, call: Call, *outputs: Any) -> Gradients:
        return outputs


@dataclass(frozen=True)
class Slice(Rearrangement):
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
class Concatenate(Rearrangement):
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
            for edge, wanted in zip(edges, call.needs_grad, strict=True)
        ]
