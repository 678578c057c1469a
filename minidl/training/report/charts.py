"""The geometry of a report's charts. Positions are fractions of the plot, from its lower left corner."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minidl.ir.dtypes import Array

MOST_POINTS = 1000  # A scatter plot of more samples shows an evenly spaced selection.

Ticks = list[tuple[float, str]]


class Chart(NamedTuple):
    points: list[tuple[float, float, str]]  # Each has a text, which is shown when the pointer rests on it.
    across: Ticks
    up: Ticks


def _round_numbers(low: float, high: float, least_step: float) -> list[float]:
    """Return about five evenly spaced round numbers that span the range."""
    rough = max((high - low) / 4, least_step)
    step = min(size for n in (1, 2, 5, 10) if (size := n * 10 ** math.floor(math.log10(rough))) >= rough)
    last = math.ceil(high / step)
    return [n * step for n in range(min(math.floor(low / step), last - 1), last + 1)]


def _axis(values: Sequence[float], unit: str = "") -> tuple[list[float], Ticks]:
    """Return the values' positions along an axis, and its ticks."""
    ticks = _round_numbers(min(values), max(values), max(map(abs, values)) / 100 or 1)
    positions = [(value - ticks[0]) / (ticks[-1] - ticks[0]) for value in values]
    return positions, [(n / (len(ticks) - 1), _written(tick) + unit) for n, tick in enumerate(ticks)]


def _written(value: float) -> str:
    return f"{value:,.0f}" if 1e3 <= abs(value) < 1e7 else f"{value:.4g}"


def curve(values: Sequence[float], unit: str = "") -> Chart:
    """Return a chart with a value for each epoch."""
    (heights, up), span = _axis(values, unit), max(len(values) - 1, 1)
    epochs = sorted({1, *_round_numbers(1, len(values), 1)})
    points = [(n / span, heights[n], f"epoch {n + 1}: {_written(value)}{unit}") for n, value in enumerate(values)]
    return Chart(points, [((tick - 1) / span, str(int(tick))) for tick in epochs if 1 <= tick <= len(values)], up)


def scatter(true: Array, predicted: Array) -> Chart:
    """Return a chart of predictions against labels. Its axes are alike, so that a right one lies on the diagonal."""
    pairs = np.stack([true, predicted], 1)[:: math.ceil(len(true) / MOST_POINTS)]
    positions, ticks = _axis(pairs.reshape(-1).tolist())
    texts = [f"{_written(label)}, taken for {_written(taken)}" for label, taken in pairs.tolist()]
    return Chart(list(zip(positions[::2], positions[1::2], texts, strict=True)), ticks, ticks)
