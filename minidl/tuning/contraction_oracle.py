"""Operands for a search, and the result that they must give, worked out in float64 by code that no solver shares.

A convolution's batch repeats a few samples, and a product's operands repeat a few hundred values, so the whole result
is known for the cost of a small one. Every array here is in the order of memory, and repeats to fill its buffer.
"""

import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from minidl.codegen.contraction import standard_epilogue
from minidl.ir.dtypes import FLOAT64, Array, widened
from minidl.ir.layout import channels_last
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, Convolve
from minidl.tuning.slices import batched, with_batch

PERIOD = 3  # No tile or slice is a multiple of it for long, so samples that change places are noticed.
DISTINCT_VALUES = (65521, 65519, 65497, 65479)  # Drawing more takes long. No two of these primes keep in step.
PRODUCT_PERIODS = (251, 241, 239, 233, 229)  # A product takes a prime that divides none of its strides.


def _few(problem: Problem) -> Problem:
    """Return the convolution of only those samples that repeat."""
    return with_batch(problem, min(problem.inputs[0].shape[0], PERIOD))


def operands(problem: Problem) -> list[Array]:
    """Return the inputs of a problem, scaled for a result near 1, which float16 can hold."""
    return _convolution_operands(problem) if problem.op.direction else _product_operands(problem)


def results(problem: Problem, arrays: list[Array]) -> list[Array]:
    """Return the one true result for these inputs."""
    form, (spec,) = standard_epilogue(problem), problem.outputs
    assert form is not None
    total = _convolution(problem, arrays[:2]) if problem.op.direction else _product(problem.core, arrays[:2])
    if form.bias:
        by_axis = [size if axis == len(spec.shape) - 1 else 1 for axis, size in enumerate(spec.shape)]
        total += arrays[2].ravel() if problem.op.direction else np.resize(arrays[2], by_axis).transpose(spec.order)
    if form.residual:
        total += np.resize(arrays[-1], total.shape)
    return [np.maximum(total, 0, out=total) if form.relu else total]


def _convolution_operands(problem: Problem) -> list[Array]:
    op, inputs = problem.core
    assert isinstance(op, Convolve)
    _, w, y = op.shapes(*inputs)
    terms = math.prod(w[1:]) if batched(problem)[-1] else y[0] ** 2 * math.prod(y[2:])
    random, arrays = np.random.default_rng(0), []
    for position, spec in enumerate(_few(problem).inputs):
        values = random.standard_normal(min(spec.size, DISTINCT_VALUES[position]), np.float32)
        values = (values * (terms**-0.25 if position < 2 else 1)).astype(spec.dtype)
        arrays.append(np.resize(values, [spec.shape[axis] for axis in channels_last(len(spec.shape))]))
    return arrays


def _windows(padded: Array, kernel: Shape, stride: Shape, dilation: Shape) -> Array:
    """Return a view of (sample, *spatial, group, channel) as (group, sample, *output cell, *tap, channel)."""
    rank = len(kernel)
    spans = [(taps - 1) * gap + 1 for taps, gap in zip(kernel, dilation, strict=True)]
    windows = sliding_window_view(padded, spans, tuple(range(1, rank + 1)), writeable=True)
    windows = windows[:, *(np.s_[::step] for step in stride), :, :, *(np.s_[::gap] for gap in dilation)]
    return np.moveaxis(windows, (rank + 1, rank + 2), (0, -1))


def _convolution(problem: Problem, arrays: list[Array]) -> Array:
    op, (spec,) = problem.core.op, _few(problem).outputs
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
    return output


def _product_operands(problem: Problem) -> list[Array]:
    strides = [stride for spec in problem.inputs[:2] for stride in spec.strides if stride]
    period = next((n for n in PRODUCT_PERIODS if all(stride % n for stride in strides)), PRODUCT_PERIODS[0])
    inner, random = problem.inputs[0].shape[-1], np.random.default_rng(0)
    scale = (inner * max(inner / period, 1)) ** -0.25  # Terms that repeat add up in step.
    values = [random.standard_normal(period) * (scale if n < 2 else 1) for n in range(len(problem.inputs))]
    return [each.astype(spec.dtype) for each, spec in zip(values, problem.inputs, strict=True)]


def _product(problem: Problem, arrays: list[Array]) -> Array:
    """Return the result with its axes in the order of memory.

    An element depends only on where in their periods its row and its column start, so it is looked up in a table.
    """
    (a, b), (y,), period = problem.inputs, problem.outputs, len(arrays[0])
    starts, steps = np.arange(period)[:, None], np.arange(min(a.shape[-1], period))
    repeats = np.bincount(np.arange(a.shape[-1]) % period)
    rows = arrays[0].astype(FLOAT64)[(starts + steps * a.strides[-1]) % period]
    columns = arrays[1].astype(FLOAT64)[(starts + steps * b.strides[-2]) % period]
    table = ((rows * repeats) @ columns.T).astype(widened(y.dtype))

    def phases(strides: tuple[int, ...]) -> Array:
        axes = zip(np.indices(y.shape, sparse=True), strides, strict=True)
        offsets = sum((index * stride for index, stride in axes if stride), np.zeros((1,) * len(strides), int))
        return np.asarray(offsets % period).transpose(y.order)

    found = table[phases((*a.strides[:-1], 0)), phases((*b.strides[:-2], 0, b.strides[-1]))]
    return np.array(np.broadcast_to(found, [y.shape[axis] for axis in y.order]), order="C")
