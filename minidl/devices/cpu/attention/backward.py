"""The backward kernels, which compute the weights again from each query's log-sum-exp.

A task takes every `parts`-th block of queries of one group of heads. It finishes those queries' gradients, and sums
those of the group's keys and values in a *slab* of the workspace. With several parts, a second launch adds the slabs.
"""

import functools
import math

from minidl.devices.cpu.attention.builder import KEYS, PITCH, QUERIES, ROWS_AHEAD, AttentionBuilder, Signature
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm import maths
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.tiles import Matrix
from minidl.devices.cpu.llvm.values import I64, Value

# Beyond this, a log-sum-exp has too few bits left for the weights, as under a mask of -1e9. They are then summed first.
LARGEST_LOG_SUM = 64


def _slab(b: AttentionBuilder, number: Value) -> tuple[Pointer, Value]:
    """Return a slab's start and size. Each of its rows has a key's gradient, and then its value's."""
    size = (b.keys + KEYS) * (b.layout.key_row + b.layout.value_row)
    return b.address(b.numbers["slabs"], b.element) + number * size, size


def _prepare_queries(b: AttentionBuilder, first: Value, count: Value, padded: Value) -> Value:
    """Copy a block of queries and their gradients, note what each needs, and return whether a log-sum-exp is large."""
    scratch, signature = b.scratch, b.signature
    b.copy_in("q", scratch["q"], first, padded, True, "spoilt_queries")
    b.copy_in("dy", scratch["dy"], first, padded, cleans=False)
    b.copy_in("y", scratch["rows"], first, padded, cleans=False)
    b.transpose(b.rows_of("q"), b.rows_of("q_columns"), padded, signature.width)
    b.transpose(b.rows_of("dy"), b.rows_of("dy_columns"), padded, signature.value_width)
    b.transpose(Matrix(scratch["rows"], b.layout.value_row), b.rows_of("sum_columns"), padded, signature.value_width)
    b.fill(scratch["top"], QUERIES, 0)
    b.fill(scratch["total"], QUERIES, 0)
    with b.loop("log_sums", 0, count, carried=[b.constant(b.element, 0)]) as row:
        log_sum = b.load(b.head["lse"].at(first + row.index))
        b.store(scratch["top"] + row.index, log_sum)
        row.carried = [b.maximum(row.carried[0], b.select(log_sum > -math.inf, b.intrinsic("fabs", log_sum), 0))]
    with b.loop("lanes", 0, padded, b.lanes) as lane:
        with b.loop("columns", 0, signature.value_width, carried=[b.zero, b.zero]) as column:
            at = column.index * PITCH + lane.index
            dy, y = (b.load(scratch[name] + at, b.lanes) for name in ("dy_columns", "sum_columns"))
            expected, counts = column.carried
            column.carried = [b.select(dy.equals(0), expected, expected + dy * y), b.select(dy.equals(0), counts, 1)]
        for name, value in zip(("expected", "counts"), column.carried, strict=True):
            b.store(scratch[name] + lane.index, value)
    b.clear_sums(b.layout.key_row, padded)
    return row.carried[0] > LARGEST_LOG_SUM


def _weigh(b: AttentionBuilder, lane: Value, first_query: Value, first_key: Value, keys: Value, sums: Value) -> None:
    """Turn products into weights and the scores' gradients or, if it only `sums`, add the weights to `total`."""
    scratch, queries = b.scratch, b.query_numbers(first_query + lane)
    names = ("top", "total", "expected", "counts", "spoilt_queries")
    log_sum, total, expected, counts, spoilt = (b.load(scratch[name] + lane, b.lanes) for name in names)
    rescale = b.select(sums | total.equals(0), 1, 1 / total)
    with b.loop("weights", 0, keys, carried=[total]) as key:
        cell, d_cell = (scratch[name] + key.index * PITCH + lane for name in ("scores", "d_scores"))
        product = b.load(cell, b.lanes) + spoilt + b.load(scratch["spoilt_keys"] + key.index)
        score = b.score(product, *b.mask_terms(queries, first_key + key.index))
        is_idle = score.equals(-math.inf) | counts.equals(0)
        weight = b.select(is_idle, 0, maths.exp_or_zero(score - log_sum) * rescale)
        kept, d_weight = b.dropped_out([weight, b.load(d_cell, b.lanes)], queries, first_key + key.index)
        b.store(cell, kept)
        b.store(d_cell, b.select(is_idle, 0, weight * (d_weight - expected) * b.scale))
        key.carried = [key.carried[0] + weight]
    b.store(scratch["total"] + lane, b.select(sums, key.carried[0], total))


