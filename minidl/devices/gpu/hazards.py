"""Which steps of a replay must wait for which."""

import bisect
from collections.abc import Sequence
from typing import NamedTuple

from minidl.core.device import Step

_WHOLE_DEVICE = (-2, -1)  # Addresses that no buffer has, which every large step is taken to write.


class _Accesses(NamedTuple):
    """The last step that wrote a run of bytes, if any did, and the steps that have read it since."""

    writer: tuple[int, ...]
    readers: list[int]


class _History:
    """Memory divided into runs, each with its latest accesses. A write makes one run of all that it covers."""

    def __init__(self) -> None:
        self.starts, self.runs = [_WHOLE_DEVICE[0]], [_Accesses((), [])]

    def read(self, step: int, start: int, end: int) -> list[int]:
        """Note a read, and return the steps that it must wait for."""
        runs = self.runs[self._cut(start) : self._cut(end)]
        for run in runs:
            run.readers.append(step)
        return [earlier for run in runs for earlier in run.writer]

    def write(self, step: int, start: int, end: int) -> list[int]:
        """Note a write, and return the steps that it must wait for."""
        covered = slice(self._cut(start), self._cut(end))
        earlier = [each for run in self.runs[covered] for each in (*run.writer, *run.readers)]
        self.starts[covered], self.runs[covered] = [start], [_Accesses((step,), [])]
        return earlier

    def _cut(self, address: int) -> int:
        """Make a run start at an address, and return its position."""
        position = bisect.bisect_right(self.starts, address) - 1
        if self.starts[position] == address:
            return position
        writer, readers = self.runs[position]
        self.starts.insert(position + 1, address)
        self.runs.insert(position + 1, _Accesses(writer, list(readers)))
        return position + 1


def dependencies(steps: Sequence[Step], large: int) -> list[list[int]]:
    """Return, for each step, the earlier ones that write what it touches or read what it writes, less those implied.

    Steps that touch `large` bytes or more also wait for each other: they fill the device, and side by side they would
    only drive each other's data out of its cache. Those that run aside are exempt.
    """
    history, waits = _History(), []
    ancestors: list[int] = []  # As bit sets.
    for number, step in enumerate(steps):
        clashes: set[int] = set()
        for note, buffers in ((history.read, step.reads), (history.write, step.writes)):
            for buffer in (buffer for buffer in buffers if buffer.nbytes):
                clashes.update(note(number, buffer.address, buffer.address + buffer.nbytes))
        if not step.aside and sum(buffer.nbytes for buffer in (*step.reads, *step.writes)) >= large:
            clashes.update(history.write(number, *_WHOLE_DEVICE))
        needed, implied = [], 0
        for earlier in sorted(clashes - {number}, reverse=True):
            if not implied >> earlier & 1:
                needed.append(earlier)
                implied |= ancestors[earlier] | 1 << earlier
        waits.append(needed)
        ancestors.append(implied)
    return waits
