"""Checks for the plain Python arguments of layers, ops and optimisers."""

import math
import numbers
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from minidl.support.errors import ArgumentError, ShapeError

Pair = tuple[int, int]
PairLike = int | Sequence[int]
Axes = int | Sequence[int] | None

# Kernels number the cells along an axis in 32 bits, and a tile of windows may reach some strides beyond the padding.
LONGEST_STEP, LONGEST_PADDED_SIDE = 2**24, 2**30


def is_integer(value: object) -> bool:
    """Return whether a value is an integer of Python's or NumPy's, and not a bool."""
    return type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool))


def are_plain_integers(values: Any, least: int) -> bool:
    """Return whether this is a tuple or a list of Python's ints, none below `least`. It is the quick, usual case."""
    if type(values) is not tuple and type(values) is not list:
        return False
    for value in values:  # noqa: SIM110 - a generator takes three times as long
        if type(value) is not int or value < least:
            return False
    return True


def integer(name: str, value: Any, least: int = 1) -> int:
    """Return the argument as an int, or raise unless it is a whole number of at least `least`."""
    if not is_integer(value) or value < least:
        raise ArgumentError(f"{name} must be a whole number of at least {least}, but got {value!r}.")
    return int(value)


def real(name: str, value: Any, least: float = 0.0, most: float = math.inf) -> float:
    """Return the argument as a float, or raise unless it is a finite number from `least` to `most`."""
    if type(value) is float and least < value < most:
        return value
    if getattr(value, "_number", False):
        # This tensor stands for a Python float while a function is traced. Converting it raises, which makes the
        # compiler trace again with the float as a constant.
        value = float(value)
    is_real = type(value) is float or (isinstance(value, numbers.Real) and not isinstance(value, bool))
    if not is_real or not math.isfinite(value) or not least <= float(value) <= most:
        span = f" of at least {least:g}" if most == math.inf else f" from {least:g} to {most:g}"
        raise ArgumentError(f"{name} must be a finite number{'' if least == -math.inf else span}, but got {value!r}.")
    return float(value)


def flag(name: str, value: Any, hint: str = "") -> bool:
    """Return the argument as a bool.

    Other truthy values are refused, as they are most likely meant for another position.
    """
    if not isinstance(value, bool | np.bool_):
        raise ArgumentError(f"{name} must be True or False, but got {value!r}.{hint}")
    return bool(value)


def pair(name: str, value: Any, least: int = 1) -> Pair:
    """Return (height, width) from such a pair, or from one number for both."""
    if not isinstance(value, tuple | list):
        value = (value, value)
    if len(value) != 2:
        raise ArgumentError(f"{name} must be one number or a (height, width) pair, but got {value!r}.")
    return integer(name, value[0], least), integer(name, value[1], least)


def require_window_fits(size: int, span: int, stride: int, padding: Sequence[int]) -> None:
    """Raise if a window that covers `span` cells, or the axis of `size` that it slides along, is past the limits."""
    if span > LONGEST_STEP or stride > LONGEST_STEP or max(padding) > LONGEST_STEP:
        raise ArgumentError(
            f"a stride, a padding and a kernel with its dilation may each be at most {LONGEST_STEP:,} cells, but got "
            f"{stride:,}, {max(padding):,} and {span:,}. Use smaller ones."
        )
    if size + sum(padding) > LONGEST_PADDED_SIDE:
        raise ShapeError(
            f"a window slides over at most {LONGEST_PADDED_SIDE:,} cells, padding included, but got "
            f"{size + sum(padding):,}. Cut the input into pieces."
        )


def one_of(name: str, value: Any, options: Iterable[str]) -> str:
    """Return the argument, or raise unless it is one of the options."""
    options = tuple(options)
    if not isinstance(value, str) or value not in options:
        raise ArgumentError(f"{name} must be one of {', '.join(map(repr, options))}, but got {value!r}.")
    return value


def sizes(name: str, value: Any, least: int = 0) -> tuple[int, ...]:
    """Return a shape from one size or a sequence of them."""
    if are_plain_integers(value, least):
        return tuple(value)
    listed = value if isinstance(value, tuple | list) or getattr(value, "ndim", 0) == 1 else (value,)
    if not all(is_integer(size) and size >= least for size in listed):
        raise ShapeError(f"{name} must be whole numbers of at least {least}, but got {value!r}.")
    return tuple(int(size) for size in listed)


def axis_number(axis: Any, rank: int) -> int:
    """Return an axis counted from the front, or raise if a tensor of this rank lacks it."""
    if not is_integer(axis) or not -rank <= axis < rank:
        raise ShapeError(f"axis {axis!r} does not exist in a tensor of {rank} dimensions.")
    return int(axis) % rank


def axis_numbers(axes: Axes, rank: int) -> tuple[int, ...]:
    """Return distinct axes counted from the front, in the order given. None means all of them."""
    if axes is None:
        return tuple(range(rank))
    listed = axes if isinstance(axes, Sequence) else np.ravel(axes) if isinstance(axes, np.ndarray) else (axes,)
    found = tuple(axis_number(axis, rank) for axis in listed)
    if len(set(found)) != len(found):
        raise ShapeError(f"axes {axes!r} name an axis twice.")
    return found
