"""Bounds on the values of a tensor, which the host can know without reading the tensor's device."""

from __future__ import annotations

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from minidl.ir.dtypes import BOOL, FLOATS, Array, DType, widened

MOST_FLOATS_SCANNED = 2**16  # More are usually a batch of inputs, whose bounds nothing asks for.


class Bounds(NamedTuple):
    """No value is below `low` or above `high`. Any may be NaN."""

    low: float
    high: float

    def includes(self, number: float) -> bool:
        return self.low <= number <= self.high

    def cast(self, dtype: DType) -> Bounds:
        """Return the bounds of the values after a conversion to `dtype`."""
        if dtype == BOOL:
            return Bounds(0 if self.includes(0) else 1, 1)
        if dtype not in FLOATS and not all(map(of_dtype(dtype).includes, self)):
            return of_dtype(dtype)  # Some values may wrap round.
        with np.errstate(over="ignore"):
            return Bounds(*(np.array(end).astype(dtype).item() for end in self))


UNBOUNDED = Bounds(-math.inf, math.inf)


def of_dtype(dtype: DType) -> Bounds:
    """Return the bounds of all that a type can hold."""
    if dtype in FLOATS:
        return UNBOUNDED
    return Bounds(0, 1) if dtype == BOOL else Bounds(np.iinfo(dtype).min, np.iinfo(dtype).max)


def of_array(array: Array) -> Bounds:
    """Return an array's least and largest values."""
    if not array.size:
        return of_dtype(array.dtype)
    array = array.astype(widened(array.dtype), copy=False)  # The 16-bit types compare slowly, and one warns of NaN.
    low, high = array.min().item(), array.max().item()
    return Bounds(low, high) if low <= high else UNBOUNDED


def worth_noting(array: Array) -> Bounds | None:
    """Return the bounds of an array that may hold labels or a loss's weights, and None for any other."""
    if array.dtype.kind == "i" or array.size <= MOST_FLOATS_SCANNED:
        return of_array(array)
    return None


def hull(parts: Iterable[Bounds | None]) -> Bounds | None:
    """Return the bounds of several tensors together, or None if those of one are unknown."""
    lows, highs = [], []
    for part in parts:
        if part is None:
            return None
        lows.append(part.low)
        highs.append(part.high)
    return Bounds(min(lows), max(highs)) if lows else None
