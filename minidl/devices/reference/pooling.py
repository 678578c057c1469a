"""Pooling in NumPy."""

import functools

import numpy as np

from minidl.devices.reference.taps import Tap, taps
from minidl.ir.dtypes import Array
from minidl.ops.pooling import AtWinners, AveragePool, AveragePoolBackward, MaxPool, MaxPoolBackward, Pool


def _taps(op: Pool, x: Array, y: Array) -> list[Tap]:
    return taps(x.shape[2:], y.shape[2:], op.window.kernel, op.window.stride, op.window.padding, (1,) * op.window.rank)


def max_pool(op: MaxPool, x: Array, y: Array, winner: Array) -> None:
    y[...], winner[...] = -np.inf, 0
    for tap in reversed(_taps(op, x, y)):  # The first of equal cells is then the last to claim the window.
        cells, best, claimed = x[..., *tap.input], y[..., *tap.output], winner[..., *tap.output]
        number = winner.dtype.type(np.ravel_multi_index(tap.cell, op.window.kernel))
        claimed += ((cells >= best) | np.isnan(cells)) * (number - claimed)
        np.maximum(best, cells, out=best)


def max_pool_backward(op: MaxPoolBackward, dy: Array, winner: Array, dx: Array) -> None:
    dx[...] = 0
    for tap in _taps(op, dx, dy):
        won = winner[..., *tap.output] == np.ravel_multi_index(tap.cell, op.window.kernel)
        dx[..., *tap.input] += np.where(won, dy[..., *tap.output], 0)


def at_winners(op: AtWinners, x: Array, winner: Array, y: Array) -> None:
    y[...] = 0
    for tap in _taps(op, x, y):
        won = winner[..., *tap.output] == np.ravel_multi_index(tap.cell, op.window.kernel)
        np.copyto(y[..., *tap.output], x[..., *tap.input], where=won)


def _divisors(op: AveragePool | AveragePoolBackward, x: Array, y: Array) -> Array:
    counts = []
    for size, outputs, kernel, stride, pad in zip(x.shape[2:], y.shape[2:], *op.window[:3], strict=True):
        starts, margin = np.arange(outputs) * stride - pad, pad if op.count_include_pad else 0
        counts.append(np.minimum(starts + kernel, size + margin) - np.maximum(starts, -margin))
    return np.asarray(functools.reduce(np.multiply.outer, counts), x.dtype)


def average_pool(op: AveragePool, x: Array, y: Array) -> None:
    y[...] = 0
    for tap in _taps(op, x, y):
        y[..., *tap.output] += x[..., *tap.input]
    y /= _divisors(op, x, y)


def average_pool_backward(op: AveragePoolBackward, dy: Array, dx: Array) -> None:
    dx[...] = 0
    shares = dy / _divisors(op, dx, dy)
    for tap in _taps(op, dx, dy):
        dx[..., *tap.input] += shares[..., *tap.output]
