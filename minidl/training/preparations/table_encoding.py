"""From one number for each of a table's features to what a network can learn from. It is fitted on training rows."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
import numpy as np

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.data.table.rows import UNKNOWN
from minidl.ir.dtypes import FLOAT32, FLOAT64, INT64, Array
from minidl.layers import Layer
from minidl.training.preparations.base import Floats

PERIODS = (365.2425, 7.0, 1.0)  # A date also counts by its place in the year, the week and the day.
FEW_CATEGORIES, FEWEST_ROWS = 32, 3  # Of more categories than the first, those with fewer rows get no input.
SOFT_LIMIT = 4.0  # In deviations from the mean.
RAMPS_NORM = 2.4  # A number's ramps are scaled so that this is the distance from its lowest value to its highest.


class Scale(msgspec.Struct, frozen=True, omit_defaults=True):
    """How a number is spread over the training rows or, with a `period`, how its place in that period is."""

    mean: float
    std: float
    period: float = 0.0
    knots: Floats = ()  # Between each two of these, a ramp rises from 0 to 1.
    levels: Floats = ()  # These are the ramps' means.

    def __post_init__(self) -> None:
        if not self.std > 0 or len(self.levels) != max(len(self.knots) - 1, 0):
            raise ValueError("a scale needs a deviation above 0, and a level for each ramp")


class Feature(msgspec.Struct, frozen=True, omit_defaults=True):
    """What the training rows showed of one column."""

    name: str
    role: str
    missing: float = 0.0  # This is the share of rows with a gap.
    scales: tuple[Scale, ...] = ()
    range: tuple[float, float] | None = None
    categories: tuple[str, ...] = ()  # Each of these has an input.
    codes: tuple[int, ...] = ()  # These are the training file's, so that a data set's arrays can be given to the model.
    shares: Floats = ()  # These are the categories' shares of the rows.

    def __post_init__(self) -> None:
        if not len(self.shares) == len(self.codes) == len(self.categories):
            raise ValueError("a feature needs a code and a share for each category")

    @property
    def vocabulary(self) -> dict[str, int]:
        return dict(zip(self.categories, self.codes, strict=True))

    def is_far_from(self, values: Array) -> Array:
        """Return which values lie half the training range outside it or, as in another unit, ten times too low."""
        if self.range is None:  # The first release kept only a mean and a deviation.
            far = [np.abs(values - scale.mean) > 10 * scale.std for scale in self.scales]
            return np.asarray(far[0]) if far else np.zeros(len(values), bool)
        (low, high), values = self.range, values.astype(FLOAT64)
        margin, is_never_near_zero = (high - low) / 2, self.role == "number" and low > high / 1000
        too_low = max(low - margin, low / 10) if is_never_near_zero else low - margin
        return np.asarray((values < too_low) | (values > high + margin))


def fitted_number(name: str, role: str, values: Array, ramps: int) -> Feature:
    """Return the feature for a column of numbers, booleans or dates, with up to `ramps` ramps."""
    present = values[~np.isnan(values)]
    if not len(present):
        return Feature(name, role, 1.0)
    scales = [_scale(present, 0.0, ramps)]
    for period in PERIODS if role == "date" else ():
        if np.ptp(present) > period and np.ptp(phases := _phases(present, np.float32(period))) > 0:
            scales.append(_scale(phases, period, min(ramps, 12)))
    extremes = (0.0, 1.0) if role == "boolean" else (float(present.min()), float(present.max()))
    return Feature(name, role, 1 - len(present) / len(values), tuple(scales), extremes)


def _phases(values: Any, periods: Any) -> Any:
    """Return each value's place in its period. The shift keeps midnight clear of the jump from 1 to 0."""
    turns = (values + 0.01) / periods
    return turns - (ops.floor if isinstance(turns, Tensor) else np.floor)(turns)


def _scale(values: Array, period: float, ramps: int) -> Scale:
    mean, std = float(values.mean(dtype=FLOAT64)), float(np.float32(values.std(dtype=FLOAT64))) or 1.0
    distinct, counts = np.unique(values, return_counts=True)
    if not ramps or len(distinct) < 3:
        return Scale(mean, std, period)
    # The knots are quantiles, but a value that most rows share, such as 0, may not use them all up.
    weights = np.cumsum(np.minimum(counts, np.sort(counts)[-min(4, len(counts))]))
    knots = np.unique(distinct[np.searchsorted(weights, np.linspace(0, weights[-1], ramps + 1))]).astype(FLOAT64)
    levels = [np.average(np.interp(distinct, pair, (0, 1)), weights=counts) for pair in itertools.pairwise(knots)]
    return Scale(mean, std, period, tuple(knots.tolist()), tuple(np.round(levels, 4).tolist()))


