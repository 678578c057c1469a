"""Taking, sorting and resampling in NumPy."""

import numpy as np

from minidl.ir.dtypes import Array
from minidl.ops.indexing import MergeRuns, Take
from minidl.ops.resampling import Resample, band_of


def take(op: Take, x: Array, indices: Array, out: Array) -> None:
    out[...] = x.take(indices, op.axis, mode="clip")


def merge_runs(op: MergeRuns, keys: Array, order: Array, out: Array) -> None:
    _, ranks = np.unique(np.take_along_axis(keys, order, 1), return_inverse=True)
    ranks = ranks.reshape(order.shape) * (-1 if op.descending else 1)
    runs = np.broadcast_to(np.arange(order.shape[1]) // (2 * op.width), order.shape)
    out[...] = np.take_along_axis(order, np.lexsort((ranks, runs)), 1)


def resample(op: Resample, x: Array, weights: Array, out: Array) -> None:
    first, spread = band_of(op.stencil).first(np.arange(len(weights))), (-1,) + (1,) * (x.ndim - op.axis - 1)
    out[...] = 0
    for tap, column in enumerate(weights.T):
        weight = column.reshape(spread)
        out += np.where(weight != 0, weight * x.take(first + tap, op.axis, mode="clip"), 0)
