"""The gradient of images with few channels, which is also a transposed convolution to them, as a sub-pixel convolution.

A library's kernel computes some 64 channels at a time, however few there are. So a block of pixels becomes the channels
of one cell, a forward convolution of the output's gradient computes those cells, and kernels/subpixel.cu spreads them.
"""

import itertools
import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.convolution.non_finite import repair, repair_source
from minidl.devices.gpu.convolution.repacked import ALIGNED_CHANNELS, FULL_DEPTH, INNER_PLANS
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.solver import KernelSolver, size_refusal
from minidl.devices.gpu.sources import specialised
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvBackwardData, ConvForward, Geometry
from minidl.support.sizes import aligned, ceil_div, round_up
from minidl.tuning.solver import LARGE_OPERATIONS, Candidate, Context, Solver

THREADS = 256
FEWEST_CELLS = 128  # For each multiprocessor. Fewer leave some idle, and the library's own gradient is then faster.


class _Axis(NamedTuple):
    """One spatial axis of the inner convolution."""

    block: int  # The pixels of a cell.
    taps: int
    stride: int
    padding: int  # On both sides, as few of the library's engines take unequal padding.
    cells: int
    first: int  # Where the images start among the cells' pixels.


def _axis(pixels: int, outputs: int, kernel: int, stride: int, before: int, step: int) -> _Axis:
    overlap = (kernel - 1) // stride
    block, taps = step * stride, overlap + step
    for extra in itertools.count():  # More padding adds cells at both ends, until they cover the images.
        cells, first = (outputs + 2 * (overlap + extra) - taps) // step + 1, before + extra * stride
        if cells * block >= first + pixels:
            break
    return _Axis(block, taps, step, overlap + extra, cells, first)


def _axes(problem: Problem) -> list[_Axis]:
    """Return the axes with blocks of two strides, if those fit a tile. Wider blocks fall to cuDNN's old engines."""
    op, (dy, w) = problem
    assert isinstance(op, ConvBackwardData)
    step = 2 if 4 * math.prod(op.geometry.stride) * w.shape[1] <= FULL_DEPTH else 1
    sizes = op.input_shape[2:], dy.shape[2:], w.shape[2:]
    return [*map(_axis, *sizes, op.geometry.stride, op.geometry.before, (step, step))]


def _inner(problem: Problem) -> Problem:
    (dy, w), (down, across) = problem.inputs, _axes(problem)
    depth = round_up(down.block * across.block * w.shape[1], 2 * ALIGNED_CHANNELS)
    packed = Spec.channels_last((depth, w.shape[0], down.taps, across.taps), w.dtype)
    geometry = Geometry((down.stride, across.stride), ((down.padding, down.padding), (across.padding, across.padding)))
    return Problem(ConvForward(geometry), (dy, packed))


def _starts(inner: Problem) -> tuple[int, int]:
    """Return where the packed filter and the inner plan's part start in the workspace, after the cells."""
    first = aligned(inner.outputs[0].nbytes)
    return first, first + aligned(inner.inputs[1].nbytes)


def _source(problem: Problem) -> str:
    assert isinstance(problem.op, ConvBackwardData)
    outputs, channels, *kernel = problem.inputs[1].shape
    blocks, taps, _, _, cells, first = zip(*_axes(problem), strict=True)
    constants: dict[str, int | tuple[int, ...]] = {
        "IMAGE": problem.op.input_shape[2:],
        "KERNEL": tuple(kernel),
        "STRIDE": problem.op.geometry.stride,
        "BLOCK": blocks,
        "TAPS": taps,
        "CELLS": cells,
        "FIRST": first,
        "CHANNELS": channels,
        "OUTPUTS": outputs,
        "DEPTH": _inner(problem).inputs[1].shape[0],
        "THREADS": THREADS,
    }
    return specialised("subpixel.cu", problem.inputs[0].dtype, constants)


def _plan(candidate: Candidate) -> Candidate:
    assert isinstance(candidate.configuration, Candidate)
    return candidate.configuration


class Subpixel(KernelSolver):
    """Has the solver `inner` run the forward convolution, in TF32. For 16 bits there is `FewChannels`."""

    engine = "cudnn"
    ops = (ConvBackwardData,)

    def __init__(self, runner: Runner, inner: Solver) -> None:
        super().__init__(runner)
        self.inner = inner

    def suits(self, problem: Problem, context: Context) -> bool:
        op, (dy, w) = problem
        assert isinstance(op, ConvBackwardData)
        if op.geometry.dilation != (1, 1) or op.geometry.groups > 1 or not context.rounds_to_tf32(dy.dtype):
            return False
        is_thin = w.shape[1] < ALIGNED_CHANNELS and w.shape[0] % ALIGNED_CHANNELS == 0 and math.prod(w.shape[2:]) > 1
        if not is_thin or math.prod(op.geometry.stride) * w.shape[1] > FULL_DEPTH:
            return False
        cells = dy.shape[0] * math.prod(axis.cells for axis in _axes(problem))
        return cells >= FEWEST_CELLS * self.target.multiprocessors and problem.operations >= LARGE_OPERATIONS

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem) or size_refusal(_inner(problem))

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        inner = _inner(problem)
        for plan in itertools.islice(self.inner.candidates(inner, context), INNER_PLANS):
            yield Candidate(f"sub-pixel, {plan.algorithm}", _starts(inner)[1] + plan.workspace_bytes, plan)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        inner_sources = self.inner.sources(_inner(problem), context, _plan(candidate))
        return [_source(problem), repair_source(problem), *inner_sources]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        plan, (dy, w), (dx,) = _plan(candidate), inputs, outputs
        inner, source, size = _inner(problem), _source(problem), problem.outputs[0].size
        edges = itertools.pairwise((0, *_starts(inner), candidate.workspace_bytes))
        cells, packed, rest = (workspace.part(start, end - start) for start, end in edges)
        job = struct.pack("4QI0Q", w.address, packed.address, cells.address, dx.address, size)

        def kernel(name: str, elements: int) -> Launch:
            return self.runner.launcher(source, name, (ceil_div(elements, THREADS), 1), THREADS, job)

        convolve = self.inner.bind(inner, context, plan, [dy, packed], [cells], rest)
        launches = [kernel("pack", inner.inputs[1].size), convolve, kernel("spread", size)]
        # An infinite gradient also meets the packed filter's zeros, at pixels that its window never held.
        return in_order([*launches, repair(self.runner, problem, inputs, dx)])
