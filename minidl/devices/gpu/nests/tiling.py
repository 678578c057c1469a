"""The Tiling: how the threads of a block cover one tile of a table."""

from typing import NamedTuple

from minidl.devices.gpu.nests.table import Order

THREADS = 256  # of a block, unless it is staged
MOST_BLOCKS = 8  # on each multiprocessor, of a kernel whose blocks walk down the rows


class Tiling(NamedTuple):
    """How threads cover a tile: along dimension `d`, `threads[d]` of them side by side, `unroll[d]` times over."""

    order: Order  # in which threads are numbered
    lanes: int  # along the first dimension of `order`
    threads: tuple[int, ...]
    unroll: tuple[int, ...]

    def lanes_along(self, d: int) -> int:
        return self.lanes if d == self.order[0] else 1

    def span(self, d: int) -> int:
        """Return the tile's extent along a dimension, in groups of lanes."""
        return self.threads[d] * self.unroll[d]
