"""Reusing large buffers. The system hands out fresh memory a page fault at a time, which can double an op's time."""

import weakref
from collections import defaultdict
from collections.abc import Callable

import numpy as np

from minidl.core.device import Buffer
from minidl.support.errors import DeviceMemoryError
from minidl.support.sizes import round_up

KEPT_SIZES = range(2**16, 2**28)  # bytes: malloc reuses smaller blocks itself, and larger ones go back to the system
SLACK = 2**26


class Recycler:
    """An allocator that uses a block again once the last array or buffer that looks into it has gone.

    A block can come back on any thread and at any moment, so there is no lock, every step is atomic, and loops go
    over copies.
    """

    def __init__(self, fresh: Callable[[int], Buffer]) -> None:
        self._fresh, self._bound = fresh, SLACK
        self._idle: dict[int, list[Buffer]] = defaultdict(list)
        self._lent: dict[int, tuple[Buffer, object]] = {}  # by the identity of the reference that reports its return

    def idle_bytes(self) -> int:
        return sum(size * len(blocks) for size, blocks in self._idle.copy().items())

    def allocate(self, nbytes: int) -> Buffer:
        if nbytes not in KEPT_SIZES:
            return self._new(nbytes)
        unit = 1 << (nbytes.bit_length() - 4)  # eight sizes to each doubling
        size = round_up(nbytes, unit)
        try:
            block = self._idle[size].pop()
        except IndexError:
            # Ever-changing sizes leave blocks that nothing fits, so the total keeps to twice the most ever in use.
            used = size + sum(block.nbytes for block, _ in self._lent.copy().values())
            self._bound = max(self._bound, 2 * used)
            if used + self.idle_bytes() > self._bound:
                self._idle.clear()
            block = self._new(size)
        memory = np.frombuffer(block.memory.data, np.uint8)  # by way of a memoryview, so that views keep this array
        reference = weakref.ref(memory, self._returned)
        self._lent[id(reference)] = block, reference
        return Buffer(memory, block.offset, nbytes, block.address)

    def _returned(self, reference: object) -> None:
        block, _ = self._lent.pop(id(reference))
        self._idle[block.nbytes].append(block)

    def _new(self, nbytes: int) -> Buffer:
        try:
            return self._fresh(nbytes)
        except DeviceMemoryError:
            self._idle.clear()
            return self._fresh(nbytes)
