"""Which tensors may have parts that never reach the loss, as backward finds out from their uses."""

from __future__ import annotations

import bisect
import itertools
import math
import operator
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from minidl.core.elementwise import Elementwise
from minidl.core.movement import Broadcast, Reshape, Slice, Transpose
from minidl.core.op import Op
from minidl.core.reductions import Mean, Reduce
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape, Spec, broadcast

LARGEST_MASK = 2**20  # Which elements count is followed only while that takes so many bools, or one axis.


class Dropped(IntEnum):
    """Which of a tensor's values may never reach the loss."""

    NOTHING = 0
    INFINITIES = 1  # Those that lose a comparison. NaN wins it.
    ANYTHING = 2


NOTHING, INFINITIES, ANYTHING = Dropped  # Looking a member up in its class is slow.


def concerns(dropped: Dropped, op: Op, specs: Sequence[Spec]) -> bool:
    """Whether an op's gradient rule must allow for what is dropped from its output.

    An op that mixes all its values, as batch norm does, has made NaN of any infinity.
    """
    return op.drops_values(True, *specs) if dropped is INFINITIES else dropped is ANYTHING


class Selection:
    """Follows tensors by number. Anything may be dropped from one, unless some use of it is known to drop less.

    Products and convolutions pay a pass over their operands to keep a dropped NaN out of their gradients, and this
    spares them that where nothing can be dropped. Behind a slice it follows which elements still count: the parts of a
    split add up to the whole again, and one query that counts makes all its keys count.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._dropped = dict.fromkeys(seeds, NOTHING)
        self._counted: dict[int, Array] = {}  # Each is True where nothing is dropped, and broadcasts to its tensor.

    def dropped_from(self, number: int) -> Dropped:
        return self._dropped.get(number, ANYTHING)

    def note_uses(
        self, uses: Sequence[tuple[int, int]], op: Op, specs: Sequence[Spec], later: Dropped, result: int
    ) -> None:
        """Note that an op reads tensors, each given with its position. `later` is what its results may drop."""
        known = self._dropped
        if not op.drops_values(later is ANYTHING, *specs):
            # A product spreads an infinity over outputs of both signs, so the search for a loser ends at the first.
            loses = op.drops_infinities() or (later and concerns(later, op, specs) and not op.spreads_infinities())
            for number, _ in uses:
                known[number] = INFINITIES if loses and known.get(number, ANYTHING) else NOTHING
            return
        for number, position in uses:
            if not self.dropped_from(number):
                continue
            if later and result in self._counted:
                self._add(number, specs[position].shape, _counted_inputs(op, position, specs, self._counted[result]))
            elif not later and isinstance(op, Slice):
                everything = np.ones((1,) * len(op.ranges), bool)
                self._add(number, specs[0].shape, _before_slicing(op.ranges, specs[0].shape, everything))

    def _add(self, number: int, shape: Shape, counted: Array | None) -> None:
        earlier = self._counted.get(number, np.False_)
        if counted is not None and _is_small(broadcast(counted.shape, earlier.shape), shape):
            self._counted[number] = _squeezed(counted | earlier)
            if self._counted[number].all():
                self._dropped[number] = NOTHING


def _is_small(mask: Shape, tensor: Shape) -> bool:
    return math.prod(mask) <= max(LARGEST_MASK, *tensor, 0)


def _squeezed(mask: Array) -> Array:
    """Return the mask with size 1 along each axis on which it does not depend."""
    for axis, size in enumerate(mask.shape):
        if size > 1 and (mask == (first := mask.take([0], axis))).all():
            mask = first
    return mask


def _counted_inputs(op: Op, position: int, specs: Sequence[Spec], counted: Array) -> Array | None:
    """Return elements of an input that are sure to count, if these of the op's first output do."""
    shape = specs[position].shape
    if isinstance(op, Slice):
        return _before_slicing(op.ranges, shape, counted)
    if op.drops_values(False, *specs) or op.drops_infinities():
        return None
    if isinstance(op, Transpose):
        return counted.transpose(np.argsort(op.axes))
    if isinstance(op, Reshape):
        return _before_reshaping(op.shape, shape, counted)
    mixed = () if isinstance(op, Elementwise | Broadcast | Reduce | Mean) else op.mixed_axes(position, *specs)
    if mixed is None or counted.ndim < len(shape):
        return None
    aligned = (1,) * (counted.ndim - len(shape)) + shape
    axes = tuple(axis for axis, size in enumerate(aligned) if size == 1 or axis - len(aligned) in mixed)
    counted = np.asarray(counted.any(axes, keepdims=True))
    return counted.reshape(counted.shape[counted.ndim - len(shape) :])


def _before_slicing(ranges: Sequence[range], shape: Shape, counted: Array) -> Array | None:
    axes = zip(counted.shape, ranges, shape, strict=True)
    sizes = [1 if own == 1 and len(taken) == size else size for own, taken, size in axes]
    if not all(ranges) or not _is_small(tuple(sizes), shape):
        return None
    index = [np.s_[:] if size == 1 else _as_slice(taken) for size, taken in zip(sizes, ranges, strict=True)]
    before = np.zeros(sizes, bool)
    before[tuple(index)] = counted
    return before


def _as_slice(taken: range) -> slice:
    end = taken[-1] + taken.step
    return slice(taken[0], None if end < 0 else end, taken.step)


def _before_reshaping(after: Shape, before: Shape, counted: Array) -> Array | None:
    """Only the runs of axes that are merged or split together, and on which the mask depends, are written out."""
    if 0 in before:
        return None
    ends = [list(itertools.accumulate(shape, operator.mul)) for shape in (after, before)]
    borders = sorted(set(ends[0]) & set(ends[1]))
    runs_after, runs_before = ([bisect.bisect_left(borders, end) if end > 1 else -1 for end in each] for each in ends)
    varying = {run for run, size in zip(runs_after, counted.shape, strict=True) if size > 1}
    whole = tuple(size if run in varying else 1 for run, size in zip(runs_after, after, strict=True))
    sizes = [size if run in varying else 1 for run, size in zip(runs_before, before, strict=True)]
    return np.broadcast_to(counted, whole).reshape(sizes) if _is_small(whole, before) else None
