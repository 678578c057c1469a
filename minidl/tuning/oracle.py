"""Operands for a search, and the result that they must give, worked out in float64 by code that no solver shares.

The batch repeats a few samples, so the whole result is known for the cost of those few.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.ir.dtypes import FLOAT64, Array
from minidl.ir.operation import Problem
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, Convolve
from minidl.tuning.slices import batched, with_batch

PERIOD = 3  # no tile or slice is a multiple of it for long, so samples that change places are noticed


def _few(problem: Problem) -> Problem:
    return with_batch(problem, min(problem.inputs[0].shape[0], PERIOD))


def operands(problem: Problem) -> list[Array]:
    """Channels-last, with one period of the batch. They are scaled for a result near 1, which float16 can hold."""
    assert isinstance(problem.op, Convolve)
    _, w, y = problem.op.shapes(*problem.inputs)
    terms = math.prod(w[1:]) if batched(problem)[-1] else y[0] ** 2 * y[2] * y[3]
    random, arrays = np.random.default_rng(0), []
    for position, spec in enumerate(_few(problem).inputs):
        values = random.standard_normal([spec.shape[axis] for axis in spec.order], np.float32)
        arrays.append((values * (terms**-0.25 if position < 2 else 1)).astype(spec.dtype))
    return arrays


def result(problem: Problem, arrays: list[Array]) -> Array:
    """Channels-last, and again one period of the batch."""
    op, (spec,) = problem.op, _few(problem).outputs
    assert isinstance(op, Convolve)
    (stride, padding, dilation, groups), inputs = op.geometry, [array.astype(FLOAT64) for array in arrays]
    output = np.zeros([spec.shape[axis] for axis in spec.order])
    x, w, y = op.roles(inputs, output)
    if isinstance(op, ConvBackwardFilter):
        y = y * np.bincount(np.arange(problem.inputs[0].shape[0]) % PERIOD)[:, None, None, None]
    padded = np.pad(x, [(0, 0), *padding, (0, 0)])
    reach = [(taps - 1) * gap + 1 for taps, gap in zip(w.shape[1:3], dilation, strict=True)]
    windows = sliding_window_view(padded.reshape(*padded.shape[:3], groups, -1), reach, (1, 2), writeable=True)
    windows = windows[:, :: stride[0], :: stride[1], ..., :: dilation[0], :: dilation[1]]
    cells = y.reshape(-1, groups, len(w) // groups).swapaxes(0, 1)  # group, cell, output
    for row, window in enumerate(windows.transpose(5, 3, 0, 1, 2, 6, 4)):  # group, sample, row, column, tap, channel
        weights = w[:, row].reshape(groups, len(w) // groups, -1)
        if isinstance(op, ConvBackwardData):
            spread = (cells @ weights).reshape(window.shape)
            for tap in range(w.shape[2]):
                window[..., tap, :] += spread[..., tap, :]
        elif isinstance(op, ConvBackwardFilter):
            w[:, row] = (cells.mT @ window.reshape(*cells.shape[:2], -1)).reshape(w[:, row].shape)
        else:
            cells += window.reshape(*cells.shape[:2], -1) @ weights.mT
    if isinstance(op, ConvBackwardData):
        return np.array(padded[:, padding[0][0] :, padding[1][0] :][:, : x.shape[1], : x.shape[2]])
    return op.finish(output, *inputs[2:])
