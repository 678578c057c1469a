"""Layout, which says where a tensor's elements lie in its buffer, and the arithmetic of strides and orders."""

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

Shape = tuple[int, ...]
Strides = tuple[int, ...]  # The distance between neighbours along each axis, in elements.
Order = tuple[int, ...]  # The axes as they nest in memory, outermost first.


class Layout(NamedTuple):
    """Strides, and how many elements into the buffer the first element lies. A stride may be 0 or negative."""

    strides: Strides
    offset: int = 0


@functools.cache
def row_major(rank: int) -> Order:
    return tuple(range(rank))


@functools.cache
def channels_last(rank: int) -> Order:
    """Return the order that puts axis 1 innermost, after any number of spatial axes."""
    return (0, *range(2, rank), 1) if rank > 2 else row_major(rank)


@functools.lru_cache(maxsize=4096)
def dense_strides(shape: Shape, order: Order) -> Strides:
    """Return the strides that leave no gaps when the axes nest in this order."""
    strides, step = [0] * len(shape), 1
    for axis in reversed(order):
        strides[axis] = step
        step *= shape[axis]
    return tuple(strides)


@functools.lru_cache(maxsize=4096)
def moving_axes(shape: Shape, strides: Strides) -> Order:
    """Return the axes along which the address changes, outermost first."""
    axes = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis]]
    return tuple(sorted(axes, key=lambda axis: -abs(strides[axis])))


def completed(partial: Sequence[int], rank: int) -> Order:
    """Return an order of all axes that agrees with one of some. A missing axis goes just outside all later axes."""
    order = list(partial)
    for axis in sorted(set(range(rank)).difference(partial), reverse=True):
        order.insert(next((place for place, other in enumerate(order) if other > axis), len(order)), axis)
    return tuple(order)


@functools.lru_cache(maxsize=4096)
def order_of(shape: Shape, strides: Strides) -> Order:
    """Return the order of the axes of an array with these strides, in any unit."""
    return completed(moving_axes(shape, strides), len(shape))


def matching_axes(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """Yield the shortest runs of axes, of two shapes of one size, that a reshape turns into each other.

    Axes of size 1 belong to no run.
    """
    before, after = ([axis for axis, size in enumerate(shape) if size > 1] for shape in (old, new))
    while before:
        source, target = [before.pop(0)], [after.pop(0)]
        while excess := math.prod([old[axis] for axis in source]) - math.prod([new[axis] for axis in target]):
            if excess < 0:
                source.append(before.pop(0))
            else:
                target.append(after.pop(0))
        yield source, target


@functools.lru_cache(maxsize=1024)
def reshaped_strides(old: Shape, strides: Strides, new: Shape) -> Strides | None:
    """Return the strides under which the same memory has another shape, or None if there are none."""
    found = [0] * len(new)
    for source, target in matching_axes(old, new):
        if any(strides[outer] != strides[inner] * old[inner] for outer, inner in itertools.pairwise(source)):
            return None
        step = strides[source[-1]]
        for axis in reversed(target):
            found[axis] = step
            step *= new[axis]
    return tuple(found)