def fitted_category(name: str, codes: Array, categories: Sequence[str], most: int) -> Feature:
    """Return the feature for a column of positions in `categories`. Only the `most` commonest get an input."""
    present = codes[~np.isnan(codes)].astype(INT64)
    counts = np.bincount(present, minlength=len(categories))
    fewest = min(FEWEST_ROWS, counts.max()) if np.count_nonzero(counts) > FEW_CATEGORIES else 1
    kept = np.sort(np.argsort(-counts, kind="stable")[: min(most, np.count_nonzero(counts >= fewest))])
    return Feature(
        name,
        "category",
        1 - len(present) / len(codes),
        categories=tuple(categories[n] for n in kept),
        codes=tuple(kept.tolist()),
        shares=tuple((counts[kept] / len(codes)).tolist()),
    )


class Encoder(Layer):
    """Turns (rows, features) into inputs whose mean over the training rows is about 0.

    In order, these are each number standardised, its ramps, a flag for each column that had gaps, and one for each
    category. A gap, or an unknown category, is 0 in all of its column's other inputs: the model sees the average.
    `groups` numbers the inputs by what they come from. If it is `bounded`, far values level off.
    """

    def __init__(self, features: Sequence[Feature], bounded: bool) -> None:
        super().__init__()
        # An input is listed as its group, the column that it is computed from, and the constants that it needs.
        numbers, ramps, flags, categories = (list[Floats]() for _ in range(4))
        group = 0
        for column, feature in enumerate(features):
            flags += [(group, column, feature.missing)] * (feature.missing > 0)
            categories += [
                (group, column, code, share) for code, share in zip(feature.codes, feature.shares, strict=True)
            ]
            for offset, scale in enumerate(feature.scales):
                height = RAMPS_NORM / math.sqrt(len(scale.levels) or 1)
                for (start, end), level in zip(itertools.pairwise(scale.knots), scale.levels, strict=True):
                    ramps.append((group + offset, len(numbers), start, end - start, level, height))
                numbers.append((group + offset, column, scale.period, scale.mean, scale.std))
            group += max(len(feature.scales), 1)
        parts = (numbers, ramps, flags, categories)
        self.groups = np.array([each[0] for part in parts for each in part], INT64)
        self._numbers, self._ramps, self._flags, self._categories = map(_Part.of, parts)
        self._bounded = bounded

    def forward(self, x: Tensor) -> Tensor:
        inputs = []
        if self._numbers:
            values, (period, mean, std) = ops.take(x, self._numbers.sources, 1), self._numbers.constants
            if period.any():
                values = ops.where(period > 0, _phases(values, np.where(period > 0, period, 1)), values)
            standard = (values - mean) / std
            if self._bounded:
                standard = ops.clip(standard, -1000, 1000)
                standard = standard / ops.sqrt(1 + ops.square(standard / SOFT_LIMIT))
            inputs.append(ops.where(values == values, standard, 0))
        if self._ramps:
            values, (start, length, level, height) = ops.take(values, self._ramps.sources, 1), self._ramps.constants
            inputs.append(ops.where(values == values, (ops.clip((values - start) / length, 0, 1) - level) * height, 0))
        if self._flags:
            values, (share,) = ops.take(x, self._flags.sources, 1), self._flags.constants
            inputs.append(ops.where(values == values, -share, 1 - share))
        if self._categories:
            codes, (code, share) = ops.take(x, self._categories.sources, 1), self._categories.constants
            inputs.append(ops.where(codes > UNKNOWN, (codes == code).astype(FLOAT32) - share, 0))
        return ops.concatenate(inputs, 1)


class _Part(NamedTuple):
    """Inputs of one kind: the column that each is computed from, and a row of each constant that they need."""

    sources: Array
    constants: Array

    @classmethod
    def of(cls, inputs: Sequence[tuple[float, ...]]) -> "_Part | None":
        if not inputs:
            return None
        _, sources, *constants = zip(*inputs, strict=True)
        return cls(np.array(sources, INT64), np.array(constants, FLOAT32))
