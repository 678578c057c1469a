"""What the kernels of all convolution algorithms share, such as their arguments and their epilogue."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

from minidl.devices.cpu.convolution.plan import Conv, Side
from minidl.devices.cpu.epilogue import EpilogueEmitter, Vector
from minidl.devices.cpu.isa import LINE, UNCACHED_BYTES, Isa
from minidl.devices.cpu.llvm.builder import ravel
from minidl.devices.cpu.llvm.tiles import TileBuilder
from minidl.devices.cpu.llvm.values import I64, Index, Type, Value
from minidl.support.sizes import round_up

PREFETCH_BYTES = 3072  # A stream is fetched this far ahead, which hides the latency of memory.


class ConvBuilder(TileBuilder):
    """A TileBuilder for one convolution.

    Every kernel takes the same arguments: x, w, y, the workspace, the launch's two words, the epilogue's, and sizes.
    The first word is the address of the packed filter, and Winograd's kernels set the second if a result is not finite.
    """

    def __init__(self, isa: Isa, conv: Conv, may_bypass_cache: bool = True) -> None:
        super().__init__(isa, conv.itemsize)
        self.conv = conv
        self.counts = list(map(self.size, conv.counts[1:]))
        x, self.filter, y, self.workspace = (self.pointer(slot, self.element) for slot in range(4))
        self.read, self.written = (y, x) if conv.by_data else (x, y)  # These are `conv.source` and `conv.target`.
        self.packed = self.address(self.load(self.pointer(4, I64)), self.element)
        sample_bytes = math.prod(self.size_of(conv.target)) * conv.target.channels * conv.groups * conv.itemsize
        self.is_large = may_bypass_cache and self.batch * sample_bytes > UNCACHED_BYTES
        self._epilogue = EpilogueEmitter(self, conv.epilogue, 5, self.is_large) if conv.epilogue else None
        self.side_outputs = self._epilogue.side_outputs if self._epilogue else []
        self.streams = self._epilogue.streams if self._epilogue else []

    @classmethod
    def generate(cls, isa: Isa, conv: Conv, *settings: Any) -> str:
        """Return the kernel of a subclass that writes all its code as it is made."""
        return cls(isa, conv, *settings).source()

    @property
    def batch(self) -> Index:
        return self.size(self.conv.counts[0])

    def size_of(self, side: Side, type: Type = I64) -> tuple[Any, ...]:
        """Return a side's spatial axes, of which a signal's length may be a Value of this type."""
        if not self.conv.lengths:
            return side.size
        (length,) = self.alike(self.size(self.conv.lengths[side.size != self.conv.x.size]))
        return *side.size[:-1], self.convert(length, type.vector(1))

    def prefetch_distance(self, step: int) -> int:
        """Return how many elements ahead to prefetch, as a whole number of steps."""
        return round_up(PREFETCH_BYTES // self.conv.itemsize, step)

    def pixel(self, side: Side, sample: Value, *at: Value) -> tuple[Value, Value]:
        """Return a pixel's number, and whether it is real rather than padding. `at` has an index for each axis."""
        size = self.size_of(side, sample.type)
        return ravel([sample, *at], size), functools.reduce(Value.__and__, map(self.inside, at, size))

    def source_plane(self, target_plane: Sequence[Value], filter_plane: Index) -> list[Value]:
        """Return the outer indices of the source that one plane of the filter connects with a plane of the target.

        One of them lies outside the source if that is padding, or if the stride passes over the target's plane.
        """
        conv = self.conv
        if not target_plane:
            return []
        offsets = self.table(list(itertools.product(*map(conv.tap_offsets, conv.axes[:-2]))))(filter_plane)
        axes = zip(target_plane, offsets, conv.stride[:-2], strict=True)
        if not conv.by_data:
            return [index * stride + offset for index, offset, stride in axes]
        distances = [(index - offset, stride) for index, offset, stride in axes]
        return [self.select((distance % stride).equals(0), distance // stride, -1) for distance, stride in distances]

    def finished(self, *vectors: Vector) -> list[Value]:
        """Return some vectors of the target after the epilogue, whose side outputs this stores."""
        return self._epilogue.apply(*vectors) if self._epilogue else [vector.value for vector in vectors]

    def store_target(self, *vectors: Vector) -> None:
        """Apply the epilogue to some vectors of the target that this kernel does not read again, and store them."""
        for vector, value in zip(vectors, self.finished(*vectors), strict=True):
            self.store_result(self.written + vector.offset, value, vector.mask, self.is_large)

    @property
    def bypasses_cache(self) -> bool:
        """Whether the whole target is known to be stored past the cache, so that prefetching it would be a waste."""
        is_in_lines = self.isa.vector_bytes == LINE and self.conv.target.channels * self.conv.groups % self.line == 0
        return self.is_large is True and is_in_lines
