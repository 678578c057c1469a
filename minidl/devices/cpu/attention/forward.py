"""The forward kernels. Each keeps a running maximum of a query's scores, and rescales its sums when that rises."""

import math

from minidl.devices.cpu.attention.builder import KEYS, PITCH, QUERIES, AttentionBuilder, Signature
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm import maths
from minidl.devices.cpu.llvm.tiles import Matrix
from minidl.devices.cpu.llvm.values import I1, Value


def _finite_top(b: AttentionBuilder, top: Value) -> Value:
    """Return what to subtract from the scores, which is 0 while all are masked."""
    return b.select(top.equals(-math.inf), 0, top)


def _weigh(b: AttentionBuilder, lane: Value, first_query: Value, first_key: Value, keys: Value) -> None:
    """Turn one vector of queries' products with a block of keys into weights, and rescale their earlier sums."""
    scratch, queries = b.scratch, b.query_numbers(first_query + lane)
    earlier = b.load(scratch["top"] + lane, b.lanes)
    with b.loop("scores", 0, keys, carried=[earlier]) as key:
        cell = scratch["scores"] + key.index * PITCH + lane
        product = b.load(cell, b.lanes)
        product = product + b.load(scratch["spoilt_keys"] + key.index) if b.signature.is_masked else product
        score = b.score(product, *b.mask_terms(queries, first_key + key.index))
        b.store(cell, score)
        key.carried = [b.maximum(key.carried[0], score)]
    b.store(scratch["top"] + lane, key.carried[0])
    top = _finite_top(b, key.carried[0])
    with b.loop("weights", 0, keys, carried=[b.zero]) as key:
        cell = scratch["scores"] + key.index * PITCH + lane
        power = maths.exp_or_zero(b.load(cell, b.lanes) - top)
        b.store(cell, *b.dropped_out([power], queries, first_key + key.index))
        key.carried = [key.carried[0] + power]
    shrink = maths.exp_or_zero(earlier - top)
    b.store(scratch["total"] + lane, b.load(scratch["total"] + lane, b.lanes) * shrink + key.carried[0])
    with b.when(first_key > 0):
        _scale_sums(b, lane, shrink)


def _scale_sums(b: AttentionBuilder, lane: Value, factor: Value) -> None:
    with b.loop("rescale", 0, b.signature.value_width) as column:
        cell = b.scratch["sum_columns"] + column.index * PITCH + lane
        b.store(cell, b.load(cell, b.lanes) * factor)


