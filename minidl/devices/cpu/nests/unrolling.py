"""Unrolling: writing a nest's body out for a few neighbouring elements, so that the lanes run across such runs.

An innermost axis of three coordinates would fill three lanes of a vector. Unrolled, each point of the nest has all
three, and the lanes run along the next axis. Whatever depends on the coordinate alone, such as which part of a
concatenation it lies in, is then settled before the kernel runs. So is `i % 2` when an axis is unrolled by two.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.codegen.index import ZERO, At, Counter, Digit, Index, counters_of
from minidl.codegen.nest import Nest, Result
from minidl.devices.cpu.llvm.sizes import SMALL
from minidl.devices.cpu.nests.schedule import INSTRUCTIONS, Loops, loops_of, widest_step
from minidl.ir import expr
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec

# Longer code takes longer to compile, which it must repay.
LEAST_SPEED_UP = 1.5
LEAST_POINTS = 2**12  # With fixed sizes.
LEAST_SAVING = 3  # Instructions for each element, with open sizes, where the number of points must not decide.
MOST_INSTRUCTIONS = 2**11

Factors = dict[int, int]  # By axis, how many neighbours along it one point has.


class Body(NamedTuple):
    """What a nest does at one point, and the loops around that."""

    results: list[Result]
    written: list[Index]  # Each result's offset in its outputs.
    nodes: list[expr.Expr]
    loops: Loops

    @classmethod
    def of(cls, nest: Nest, outputs: Sequence[Spec]) -> "Body":
        results = nest.body(counters_of(nest.shape))
        written = [result.offset_in(outputs) if result.outputs else ZERO for result in results]
        nodes = list(expr.walk(result.value for result in results))
        return cls(results, written, nodes, loops_of(nest, [*_indices(nodes), *written]))

    def is_interleaved(self, slot: int) -> bool:
        """Return whether a point has several stores to an output, and those of a vector fill one run of memory."""
        pairs = zip(self.results, self.written, strict=True)
        offsets = [offset for result, offset in pairs if result.kind == "store" and result.outputs == (slot,)]
        are_neighbours = all(offset == offsets[0] + n for n, offset in enumerate(offsets))
        return len(offsets) > 1 and are_neighbours and _step(offsets[0], self.loops.columns) == len(offsets)


def _indices(nodes: Sequence[expr.Expr]) -> list[Index]:
    return [node.value.offset if node.op == "load" else node.value for node in nodes if node.op in ("load", "index")]


def _digits_along(index: Index, counter: Counter) -> list[Digit]:
    return [atom for atom, _ in index.terms if isinstance(atom, Digit) and counter.name in atom.base.counters]


def _step(index: Index, counter: Counter) -> int | None:
    """Return how far one step of a counter moves an index, or None if that varies."""
    if _digits_along(index, counter):
        return None
    return sum(factor for atom, factor in index.terms if atom[0] == counter.name)


def cheapest_body(nest: Nest, problem: Problem, lanes: int, fixed_sizes: bool) -> Body:
    """Return a nest's body as it is, or unrolled if that takes far fewer instructions."""
    best = plain = Body.of(nest, problem.outputs)
    if nest.staged or (fixed_sizes and math.prod(nest.shape) < LEAST_POINTS):
        return plain
    ways = list(_ways(nest, plain, widest_step(lanes) if fixed_sizes else SMALL, fixed_sizes))
    if not ways or any(spec.bits for spec in (*problem.inputs, *problem.outputs)):
        return plain
    instructions, used = _cost(plain, lanes, fixed_sizes)
    least = min(instructions / used / LEAST_SPEED_UP, instructions / used - (0 if fixed_sizes else LEAST_SAVING))
    for factors in ways if least > 0 else ():
        cells = math.prod(factors.values())
        kept = math.prod(factor for axis, factor in factors.items() if axis not in (nest.reduced or ()))
        if kept < cells and any(result.kind == "moments" for result in plain.results):
            continue  # Moments take one term at a point.
        body = Body.of(_unrolled(nest, factors), problem.outputs)
        instructions, used = _cost(body, lanes, fixed_sizes)
        if instructions <= MOST_INSTRUCTIONS and (each := instructions / used / cells) < least:
            best, least = body._replace(loops=body.loops._replace(results_at_point=kept)), each
    return best


def _ways(nest: Nest, body: Body, most: int, fixed_sizes: bool) -> Iterator[Factors]:
    """Yield the ways to unroll a nest by no more than `most` that may be worth it."""
    columns, axes = body.loops.columns, [axis for axis in reversed(nest.order) if nest.shape[axis] > 1]
    if columns.size <= most and (body.loops.groups or body.loops.rows):
        for count in range(1, len(axes)):
            factors = {axis: nest.shape[axis] for axis in reversed(axes[:count])}
            if columns.size <= math.prod(factors.values()) <= (most if fixed_sizes else columns.size):
                yield factors
    elif axes and columns.name == f"i{axes[0]}":
        digits = [digit for index in _indices(body.nodes) for digit in _digits_along(index, columns)]
        for period in sorted({digit.divisor * (digit.modulus or 1) for digit in digits}):
            if period <= most and nest.shape[axes[0]] % period == 0:
                yield {axes[0]: period}


def _unrolled(nest: Nest, factors: Factors) -> Nest:
    def body(at: At) -> list[Result]:
        cells = [
            [index * factors.get(axis, 1) + n for n in range(factors.get(axis, 1))] for axis, index in enumerate(at)
        ]
        in_memory_order = itertools.product(*(cells[axis] for axis in nest.order))
        places = [tuple(cell[nest.order.index(axis)] for axis in range(len(at))) for cell in in_memory_order]
        return [result for place in places for result in nest.body(place)]

    return nest._replace(shape=tuple(size // factors.get(axis, 1) for axis, size in enumerate(nest.shape)), body=body)


def _cost(body: Body, lanes: int, fixed_sizes: bool) -> tuple[int, int]:
    """Return roughly how many instructions a vector of points takes, and how many of its lanes are in use."""
    loops, widest = body.loops, widest_step(lanes) if fixed_sizes else SMALL
    is_known = fixed_sizes or (loops.columns.size <= SMALL and (loops.groups or loops.rows))
    used = min(lanes, loops.columns.size) if is_known else lanes
    one_by_one = 2 * used

    def moving(offset: Index, can_shuffle: bool) -> int:
        step = _step(offset, loops.columns)
        if step is None or (step not in (0, 1) and not (can_shuffle and abs(step) <= widest)):
            return one_by_one
        return 2 * abs(step) or bool(offset.terms)

    total = 0
    for node in body.nodes:
        if node.op == "load":
            conditions = _indices(list(expr.walk(node.args)))
            total += moving(node.value.offset, all(_step(each, loops.columns) == 0 for each in conditions))
        else:
            total += one_by_one if node.op == "gather" else INSTRUCTIONS.get(node.op, 1)
    for result, offset in zip(body.results, body.written, strict=True):
        total += moving(offset, body.is_interleaved(result.outputs[0])) if result.kind == "store" else 2
    return total, used
