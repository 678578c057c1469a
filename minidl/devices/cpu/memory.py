"""The CPU's pool of buffers.

The system hands out fresh memory a page fault at a time, which can double a large op's time, and finding the address of
a new array takes as long as a small op.
"""

import functools
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from minidl.core.device import Buffer
from minidl.ir.dtypes import UINT8
from minidl.support.errors import DeviceMemoryError
from minidl.support.sizes import round_up

LARGEST_KEPT = 2**28  # A block of this many bytes goes back to the system at once.
SLACK = 2**26  # The pool may always hold this many bytes.
BOOKKEEPING = 2**10  # About this many bytes of Python's objects go with each block.


class _Loan(weakref.ref[Any]):
    """A reference to the array through which a block is in use. When that has gone, the loan joins an idle list."""

    __slots__ = ("block",)
    block: tuple[memoryview, int, int]  # Its bytes, the offset of the first cache line, and that line's address.


class Recycler:
    """An allocator that uses a block again once the last array or buffer that looks into it has gone.

    A block can come back on any thread and at any moment, so there is no lock, every step is atomic, and loops go
    over copies. No Python code runs when it does, as that could swallow a Ctrl-C.
    """

    def __init__(self, fresh: Callable[[int], Buffer]) -> None:
        self._fresh, self._bound = fresh, SLACK
        self._held = 0  # The bytes of all the blocks.
        self._idle: dict[int, list[_Loan]] = {}  # By the size of the block.
        self._loans: dict[int, _Loan] = {}  # Every block's latest loan, by its address.
        self._idle_for = functools.lru_cache(maxsize=4096)(lambda nbytes: self._idle.setdefault(_rounded(nbytes), []))

    def idle_bytes(self) -> int:
        return sum((size + BOOKKEEPING) * len(loans) for size, loans in self._idle.copy().items())

    def allocate(self, nbytes: int) -> Buffer:
        if not 0 < nbytes < LARGEST_KEPT:
            return self._new(nbytes)
        idle = self._idle_for(nbytes)
        try:
            block = idle.pop().block
        except IndexError:
            block = self._new_block(_rounded(nbytes))
        data, offset, address = block
        memory = np.frombuffer(data, UINT8)  # Views keep this array alive, as its base is a memoryview.
        loan = _Loan(memory, idle.append)
        loan.block, self._loans[address] = block, loan
        return tuple.__new__(Buffer, (memory, offset, nbytes, address))  # Calling the class takes twice as long.

    def release(self) -> None:
        """Give the idle blocks back to the system."""
        for size, loans in self._idle.copy().items():
            for _ in range(len(loans)):
                try:
                    del self._loans[loans.pop().block[2]]
                except IndexError:
                    break
                self._held -= size + BOOKKEEPING

    def _new_block(self, size: int) -> tuple[memoryview, int, int]:
        # Ever-changing sizes leave blocks that nothing fits, so the total keeps to twice the most ever in use.
        if self._held + size > self._bound:
            self._bound = max(self._bound, 2 * (self._held + size - self.idle_bytes()))
            if self._held + size > self._bound:
                self.release()
        block = self._new(size)
        self._held += size + BOOKKEEPING
        return block.memory.data, block.offset, block.address

    def _new(self, nbytes: int) -> Buffer:
        try:
            return self._fresh(nbytes)
        except DeviceMemoryError:
            self.release()
            return self._fresh(nbytes)


def _rounded(nbytes: int) -> int:
    """Return the size of the blocks that serve a request: whole cache lines, with eight sizes to each doubling."""
    return round_up(nbytes, 1 << max(nbytes.bit_length() - 4, 6))