def _block_of_queries(b: AttentionBuilder, first: Value, slab: Pointer) -> None:
    scratch, layout, width, value_width = b.scratch, b.layout, b.signature.width, b.signature.value_width
    count = b.minimum(b.queries - first, QUERIES)
    padded, pitch = b.whole(count, layout.panel), layout.key_row + layout.value_row
    is_large = _prepare_queries(b, first, count, padded)
    with b.loop("passes", b.convert(~is_large, I64), 2) as turn, b.key_blocks(first, count) as (first_key, keys):
        # Idle pairs meet in the products too, so those get only finite values. `expected` has what the values held.
        b.copy_in("k", scratch["k"], first_key, keys, True, "spoilt_keys")
        b.copy_in("v", scratch["v"], first_key, keys, cleans=True)
        blind = b.blind_queries(first, first_key)
        part, seeing = functools.partial(b.rows_of, skipped=blind), padded - blind
        b.times(b.rows_of("k"), part("q_columns"), part("scores"), (keys, width, seeing), adds=False)
        b.times(b.rows_of("v"), part("dy_columns"), part("d_scores"), (keys, value_width, seeing), adds=False)
        with b.loop("lanes", blind, padded, b.lanes) as lane:
            _weigh(b, lane.index, first, first_key, keys, turn.index.equals(0))
        with b.when(turn.index.equals(1)):
            dk, dv = (Matrix(slab + first_key * pitch + start, pitch) for start in (0, layout.key_row))
            transposed_keys = Matrix(scratch["k"], 1, layout.key_row)
            b.times(transposed_keys, part("d_scores"), part("sum_columns"), (width, keys, seeing), adds=True)
            b.times(part("d_scores"), part("q"), dk, (keys, count - blind, width), adds=True)
            b.times(part("scores"), part("dy"), dv, (keys, count - blind, value_width), adds=True)
    b.store_sums("dq", first, count)


def _store_slabs(b: AttentionBuilder, group: Value, first_slab: Value) -> None:
    """Write the gradients of a group's keys and values, as the sum of its parts' slabs."""
    (slab, size), layout = _slab(b, first_slab), b.layout
    b.enter_head(group * b.numbers["group"])
    with b.loop("keys", 0, b.keys) as key:
        for name, start in (("dk", 0), ("dv", layout.key_row)):
            b.prefetch_row(name, key.index + ROWS_AHEAD)
            width, row = b.shape_of(name)[0], slab + key.index * (layout.key_row + layout.value_row) + start
            columns = range(0, width, b.lanes)
            with b.loop("parts", 0, b.numbers["parts"], carried=[b.zero for _ in columns]) as part:
                vector = b.vectors(row + part.index * size, b.lanes)
                part.carried = [total + vector(n) for n, total in enumerate(part.carried)]
            for column, total in zip(columns, part.carried, strict=True):
                b.write(b.head[name].at(key.index), column, width, total)


def gradients(isa: Isa, signature: Signature) -> str:
    """Return the kernel whose tasks are the parts of each group. With one part, each thread has one slab."""
    b = AttentionBuilder(isa, signature)
    parts, heads, blocks = b.numbers["parts"], b.numbers["group"], b.blocks(b.queries, QUERIES)
    group, number = b.task // parts, b.select(parts > 1, b.task, b.thread)
    slab, _ = _slab(b, number)
    b.fill(slab, (b.keys + b.layout.tile.rows) * (b.layout.key_row + b.layout.value_row), 0)
    with b.loop("blocks", b.task % parts, heads * blocks, parts) as block:
        b.enter_head(group * heads + block.index // blocks)
        _block_of_queries(b, block.index % blocks * QUERIES, slab)
    with b.when(parts.equals(1)):
        _store_slabs(b, group, number)
    return b.source()


def sum_of_slabs(isa: Isa, signature: Signature) -> str:
    """Return the kernel whose tasks are the groups."""
    b = AttentionBuilder(isa, signature)
    _store_slabs(b, b.task, b.task * b.numbers["parts"])
    return b.source()
