"""Convolutions restated with two spatial axes, which is what most kernels and libraries are best at.

Operands are channels-last, so several convolutions of other ranks are a 2-D one on the same bytes. A signal is an image
of one row. An axis along which the filter does not slide can join the batch, or a neighbour of its own kind.
"""

import functools
from typing import NamedTuple

from minidl.ir.layout import channels_last, dense_strides
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvForward, Convolve, Geometry
from minidl.support.arguments import Pair


class _Axis(NamedTuple):
    size: int  # This is the input's.
    kernel: int = 1
    stride: int = 1
    padding: Pair = (0, 0)
    dilation: int = 1

    @property
    def is_pointwise(self) -> bool:
        return self.kernel == self.stride == 1 and self.padding == (0, 0)


def _fewest_axes(batch: int, axes: list[_Axis]) -> tuple[int, list[_Axis]]:
    """Return the batch and the axes after merging pointwise axes, until two are left or none can be merged."""
    kept: list[_Axis] = []
    for position, axis in enumerate(axes):
        spare = axis.is_pointwise and len(kept) + len(axes) - position > 2
        if spare and not kept:
            batch *= axis.size
        elif spare and kept[-1].is_pointwise:
            kept[-1] = _Axis(kept[-1].size * axis.size)
        else:
            kept.append(axis)
    return batch, kept


@functools.lru_cache(maxsize=1024)
def planar(problem: Problem) -> Problem:
    """Return the 2-D convolution that does the same to the same buffers, or `problem` itself if there is none."""
    op = problem.op
    assert isinstance(op, Convolve)
    if op.geometry.rank == 2:
        return problem
    (x, w, _), dtype = op.shapes(*problem.inputs), problem.inputs[0].dtype
    batch, axes = _fewest_axes(x[0], list(map(_Axis, x[2:], w[2:], *op.geometry[:3])))
    if len(axes) > 2:
        return problem
    size, kernel, stride, padding, dilation = zip(*[_Axis(1)] * (2 - len(axes)), *axes, strict=True)
    forward = ConvForward(Geometry(stride, padding, dilation, op.geometry.groups))
    specs = Spec.channels_last((batch, x[1], *size), dtype), Spec.channels_last((*w[:2], *kernel), dtype)
    return forward.in_direction(op.direction, *specs)


def channel_pitch(spec: Spec) -> int | None:
    """Return the channels of the images of which these are the first few channels, or None if they lie otherwise."""
    (batch, channels, *size), moving = spec.shape, spec.moving_axes
    pitch = spec.strides[moving[-2]] if len(moving) > 1 else channels
    strides = dense_strides((batch, pitch, *size), channels_last(len(spec.shape)))
    return pitch if spec == Spec.strided(spec.shape, spec.dtype, strides) else None
