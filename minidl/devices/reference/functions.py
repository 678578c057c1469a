"""One NumPy function for each op but convolution."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minidl.core.elementwise import Elementwise
from minidl.core.fill import Arange, Fill
from minidl.core.movement import Concatenate, Reshape, Unslice
from minidl.core.reductions import Moments, Reduce
from minidl.devices.reference import indexing, pooling
from minidl.devices.reference.solver import NumpySolver
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT64, FLOATS, Array
from minidl.ir.operation import Operation, Problem
from minidl.ops.cumulative import Cumulative
from minidl.ops.gathering import Gather, Scatter
from minidl.ops.pooling import AtWinners, AveragePool, AveragePoolBackward, MaxPool, MaxPoolBackward
from minidl.ops.products import Matmul
from minidl.ops.random import Uniform
from minidl.ops.resampling import Resample
from minidl.ops.sorting import Argsort
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context


@functools.singledispatch
def run(op: Operation, *arrays: Array) -> None:
    """Compute an op. The arrays are its inputs and then its outputs."""
    raise NotImplementedError


@functools.lru_cache(maxsize=4096)
def _operands_first(formula: expr.Expr) -> list[expr.Expr]:
    return list(expr.walk([formula]))


@run.register
def _elementwise(op: Elementwise, *arrays: Array) -> None:
    out = arrays[-1]
    values: dict[expr.Expr, Any] = {}
    for node in _operands_first(op.formula):
        operands = [values[operand] for operand in node.args]
        if node.op == "arg":
            values[node] = arrays[node.value]
        elif node.op == "const":
            values[node] = node.dtype.type(expr.constant_value(node))
        elif node.op == "cast":
            values[node] = operands[0].astype(node.value).astype(node.dtype, copy=False)
        elif node.op == "where":
            values[node] = np.where(*operands)
        elif node is op.formula:
            expr.PRIMITIVES[node.op].numpy(*operands, out=out)
            return
        else:
            values[node] = expr.PRIMITIVES[node.op].numpy(*operands)
    out[...] = values[op.formula]


@run.register
def _fill(op: Fill, out: Array) -> None:
    out[...] = expr.constant_value(op.constant)


@run.register
def _arange(op: Arange, out: Array) -> None:
    out[...] = np.arange(op.count)


@run.register
def _reduce(op: Reduce, x: Array, out: Array) -> None:
    if op.kind == "sum":  # NumPy adds rows one after another, which float32 does not survive for long
        out[...] = x.sum(op.axes, FLOAT64 if out.dtype in FLOATS else out.dtype, keepdims=True)
    else:
        out[...] = x.max(op.axes, keepdims=True) if op.kind == "max" else x.min(op.axes, keepdims=True)


@run.register
def _moments(op: Moments, x: Array, mean: Array, variance: Array) -> None:
    exact = x.mean(op.axes, FLOAT64, keepdims=True)
    mean[...] = exact
    deviations = x - mean
    variance[...] = (
        np.square(deviations, out=np.asarray(deviations)).mean(op.axes, FLOAT64, keepdims=True) - (exact - mean) ** 2
    )


@run.register
def _reshape(op: Reshape, x: Array, out: Array) -> None:
    out[...] = x.reshape(op.shape)


def _slices(ranges: Sequence[range]) -> tuple[slice, ...]:
    return tuple(slice(r.start, r.stop if r.stop >= 0 else None, r.step) for r in ranges)


@run.register
def _unslice(op: Unslice, x: Array, out: Array) -> None:
    out[...] = 0
    out[_slices(op.ranges)] = x


@run.register
def _concatenate(op: Concatenate, *arrays: Array) -> None:
    np.concatenate(arrays[:-1], op.axis, out=arrays[-1])


@run.register
def _matmul(op: Matmul, a: Array, b: Array, out: Array) -> None:
    np.matmul(a, b, out=out)


def philox(counter: Sequence[Any], key: int) -> list[Array]:
    """Philox-4x32-10, from Salmon et al., "Parallel Random Numbers: As Easy as 1, 2, 3" (2011)."""
    low = 2**32 - 1
    words: list[Array] = [np.asarray(word, np.uint64) for word in counter]
    a, b, c, d = words
    key0, key1 = key & low, key >> 32
    for _ in range(10):
        left, right = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (right >> 32) ^ b ^ key0, right & low, (left >> 32) ^ d ^ key1, left & low
        key0, key1 = (key0 + 0x9E3779B9) & low, (key1 + 0xBB67AE85) & low
    return [a, b, c, d]


@run.register
def _uniform(op: Uniform, seed: Array, draw: Array, out: Array) -> None:
    blocks = np.arange(ceil_div(out.size, 4), dtype=np.uint64)
    words = philox([blocks % 2**32, blocks >> 32, int(draw) % 2**32, int(draw) >> 32], int(seed))
    out[...] = (np.stack(words, axis=1).reshape(-1)[: out.size] >> 8).reshape(out.shape) * 2.0**-24


run.register(MaxPool, pooling.max_pool)
run.register(MaxPoolBackward, pooling.max_pool_backward)
run.register(AtWinners, pooling.at_winners)
run.register(AveragePool, pooling.average_pool)
run.register(AveragePoolBackward, pooling.average_pool_backward)
run.register(Gather, indexing.gather)
run.register(Scatter, indexing.scatter)
run.register(Argsort, indexing.argsort)
run.register(Cumulative, indexing.cumulative)
run.register(Resample, indexing.resample)


class NumpyFunctions(NumpySolver):
    ops = tuple(op for op in run.registry if op is not object)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("numpy")

    def run(self, op: Operation, inputs: Sequence[Array], outputs: Sequence[Array], workspace: Array) -> None:
        run(op, *inputs, *outputs)
