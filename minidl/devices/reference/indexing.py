"""Gathering, scattering, sorting, running totals and resampling in NumPy."""

import numpy as np

from minidl.ir import expr
from minidl.ir.dtypes import FLOAT64, FLOATS, Array
from minidl.ops.cumulative import Cumulative
from minidl.ops.gathering import Gather, Scatter
from minidl.ops.resampling import Resample, band_of
from minidl.ops.sorting import Argsort


def gather(op: Gather, x: Array, *arrays: Array) -> None:
    places: list[Array] = list(np.indices(x.shape, sparse=True))
    for axis, index in zip(op.axes, arrays[:-1], strict=True):
        places[axis] = index.clip(0, x.shape[axis] - 1)
    arrays[-1][...] = x[tuple(places)]


def scatter(op: Scatter, x: Array, rows: Array, keys: Array, out: Array) -> None:
    totals = np.broadcast_to(x, out.shape).astype(FLOAT64 if x.dtype in FLOATS else x.dtype)
    keys = np.broadcast_to(keys[..., 0], rows.shape[:2])
    kept = np.nonzero((keys >= 0) & (keys < op.count))
    _ufunc(op.combine).at(totals, (kept[0], keys[kept]), rows[kept].astype(totals.dtype))
    out[...] = totals


def argsort(op: Argsort, x: Array, out: Array) -> None:
    ranks = np.unique(x, return_inverse=True)[1].reshape(x.shape)
    out[...] = np.argsort(-ranks if op.descending else ranks, 1, kind="stable")[:, : op.count]


def cumulative(op: Cumulative, x: Array, out: Array) -> None:
    out[...] = _ufunc(op.combine).accumulate(x, 1, FLOAT64 if x.dtype in FLOATS else x.dtype)


def _ufunc(name: str) -> np.ufunc:
    function = expr.PRIMITIVES[name].numpy
    assert isinstance(function, np.ufunc)
    return function


def resample(op: Resample, x: Array, weights: Array, out: Array) -> None:
    first, spread = band_of(op.stencil).first(np.arange(len(weights))), (-1,) + (1,) * (x.ndim - op.axis - 1)
    out[...] = 0
    for tap, column in enumerate(weights.T):
        weight = column.reshape(spread)
        out += np.where(weight != 0, weight * x.take(first + tap, op.axis, mode="clip"), 0)
