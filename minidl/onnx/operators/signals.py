"""Fourier transforms, as products in float64. A last axis of size 2 holds the real and imaginary parts."""

import functools
from typing import Any

import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.ir.dtypes import FLOAT64, Array
from minidl.onnx.operators.table import operator, unrolled
from minidl.support.arguments import axis_number, integer

LONGEST = 4096


@functools.lru_cache(2)
def _fourier_matrix(length: int, parts: int, inverse: bool, onesided: bool) -> Array:
    """Return the matrix from (inputs, parts) to (outputs, parts), with each pair of axes joined."""
    steps = np.arange(length)
    bins = steps[: length // 2 + 1] if onesided else steps
    turns = np.exp((2j if inverse else -2j) * np.pi / length * steps)[np.outer(steps, bins) % length]
    if inverse:
        turns = turns.T / length
    if inverse and onesided:  # A bin stands for its mirror image too, and the result is real.
        turns = turns * np.where(2 * bins % length, 2, 1)[:, None]
    rows = np.stack([turns, 1j * turns][:parts], 1).reshape(parts * len(turns), -1)
    return np.stack([rows.real, rows.imag][: 2 - (inverse and onesided)], -1).reshape(len(rows), -1)


def _transformed(x: Tensor, length: int, inverse: bool, onesided: bool) -> Tensor:
    """Return the transform of (..., values, parts). The values are cut or padded to fit `length`."""
    *batch, count, parts = x.shape
    length = unrolled(integer("a transform's length", length), "values in a transform", LONGEST)
    matrix, out_parts = _fourier_matrix(length, parts, inverse, onesided), 2 - (inverse and onesided)
    used = min(count * parts, len(matrix))
    y = x.reshape(*batch, count * parts)[..., :used].astype(FLOAT64) @ matrix[:used]
    return y.reshape(*batch, matrix.shape[1] // out_parts, out_parts).astype(x.dtype)


@operator("DFT")
def _fourier(x: Tensor, *, dft_length: Any = None, axis: Any = -2, inverse: int, onesided: int) -> Tensor:
    axis = axis_number(np.reshape(axis, ()).item(), x.ndim)
    usual = 2 * (x.shape[axis] - 1) if inverse and onesided else x.shape[axis]
    length = usual if dft_length is None else np.reshape(dft_length, ()).item()
    return ops.moveaxis(_transformed(ops.moveaxis(x, axis, -2), length, bool(inverse), bool(onesided)), -2, axis)


@operator("STFT")
def _short_time_fourier(
    x: Tensor, window: Tensor | None = None, *, frame_step: Any, frame_length: Any = None, onesided: int
) -> Tensor:
    x = x if x.ndim == 3 else x[..., None]  # PyTorch leaves out the axis of the parts.
    length = np.reshape(frame_length, ()).item() if window is None else len(window)
    starts = ops.arange(0, x.shape[1] - length + 1, np.reshape(frame_step, ()).item(), like=x)
    frames = ops.take(x, starts[:, None] + ops.arange(length, like=x), 1)
    return _transformed(frames if window is None else frames * window[:, None], length, False, bool(onesided))
