"""Which tensors may have parts that never reach the loss, as backward finds out from their uses."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

import numpy as np

from minidl.core.movement import Slice
from minidl.core.op import Op
from minidl.ir.spec import Shape, Spec


class Selection:
    """Follows tensors by number. One is selected from unless some use of it is known to count all of it.

    Products and convolutions pay a pass over their operands to keep a dropped NaN out of their gradients, and this
    spares them that where nothing can be dropped.
    """

    def __init__(self, seeds: Sequence[int]) -> None:
        self._whole = set(seeds)
        self._slices: dict[int, list[Slice]] = defaultdict(list)

    def is_selected_from(self, number: int, shape: Shape) -> bool:
        return number not in self._whole and not _cover(self._slices.get(number, ()), shape)

    def note_use(self, number: int, op: Op, specs: Sequence[Spec], later: bool) -> None:
        """Note that an op reads a tensor. `later` says whether that op's own result is selected from."""
        if not op.drops_values(later, *specs):
            self._whole.add(number)
        elif isinstance(op, Slice) and not later:
            self._slices[number].append(op)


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
