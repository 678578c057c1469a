"""Tiles for a table whose tensors lie in several orders. Each order covers the same tile in its own way."""

import math
from collections.abc import Mapping, Sequence

from minidl.codegen.index import Index, simplified, substituted
from minidl.devices.gpu.nests.emit import LANE, first_lane
from minidl.devices.gpu.nests.table import Order, Table, Transfer
from minidl.devices.gpu.nests.tiling import MOST_BLOCKS, THREADS, Tiling
from minidl.devices.gpu.target import Target
from minidl.ir.expr import Expr
from minidl.support.sizes import power_of_two_below

TRANSPOSED_TILE, SMALLEST_TRANSPOSED_TILE = 2048, 1024  # elements: larger tiles take too many registers
TRANSPOSED_ROW_THREADS = 16  # This many side by side read whole sectors.
POINTS_FOR_A_COLUMN = 256  # A multiprocessor should have this many for each column of a transposed tile that is split.


def _covering(extents: Sequence[int], order: Order, lanes: int, block: int, limits: Mapping[int, int]) -> Tiling:
    """Return how `block` threads cover a tile in an order. A dimension passes its limit only if threads are left."""
    counts = [extent // (lanes if d == order[0] else 1) for d, extent in enumerate(extents)]
    threads = [1] * len(counts)
    for most in (limits, {}):
        for d in order:
            threads[d] = min(counts[d], most.get(d, block), threads[d] * block // math.prod(threads))
    unroll = [count // across for count, across in zip(counts, threads, strict=True)]
    return Tiling(order, lanes, tuple(threads), tuple(unroll))


def offset_in(tiling: Tiling, table: Table, transfer: Transfer) -> Index:
    """Return a transfer's offset in terms of counters whose lanes run along the innermost dimension of `tiling`."""
    values = {}
    for d, dimension in enumerate(table.dimensions):
        lanes = tiling.lanes_along(d)
        values[f"x{d}"] = Index.counting(f"x{d}", dimension.extent // lanes) * lanes + Index.counting(LANE, lanes)
    values |= {"x0": values["x0"] // table.lanes, LANE: values["x0"] % table.lanes}
    return simplified(substituted(transfer.offset, values))


def _own_tiling(table: Table, transfer: Transfer, extents: Sequence[int], block: int) -> Tiling:
    """Return the tiling in a transposed tensor's own order, with as many lanes as its alignment allows."""
    order = tuple(dict.fromkeys((*transfer.order, *range(len(extents)))))
    is_conditional = isinstance(transfer.source, Expr) and bool(transfer.source.args)
    most = 1 if is_conditional else min(16 // transfer.spec.dtype.itemsize, math.prod(extents) // block)
    lanes = math.gcd(most, extents[order[0]], table.dimensions[order[0]].extent)
    lanes = lanes if table.fixed_sizes or lanes == math.gcd(most, extents[order[0]]) else 1
    while True:
        tiling = _covering(extents, order, lanes, block, {})
        if lanes == 1 or first_lane(offset_in(tiling, table, transfer), lanes) is not None:
            return tiling
        lanes = lanes // 2 if table.fixed_sizes else 1


def _register_bytes(transfer: Transfer) -> int:
    """Return the size of an element as registers, and so a tile in shared memory, hold it."""
    return (transfer.source if isinstance(transfer.source, Expr) else transfer.source.value).dtype.itemsize


def _tile_for_orders(table: Table, orders: Sequence[Order], size: int, target: Target) -> list[int]:
    """Return the extents of a tile of `size` elements, in which these orders and the table's own have equal runs."""
    whole = [dimension.extent for dimension in table.dimensions]
    own, extents = tuple(range(len(whole))), [table.lanes] + [1] * (len(whole) - 1)
    # Each block of a split reduction leaves a partial result for each of its columns, and those must stay few.
    if_split = math.prod(whole) // (target.multiprocessors * POINTS_FOR_A_COLUMN)
    if_not_split = math.prod(whole[d] for d in table.columns) // (target.multiprocessors * MOST_BLOCKS)
    most_columns = max(if_split, if_not_split, SMALLEST_TRANSPOSED_TILE // 4)
    runs = dict.fromkeys((own, *orders), 1) | {own: table.lanes}
    while math.prod(extents) < size:
        order = min(runs, key=runs.__getitem__)
        runs[order] *= 2
        rows_first = table.rows if math.prod(extents[d] for d in table.columns) >= most_columns else ()
        extents[next(d for d in (*rows_first, *order, *own) if extents[d] < whole[d])] *= 2
    return extents


def transposed_tilings(table: Table, nominal: Table, target: Target) -> tuple[Tiling, list[tuple[Transfer, Tiling]]]:
    """Return the tilings of a tile that is long in every tensor's order. Its extents are powers of two.

    Its shape suits `nominal`, which is the same table with other extents.
    """
    room = target.shared_bytes // 3  # The rest is for padding, and for merging reductions.
    transposed = list(table.transposed)
    while SMALLEST_TRANSPOSED_TILE * sum(map(_register_bytes, transposed)) > room:
        transposed.pop()
    size = min(TRANSPOSED_TILE, power_of_two_below(room // max(sum(map(_register_bytes, transposed)), 1)))

    extents = _tile_for_orders(nominal, [transfer.order for transfer in transposed], size, target)
    block, own = min(THREADS, size // table.lanes), tuple(range(len(extents)))
    # Threads that share a column must merge, so rows get few, and only where some tensor is read or written directly.
    limits = dict.fromkeys(table.rows if table.nest.reduced is not None else (), 1)
    is_read_directly = any(each not in transposed and each.order[:1] == (0,) for each in table.transfers)
    if 0 in limits and is_read_directly and nominal.dimensions[0].extent > TRANSPOSED_ROW_THREADS // 2:
        limits[0] = TRANSPOSED_ROW_THREADS
    tiling = _covering(extents, own, table.lanes, block, limits)
    return tiling, [(transfer, _own_tiling(table, transfer, extents, block)) for transfer in transposed]
