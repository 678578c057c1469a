"""Running a launch that was bound once on other buffers.

Binding is slow, and all that it takes from a buffer is an address. So a launch is bound to placeholders, whose
addresses no memory has. As a linker does, each later call writes real addresses wherever those ended up.
"""

import struct
from collections.abc import Callable, Iterator, Sequence

from minidl.core.device import Buffer, InOrder, Launch, Routine

# A placeholder's address is this tag, the buffer's number and an offset. The tag is a NaN in floats of 32 and 64 bits,
# and a word counts only if its offset lies inside the buffer, so no size or constant is mistaken for an address.
_OFFSET_BITS = 38
_FIRST = 0x7FF5 << 48
MOST_BUFFERS, LARGEST_BUFFER = 2**13, 2 ** (_OFFSET_BITS - 1)


class Relocatable:
    """The launch `start(argument)`, for an argument that holds each address in an aligned 64-bit word.

    `start` knows of no other address in the buffers that the launch was bound to. `keep` is only kept alive.
    """

    __slots__ = ("argument", "keep", "start")

    def __init__(self, start: Callable[[bytes], None], argument: bytes, keep: object = None) -> None:
        self.start, self.argument, self.keep = start, argument, keep

    def __call__(self) -> None:
        self.start(self.argument)


def as_words(numbers: Sequence[int]) -> bytes:
    """Return integers as 64-bit words."""
    return struct.pack(f"{len(numbers)}q", *numbers)


def from_words(argument: bytes) -> list[int]:
    """Return the integers that `as_words` has packed."""
    return memoryview(argument).cast("q").tolist()


def relocated(bind: Callable[[Sequence[Buffer]], Launch], sizes: Sequence[int]) -> Routine | None:
    """Bind once, and return a routine for any buffers of these sizes. There is none unless all is `Relocatable`."""
    if len(sizes) > MOST_BUFFERS or max(sizes, default=0) > LARGEST_BUFFER:
        return None
    placeholders = [Buffer(None, 0, size, _FIRST + (number << _OFFSET_BITS)) for number, size in enumerate(sizes)]
    routines = []
    for launch in _flattened(bind(placeholders)):
        if not isinstance(launch, Relocatable):
            return None
        routines.append(_patching(launch, sizes))

    def routine(buffers: Sequence[Buffer]) -> None:
        for each in routines:
            each(buffers)

    return routines[0] if len(routines) == 1 else routine


def _flattened(launch: Launch) -> Iterator[Launch]:
    if isinstance(launch, InOrder):
        for each in launch.launches:
            yield from _flattened(each)
    else:
        yield launch


def _patching(launch: Relocatable, sizes: Sequence[int]) -> Routine:
    count, left_over = divmod(len(launch.argument), 8)
    layout = struct.Struct(f"{count}q{left_over}s")
    template, patches = list(layout.unpack(launch.argument)), []
    for position, word in enumerate(template[:count]):
        number, offset = divmod(word - _FIRST, 1 << _OFFSET_BITS)
        if 0 <= number < len(sizes) and offset <= sizes[number]:
            patches.append((position, number, offset))
    pack = layout.pack

    def routine(buffers: Sequence[Buffer]) -> None:
        words = template.copy()  # Other threads may be running the same routine.
        for position, number, offset in patches:
            words[position] = buffers[number].address + offset
        launch.start(pack(*words))

    return routine
