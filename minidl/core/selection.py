"""Which tensors may have parts that never reach the loss, as backward finds out from their uses."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from enum import IntEnum

import numpy as np

from minidl.core.movement import Slice
from minidl.core.op import Op
from minidl.ir.spec import Shape, Spec


class Dropped(IntEnum):
    """Which of a tensor's values may never reach the loss."""

    NOTHING = 0
    INFINITIES = 1  # Those that lose a comparison. NaN wins it.
    ANYTHING = 2


def concerns(dropped: Dropped, op: Op, specs: Sequence[Spec]) -> bool:
    """Whether an op's gradient rule must allow for what is dropped from its output.

    An op that mixes all its values, as batch norm does, has made NaN of any infinity.
    """
    return op.drops_values(True, *specs) if dropped is Dropped.INFINITIES else dropped is Dropped.ANYTHING


class Selection:
    """Follows tensors by number. Anything may be dropped from one, unless some use of it is known to drop less.

    Products and convolutions pay a pass over their operands to keep a dropped NaN out of their gradients, and this
    spares them that where nothing can be dropped.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._dropped = dict.fromkeys(seeds, Dropped.NOTHING)
        self._slices: dict[int, list[Slice]] = defaultdict(list)

    def dropped_from(self, number: int, shape: Shape) -> Dropped:
        dropped = self._dropped.get(number, Dropped.ANYTHING)
        return Dropped.NOTHING if dropped and _cover(self._slices.get(number, ()), shape) else dropped

    def note_use(self, number: int, op: Op, specs: Sequence[Spec], later: Dropped) -> None:
        """Note that an op reads a tensor. `later` is what may be dropped from that op's own result."""
        if op.drops_values(later is Dropped.ANYTHING, *specs):
            if isinstance(op, Slice) and not later:
                self._slices[number].append(op)
            return
        # A product spreads an infinity over outputs of both signs, so the search for a loser ends at the first.
        loses = op.drops_infinities() or (concerns(later, op, specs) and not op.spreads_infinities())
        dropped = Dropped.INFINITIES if loses else Dropped.NOTHING
        self._dropped[number] = min(dropped, self._dropped.get(number, dropped))


@functools.lru_cache(maxsize=1024)
def windows_cover(size: int, count: int, taps: int, stride: int, before: int, dilation: int = 1) -> bool:
    """Whether `count` windows read every cell of an axis. The first starts `before` cells ahead of the axis."""
    if dilation == 1 and taps >= stride:
        return (count - 1) * stride + taps - before >= size
    if count * taps < size:
        return False
    read = np.zeros(size, bool)
    for first in range(-before, taps * dilation - before, dilation):
        read[first if first >= 0 else first % stride : max(first + count * stride - stride + 1, 0) : stride] = True
    return bool(read.all())


def _cover(slices: Sequence[Slice], shape: Shape) -> bool:
    """Whether the slices together take every element, as the parts of a split do."""
    for axis, size in enumerate(shape if slices else ()):
        taken = np.zeros(size, bool)
        for each in slices:
            if all(len(each.ranges[other]) == shape[other] for other in range(len(shape)) if other != axis):
                along = each.ranges[axis][:: 1 if each.ranges[axis].step > 0 else -1]
                taken[along.start : along.start + len(along) * along.step : along.step] = True
        if taken.all():
            return True
    return False
