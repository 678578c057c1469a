"""Tensors that hold given values but lie awkwardly in memory."""

import random

import numpy as np

from minidl import ops
from minidl.ir.spec import Spec


def by_rows_and_by_columns(shape, dtype):
    """Return the two dense specs of a stack of matrices."""
    *stack, rows, columns = range(len(shape))
    return Spec(shape, dtype), Spec.dense(shape, dtype, (*stack, columns, rows))


def hidden_in_a_base(array, seed):
    """Return a larger array, and the function that views a tensor of it as one with the values of `array`.

    The view's axes are permuted, and each may be offset, stepped or reversed. One that repeats a value is broadcast.
    """
    rng, rank = random.Random(seed), array.ndim
    repeated = [size > 1 and stride == 0 for size, stride in zip(array.shape, array.strides, strict=True)]
    core = array[(*(slice(1) if repeats else slice(None) for repeats in repeated), ...)]
    index, sizes = [], []
    for size in core.shape:
        start, step = rng.choice([(0, 1), (0, 1), (0, 1), (1, 1), (4, 1), (0, 2), (1, -1)])
        sizes.append(start + size * abs(step))
        index.append(slice(start, None, step) if step > 0 else slice(None, start - 1, step))
    base = np.full(sizes, np.nan if array.dtype.kind not in "iub" else 1, array.dtype)
    base[(*index, ...)] = core
    order = rng.sample(range(rank), rank)

    def view(tensor):
        return ops.broadcast_to(tensor.transpose(np.argsort(order).tolist())[tuple(index)], array.shape)

    return np.array(base.transpose(order), order="C"), view
