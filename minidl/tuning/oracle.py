"""Operands for a search, and the result that they must give, worked out in float64 by code that no solver shares.

The batch repeats a few samples, so the whole result is known for the cost of those few.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.ir.dtypes import FLOAT64, Array
from minidl.ir.layout import channels_last
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, Convolve
from minidl.tuning.slices import batched, with_batch

PERIOD = 3  # no tile or slice is a multiple of it for long, so samples that change places are noticed


def _few(problem: Problem) -> Problem:
    return with_batch(problem, min(problem.inputs[0].shape[0], PERIOD))


def operands(problem: Problem) -> list[Array]:
    """Channels-last, with one period of the batch. They are scaled for a result near 1, which float16 can hold."""
    assert isinstance(problem.op, Convolve)
    _, w, y = problem.op.shapes(*problem.inputs)
    terms = math.prod(w[1:]) if batched(problem)[-1] else y[0] ** 2 * math.prod(y[2:])
    random, arrays = np.random.default_rng(0), []
    for position, spec in enumerate(_few(problem).inputs):
        values = random.standard_normal([spec.shape[axis] for axis in channels_last(len(spec.shape))], np.float32)
        arrays.append((values * (terms**-0.25 if position < 2 else 1)).astype(spec.dtype))
    return arrays


def _windows(padded: Array, kernel: Shape, stride: Shape, dilation: Shape) -> Array:
    """Return a view of (sample, *spatial, group, channel) as (group, sample, *output cell, *tap, channel)."""
    rank = len(kernel)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    windows = sliding_window_view(padded, spans, tuple(range(1, rank + 1)), writeable=True)
    windows = windows[:, *(np.s_[::step] for step in stride), :, :, *(np.s_[::gap] for gap in dilation)]
    return np.moveaxis(windows, (rank + 1, rank + 2), (0, -1))


def result(problem: Problem, arrays: list[Array]) -> Array:
    """Channels-last, and again one period of the batch."""
    op, (spec,) = problem.op, _few(problem).outputs
    assert isinstance(op, Convolve)
    (stride, padding, dilation, groups), inputs = op.geometry, [array.astype(FLOAT64) for array in arrays]
    output = np.zeros([spec.shape[axis] for axis in channels_last(len(spec.shape))])
    x, w, y = op.roles(inputs, output)
    if isinstance(op, ConvBackwardFilter):
        repeats = np.bincount(np.arange(problem.inputs[0].shape[0]) % PERIOD)
        y = y * repeats.reshape(-1, *(1,) * (y.ndim - 1))
    padded = np.pad(x, [(0, 0), *padding, (0, 0)])
    windows = _windows(padded.reshape(*padded.shape[:-1], groups, -1), w.shape[1:-1], stride, dilation)
    cells = y.reshape(-1, groups, len(w) // groups).swapaxes(0, 1)  # The axes are group, cell and output.
    for row in np.ndindex(w.shape[1:-2]):  # Each product takes one row of the filter's taps, along its last axis.
        window, taps = windows[..., *row, :, :], w[:, *row]
        weights = taps.reshape(groups, len(w) // groups, -1)
        if isinstance(op, ConvBackwardData):
            spread = (cells @ weights).reshape(window.shape)
            for tap in range(w.shape[-2]):
                window[..., tap, :] += spread[..., tap, :]
        elif isinstance(op, ConvBackwardFilter):
            taps[...] = (cells.mT @ window.reshape(*cells.shape[:2], -1)).reshape(taps.shape)
        else:
            cells += window.reshape(*cells.shape[:2], -1) @ weights.mT
    if isinstance(op, ConvBackwardData):
        inside = (slice(before, before + size) for before, size in zip(op.geometry.before, x.shape[1:-1], strict=True))
        return np.array(padded[:, *inside])
    return op.finish(output, *inputs[2:])
