"""Two convolution solvers in NumPy: a fast one with a large workspace, and a slow one with none."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from minidl.devices.reference.solver import NumpySolver
from minidl.devices.reference.taps import Tap, taps
from minidl.ir.dtypes import Array, widened
from minidl.ir.operation import Operation, Problem
from minidl.ops.convolution import ConvBackwardData, ConvForward, Convolve
from minidl.tuning.solver import Candidate, Context


def _grouped(op: Operation, inputs: Sequence[Array], output: Array) -> tuple[Array, Array, Array, list[Tap]]:
    """Return views of the input, the filter and the output, and then the taps.

    The filter's axes are (group, output, *spatial, channel), and the others' (group, sample, *spatial, channel).
    """
    assert isinstance(op, Convolve)
    stride, _, dilation, groups = op.geometry
    x, w, y = (np.moveaxis(array, 1, -1) for array in op.roles(inputs, output))
    cells = taps(x.shape[1:-1], y.shape[1:-1], w.shape[1:-1], stride, op.geometry.before, dilation)
    x, y = (np.moveaxis(array.reshape(*array.shape[:-1], groups, -1), -2, 0) for array in (x, y))
    return x, w.reshape(groups, -1, *w.shape[1:]), y, cells


class Im2col(NumpySolver):
    """Lays every window out as a row in the workspace, so that the convolution is one matrix product a group."""

    ops = (Convolve,)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        assert isinstance(problem.op, Convolve)
        x, w, y = problem.op.shapes(*problem.inputs)
        yield Candidate("im2col", math.prod((*x[:2], *w[2:], *y[2:])) * widened(problem.inputs[0].dtype).itemsize)

    def run(self, op: Operation, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array) -> None:
        x, w, y, cells = _grouped(op, inputs, outputs[0])
        windows = workspace.view(x.dtype).reshape(*y.shape[:-1], *w.shape[2:])
        filters, results = w.reshape(*w.shape[:2], -1), y.reshape(len(y), -1, y.shape[-1])
        rows = windows.reshape(len(y), -1, filters.shape[-1])
        if isinstance(op, ConvBackwardData):
            np.matmul(results, filters, out=rows)
            x[...] = 0
            for tap in cells:
                x[:, :, *tap.input] += windows[:, :, *tap.output, *tap.cell]
            return
        windows[...] = 0
        for tap in cells:
            windows[:, :, *tap.output, *tap.cell] = x[:, :, *tap.input]
        if isinstance(op, ConvForward):
            np.matmul(rows, filters.mT, out=results)
        else:
            np.matmul(results.mT, rows, out=filters)


class TapByTap(NumpySolver):
    """Adds up one small product for each sample and kernel cell.

    It declares no workspace: all it holds besides its operands is NumPy's temporary for one such product.
    """

    ops = (Convolve,)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("tap_by_tap")

    def run(self, op: Operation, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array) -> None:
        x, w, y, cells = _grouped(op, inputs, outputs[0])
        leading = tuple(range(1, x.ndim - 3))  # A product is a stack over the groups and all spatial axes but the last.
        outputs[0][...] = 0
        for sample in range(x.shape[1]):
            for tap in cells:
                image, result = x[:, sample][:, *tap.input], y[:, sample][:, *tap.output]
                weights = np.expand_dims(w[:, :, *tap.cell], leading)
                if isinstance(op, ConvForward):
                    result += image @ weights.mT
                elif isinstance(op, ConvBackwardData):
                    image += result @ weights
                else:
                    weights += (result.mT @ image).sum(leading, keepdims=True)