def tiled(isa: Isa, signature: Signature) -> str:
    """Return the kernel whose tasks are each head's blocks of queries."""
    b = AttentionBuilder(isa, signature)
    scratch, blocks = b.scratch, b.blocks(b.queries, QUERIES)
    b.enter_head(b.task // blocks)
    first = (blocks - 1 - b.task % blocks) * QUERIES  # Under a causal mask the last take longest.
    count = b.minimum(b.queries - first, QUERIES)
    padded = b.whole(count, b.layout.panel)
    b.copy_in("q", scratch["q"], first, padded, cleans=False)
    b.transpose(b.rows_of("q"), b.rows_of("q_columns"), padded, signature.width)
    b.clear_sums(b.layout.value_row, padded)
    b.fill(scratch["top"], QUERIES, -math.inf)
    b.fill(scratch["total"], QUERIES, 0)
    with b.key_blocks(first, count) as (first_key, keys):
        b.copy_in("k", scratch["k"], first_key, keys, cleans=False)
        # A masked value still meets its weight of 0 in the product, so one that is not finite spoils its score instead.
        b.copy_in("v", scratch["v"], first_key, keys, signature.is_masked, "spoilt_keys")
        blind = b.blind_queries(first, first_key)
        q, scores, y = (b.rows_of(name, blind) for name in ("q_columns", "scores", "sum_columns"))
        b.times(b.rows_of("k"), q, scores, (keys, signature.width, padded - blind), adds=False)
        with b.loop("lanes", blind, padded, b.lanes) as lane:
            _weigh(b, lane.index, first, first_key, keys)
        values = Matrix(scratch["v"], 1, b.layout.value_row)
        b.times(values, scores, y, (signature.value_width, keys, padded - blind), adds=True)
    with b.loop("lanes", 0, count, b.lanes) as lane:
        top, total = (b.load(scratch[name] + lane.index, b.lanes) for name in ("top", "total"))
        _scale_sums(b, lane.index, b.select(total.equals(0), 0, 1 / total))
        b.store(b.head["lse"].at(first + lane.index), top + maths.log(total), count - lane.index)
    b.store_sums("y", first, count)
    return b.source()


def _add_block(b: AttentionBuilder, first_key: Value, earlier: Value, top: Value, sums: list[Value]) -> list[Value]:
    """Return one query's sums after a block of scores: that of its weights, by lanes, and then its result's vectors."""
    scores, weights, width = b.scratch["scores"], b.scratch["d_scores"], b.signature.value_width
    shrink = maths.exp_or_zero(earlier - top)
    total, *sums = (each * shrink for each in sums)
    with b.loop("weights", 0, KEYS, b.lanes, [total]) as at:
        power = maths.exp_or_zero(b.load(scores + at.index, b.lanes) - top)
        b.store(weights + at.index, power)
        at.carried = [at.carried[0] + power]
    with b.loop("values", 0, KEYS, carried=sums) as key:
        with b.when(~b.load(scores + key.index).equals(-math.inf), key.carried) as sums:
            row, weight = b.head["v"].at(first_key + key.index), b.load(weights + key.index)
            sums[:] = [b.fmuladd(weight, b.read(row, n * b.lanes, width), each) for n, each in enumerate(sums)]
        key.carried = sums
    return [*at.carried, *key.carried]


def by_query(isa: Isa, signature: Signature) -> str:
    """Return the kernel whose tasks are single queries, as in decoding. It never reads a key that is masked."""
    b = AttentionBuilder(isa, signature)
    b.enter_head(b.task // b.queries)
    query, width, value_width = b.task % b.queries, signature.width, signature.value_width
    q = {column: b.read(b.head["q"].at(query), column, width) for column in range(0, width, b.lanes)}
    columns, nothing = range(0, value_width, b.lanes), b.constant(b.element, -math.inf)
    with b.loop("blocks", 0, b.keys, KEYS, [nothing, b.zero, *(b.zero for _ in columns)]) as block:
        earlier, *sums = block.carried
        b.fill(b.scratch["scores"], KEYS, -math.inf)
        with b.loop("scores", 0, KEYS, carried=[earlier, b.constant(I1, 0)]) as key:
            allowed, added = b.mask_terms(query, block.index + key.index)
            with b.when(allowed, key.carried) as found:
                row, product = b.head["k"].at(block.index + key.index), b.zero
                for column, part in q.items():
                    product = b.fmuladd(part, b.read(row, column, width), product)
                score = b.score(b.total(product), allowed, added)
                b.store(b.scratch["scores"] + key.index, score)
                found[:] = [b.maximum(found[0], score), allowed]
            key.carried = found
        top, any_allowed = key.carried
        with b.when(any_allowed, sums) as sums:
            sums[:] = _add_block(b, block.index, earlier, _finite_top(b, top), sums)
        block.carried = [top, *sums]
    top, total, *sums = block.carried
    total = b.total(total)
    if signature.is_masked:  # A query that meets anything that is not finite gets NaN in every column.
        total = total + b.total(sum((each - each for each in sums), b.zero))
    for column, each in zip(columns, sums, strict=True):
        b.write(b.head["y"].at(query), column, value_width, each * b.select(total.equals(0), 0, 1 / total))
    b.store(b.head["lse"].at(query), top + maths.log(total))
    return b.source()
