"""Finding the columns that number the rows. Where rows are sorted by their labels, such a column gives those away."""

from typing import Any

import numpy as np

from minidl.ir.dtypes import FLOAT64, Array

FEW = 20  # So few different values may be codes, and so few rows show no pattern.
SEARCHED_VALUES = 2**24  # Of a larger array, only the outer columns are searched, as counters are put there.
OUTER_COLUMNS = 8  # At least this many are searched on each side.


def numbers_the_rows(values: Array, is_first: bool) -> bool:
    """Return whether a column of whole numbers counts up, in any order or with restarts, as no measurement does."""
    distinct = np.unique(values[~np.isnan(values)])
    if len(distinct) < FEW:
        return False
    steps, gap = np.diff(values), np.median(np.diff(distinct))
    # A population also grows from row to row, but in long steps, and it does not come first.
    if len(distinct) >= 0.95 * len(values) and (gap == 1 or ((steps > 0).all() and (is_first or gap <= 10))):
        return True
    return len(distinct) >= len(values) / 4 and bool(np.mean(steps[steps != 0] == 1) >= 0.9)


def counters_in(inputs: Any) -> tuple[int, ...]:
    """Return the positions of the columns that number the rows of an array of features, or of a Lazy one.

    There are none if nothing else varies, as in a function sampled at 0, 1, 2 and so on.
    """
    if len(inputs.shape) != 2 or len(inputs) < FEW:
        return ()
    count, width = inputs.shape
    outer = max(SEARCHED_VALUES // (2 * count), OUTER_COLUMNS)
    searched = [column for column in range(width) if min(column, width - 1 - column) < outer]
    step = SEARCHED_VALUES // width + 1
    blocks = [np.asarray(inputs[start : start + step])[:, searched] for start in range(0, count, step)]
    counters, others_vary = [], len(searched) < width
    for position, column in zip(searched, np.concatenate(blocks).T, strict=True):
        whole = _as_whole_numbers(column.astype(FLOAT64))
        if whole is not None and numbers_the_rows(whole, is_first=position == 0):
            counters.append(position)
        else:
            others_vary = others_vary or bool(column.min() < column.max())
    return tuple(counters) if others_vary else ()


def zeroed(inputs: Array, counters: tuple[int, ...]) -> Array:
    """Return the inputs with zeros in the place of the counters, if they are rows of features."""
    if not counters or inputs.ndim != 2:
        return inputs
    return np.where(np.isin(np.arange(inputs.shape[1]), counters), 0, inputs)


def _as_whole_numbers(values: Array) -> Array | None:
    """Return a column of whole numbers, or those that it held before it was standardised, or else None."""
    if (values == np.floor(values)).all():
        return values
    if abs(values.mean()) > 1e-3 or abs(values.std() - 1) > 0.03:  # The deviation may have been that of a sample.
        return None
    distinct, positions = np.unique(values, return_inverse=True)
    steps = np.diff(distinct) / np.median(np.diff(distinct))
    if np.mean(np.abs(steps - steps.round()) < 0.1) < 0.99:
        return None
    return np.asarray(np.cumsum([0, *steps.round()])[positions])
