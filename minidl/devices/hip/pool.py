"""A pool of the driver's memory. Allocating takes the driver long, and freeing waits for the whole GPU."""

from collections import defaultdict
from collections.abc import Callable

from minidl.support.sizes import power_of_two_below, round_up

SMALLEST_STEP, LARGEST_STEP = 512, 2**21  # Between these, a size is rounded up by at most an eighth.
SLACK = 2**28  # A pool may always hold this many bytes.


class Block:
    """Memory that returns to its pool when nothing refers to it. That calls no driver, so any thread may do it."""

    __slots__ = ("_idle", "address")

    def __init__(self, address: int, idle: list[int]) -> None:
        self.address, self._idle = address, idle

    def __del__(self) -> None:
        self._idle.append(self.address)


class Pool:
    """`obtain` returns the address of new memory, or None. `release` frees some. Callers take turns."""

    def __init__(self, obtain: Callable[[int], int | None], release: Callable[[int], None]) -> None:
        self._obtain, self._release = obtain, release
        self._idle: dict[int, list[int]] = defaultdict(list)  # The addresses of unused blocks, by their size.
        self._held_bytes, self._bound = 0, SLACK

    def take(self, nbytes: int) -> Block | None:
        size = round_up(nbytes, min(max(power_of_two_below(nbytes) // 8, SMALLEST_STEP), LARGEST_STEP))
        idle = self._idle[size]
        address = idle.pop() if idle else self._grow(size)
        return None if address is None else Block(address, idle)

    def _grow(self, size: int) -> int | None:
        """Return new memory. Changing sizes leave blocks that nothing fits, so the pool keeps to twice its peak use."""
        used = self._held_bytes - sum(each * len(idle) for each, idle in self._idle.items())
        if self._held_bytes > max(self._bound, 2 * (used + size)):
            self.trim()
        if (address := self._obtain(size)) is None:
            self.trim()
            address = self._obtain(size)
        if address is not None:
            self._held_bytes, self._bound = self._held_bytes + size, max(self._bound, 2 * (used + size))
        return address

    def trim(self) -> None:
        """Free every unused block."""
        for size, idle in list(self._idle.items()):
            while idle:
                self._held_bytes -= size
                self._release(idle.pop())
