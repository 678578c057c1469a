"""Running a launch that was bound once on other buffers.

Binding is slow, and all that it takes from a buffer is an address. So a launch is bound to placeholders, whose
addresses no memory has. As a linker does, each later call writes real addresses wherever those ended up.
"""

import functools
import operator
import struct
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from minidl.core.device import Buffer, InOrder, Launch, Routine

# A placeholder's address is this tag, the buffer's number and an offset. The tag is a NaN in floats of 32 and 64 bits,
# and a word counts only if its offset lies inside the buffer, so no size or constant is mistaken for an address.
_OFFSET_BITS = 38
_FIRST = 0x7FF5 << 48
MOST_BUFFERS, LARGEST_BUFFER = 2**13, 2 ** (_OFFSET_BITS - 1)
_address_of = operator.attrgetter("address")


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


def have_placeholders(sizes: Sequence[int]) -> bool:
    """Return whether there are stand-ins for so many buffers, of these sizes."""
    return len(sizes) <= MOST_BUFFERS and max(sizes, default=0) <= LARGEST_BUFFER


def placeholders(sizes: Sequence[int]) -> list[Buffer]:
    """Return stand-ins for buffers of these sizes."""
    return [Buffer(None, 0, size, _FIRST + (number << _OFFSET_BITS)) for number, size in enumerate(sizes)]


def places_in(words: Sequence[int], sizes: Sequence[int]) -> Iterator[tuple[int, int, int]]:
    """Yield the position of each word that is an address in a placeholder, the number of that, and the offset."""
    for position, word in enumerate(words):
        if word >= _FIRST:
            number, offset = divmod(word - _FIRST, 1 << _OFFSET_BITS)
            if number < len(sizes) and offset <= sizes[number]:
                yield position, number, offset


def relocated(bind: Callable[[Sequence[Buffer]], Launch], sizes: Sequence[int]) -> Routine | None:
    """Bind once, and return a routine for any buffers of these sizes. There is none unless all is `Relocatable`."""
    if not have_placeholders(sizes):
        return None
    # A call makes one table: the buffers' addresses, the fixed bytes, and the addresses inside buffers, which are
    # counted from the end. Each launch then picks the fields of its argument from there.
    pieces, places, steps, kept = list[bytes](), dict[tuple[int, int], int](), [], []
    for launch in _flattened(bind(placeholders(sizes))):
        if not isinstance(launch, Relocatable):
            return None
        layout, positions = "=", []
        for field in _fields(launch.argument, sizes):
            if isinstance(field, bytes):
                layout += f"{len(field)}s"
                positions.append(len(sizes) + len(pieces))
                pieces.append(field)
            else:
                layout += "q"
                positions.append(places.setdefault(field, ~len(places)) if field[1] else field[0])
        steps.append((launch.start, _packer(layout), operator.itemgetter(*positions)))
        kept.append(launch.keep)
    fixed, inside = tuple(pieces), tuple(reversed(places))

    def routine(buffers: Sequence[Buffer], keep: object = kept) -> None:
        values: list[Any] = [*map(_address_of, buffers), *fixed]
        for number, offset in inside:
            values.append(values[number] + offset)
        for start, pack, pick in steps:
            start(pack(*pick(values)))

    return routine


@functools.lru_cache(maxsize=1024)
def _packer(layout: str) -> Callable[..., bytes]:
    return struct.Struct(layout).pack


def _flattened(launch: Launch) -> Iterator[Launch]:
    if isinstance(launch, InOrder):
        for each in launch.launches:
            yield from _flattened(each)
    else:
        yield launch


def _fields(argument: bytes, sizes: Sequence[int]) -> Iterator[bytes | tuple[int, int]]:
    """Split an argument into fixed bytes and addresses, each of which is a buffer's number and an offset."""
    yield b""  # An itemgetter gives a tuple only for several items.
    done = 0
    for position, number, offset in places_in(from_words(argument[: len(argument) // 8 * 8]), sizes):
        if done < 8 * position:
            yield argument[done : 8 * position]
        yield number, offset
        done = 8 * position + 8
    yield argument[done:]
