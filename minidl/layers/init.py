"""Initialisers: functions from a shape and a NumPy generator to a Variable's initial values."""

import functools
import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from minidl.core import random
from minidl.core.tensor import Variable
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.support.arguments import one_of, real
from minidl.support.cores import usable_cores
from minidl.support.errors import ArgumentError, ShapeError
from minidl.support.forks import in_forked_child

__all__ = [
    "constant",
    "fan_in_uniform",
    "fill",
    "he_normal",
    "he_uniform",
    "normal",
    "ones",
    "orthogonal",
    "uniform",
    "xavier_normal",
    "xavier_uniform",
    "zeros",
]

Initialiser = Callable[[Shape, np.random.Generator], Array]

BLOCK = 2**17  # A larger weight is drawn in blocks of this size, side by side.


@functools.cache
def _threads() -> ThreadPoolExecutor:
    """Return the threads that draw blocks. They are kept, as to start them can take longer than to draw a weight."""
    return ThreadPoolExecutor(usable_cores(), "minidl-initialiser")


in_forked_child(_threads.cache_clear)


def normal_in_blocks(shape: Shape, generator: np.random.Generator, std: float) -> Array:
    """Return normal values in float32. Each block has a generator of its own, so the number of cores changes none."""

    def draw(own: np.random.Generator, block: Array) -> None:
        own.standard_normal(out=block, dtype=np.float32)
        block *= std

    values = np.empty(math.prod(shape), np.float32)
    if values.size <= BLOCK:
        draw(generator, values)
    else:
        blocks = np.split(values, range(BLOCK, values.size, BLOCK))
        generators = map(np.random.default_rng, generator.integers(2**63, size=len(blocks)))
        list(_threads().map(draw, generators, blocks))
    return values.reshape(shape)


def drawn(initialiser: Initialiser, shape: Shape) -> Array:
    try:
        values = initialiser(shape, random.initialisation_generator())
    except (TypeError, ArgumentError) as error:
        raise ArgumentError(
            f"an initialiser is a function of a shape and a generator, such as init.zeros or init.he_normal(), "
            f"but got {initialiser!r}: {error}"
        ) from error
    if np.shape(values) != shape:
        raise ShapeError(f"the initialiser of a parameter of shape {shape} gave shape {np.shape(values)}.")
    return values


def fill(variable: Variable, initialiser: Initialiser) -> None:
    """Give a Variable new initial values, as in `init.fill(dense.weight, init.orthogonal())`."""
    if not isinstance(variable, Variable):
        raise ArgumentError(f"fill takes a Variable, such as layer.weight, but got {type(variable).__name__}.")
    variable.assign(drawn(initialiser, variable.shape))


def zeros(shape: Shape, generator: np.random.Generator) -> Array:
    """All 0. Like `ones`, it is an initialiser itself; the others make one."""
    return np.zeros(shape, np.float32)


def ones(shape: Shape, generator: np.random.Generator) -> Array:
    """All 1."""
    return np.ones(shape, np.float32)


def fan_in_uniform(fan_in: int) -> Initialiser:
    """Uniform within ±1 / sqrt(fan_in), as PyTorch starts its dense and convolution weights."""
    bound = 1 / math.sqrt(max(real("fan_in", fan_in), 1))
    return lambda shape, generator: generator.random(shape, np.float32) * (2 * bound) - bound


def constant(value: float) -> Initialiser:
    """One value everywhere."""
    value = real("value", value, least=-math.inf)
    return lambda shape, generator: np.full(shape, value)


def uniform(low: float = 0.0, high: float = 1.0) -> Initialiser:
    """Uniform between two bounds."""
    low, high = real("low", low, least=-math.inf), real("high", high, least=low)
    return lambda shape, generator: generator.uniform(low, high, shape)


def normal(mean: float = 0.0, std: float = 1.0) -> Initialiser:
    """Normal, with a mean and a standard deviation."""
    mean, std = real("mean", mean, least=-math.inf), real("std", std)
    return lambda shape, generator: generator.normal(mean, std, shape)


def _fans(shape: Shape) -> dict[str, float]:
    if len(shape) < 2:
        raise ShapeError(f"this initialiser is for weights of shape (outputs, inputs, ...), but got shape {shape}.")
    fan_in, fan_out = (max(size * math.prod(shape[2:]), 1) for size in (shape[1], shape[0]))
    return {"fan_in": fan_in, "fan_out": fan_out, "mean": (fan_in + fan_out) / 2}


def _scaled(unit: Initialiser, gain: float, fan: str) -> Initialiser:
    return lambda shape, generator: unit(shape, generator) * (gain / math.sqrt(_fans(shape)[fan]))


def _he(unit: Initialiser, negative_slope: float, mode: str) -> Initialiser:
    gain = math.sqrt(2 / (1 + real("negative_slope", negative_slope) ** 2))
    return _scaled(unit, gain, one_of("mode", mode, ("fan_in", "fan_out")))


_UNIT_UNIFORM = uniform(-math.sqrt(3), math.sqrt(3))


def xavier_uniform(gain: float = 1.0) -> Initialiser:
    """Glorot's: uniform, with a variance of `gain² × 2 / (fan_in + fan_out)`."""
    return _scaled(_UNIT_UNIFORM, real("gain", gain), "mean")


def xavier_normal(gain: float = 1.0) -> Initialiser:
    """Normal, with the variance of `xavier_uniform`."""
    return _scaled(normal(), real("gain", gain), "mean")


def he_uniform(negative_slope: float = 0.0, mode: str = "fan_in") -> Initialiser:
    """Kaiming's, for a (leaky) ReLU: uniform, with a variance of `2 / (1 + negative_slope²)` over a fan."""
    return _he(_UNIT_UNIFORM, negative_slope, mode)


def he_normal(negative_slope: float = 0.0, mode: str = "fan_in") -> Initialiser:
    """Normal, with the variance of `he_uniform`. `mode` is "fan_in" or "fan_out"."""
    return _he(normal(), negative_slope, mode)


def orthogonal(gain: float = 1.0) -> Initialiser:
    """`gain` times a random (outputs, the rest) matrix whose rows, or columns if they are fewer, are orthonormal."""
    gain = real("gain", gain)

    def initialiser(shape: Shape, generator: np.random.Generator) -> Array:
        columns, rows = int(_fans(shape)["fan_in"]), shape[0]
        q, r = np.linalg.qr(generator.standard_normal((max(rows, columns), min(rows, columns))))
        q *= gain * np.sign(np.diag(r))  # the signs that QR happens to give are not evenly spread
        return np.reshape(q.T if rows < columns else q, shape)

    return initialiser
