"""Initialisers: functions from a shape and a NumPy generator to a Variable's first values."""

import math
from collections.abc import Callable

import numpy as np

from minidl.core.spec import Array, Shape

__all__ = ["fan_in_uniform", "ones", "zeros"]

Initialiser = Callable[[Shape, np.random.Generator], Array]


def zeros(shape: Shape, generator: np.random.Generator) -> Array:
    return np.zeros(shape, np.float32)


def ones(shape: Shape, generator: np.random.Generator) -> Array:
    return np.ones(shape, np.float32)


def fan_in_uniform(fan_in: int) -> Initialiser:
    """Uniform within ±1 / sqrt(fan_in), as PyTorch starts its dense and convolution weights."""
    bound = 1 / math.sqrt(max(fan_in, 1))
    return lambda shape, generator: generator.random(shape, np.float32) * (2 * bound) - bound
