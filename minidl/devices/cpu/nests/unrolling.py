"""Unrolling: writing a nest's body out for a few neighbouring elements, so that the lanes run across such runs.

An innermost axis of three coordinates would fill three lanes of a vector. Unrolled, each point of the nest has all
three, and the lanes run along the next axis. Whatever depends on the coordinate alone, such as which part of a
concatenation it lies in, is then settled before the kernel runs. So is `i % 2` when an axis is unrolled by two.

An axis that a reshape has made out of longer ones is *split* into two loops instead, so that no lane divides its index.
"""

import itertools
import math
import operator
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
DIVISION = 10  # The instructions for one digit of a vector of indices.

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
    """Return a nest's body as it is, or unrolled or split if that takes far fewer instructions."""
    best = plain = Body.of(nest, problem.outputs)
    if nest.staged or (fixed_sizes and math.prod(nest.shape) < LEAST_POINTS):
        return plain
    ways = list(_ways(nest, plain, widest_step(lanes) if fixed_sizes else SMALL, fixed_sizes))
    if not ways or any(spec.bits for spec in (*problem.inputs, *problem.outputs)):
        return plain
    before = operator.truediv(*_cost(plain, lanes, fixed_sizes))
    least, has_moments = before / LEAST_SPEED_UP, any(result.kind == "moments" for result in plain.results)
    for changed, factors in ways:
        cells = math.prod(factors.values())
        kept = math.prod(factor for axis, factor in factors.items() if axis not in (nest.reduced or ()))
        most = least if fixed_sizes or cells == 1 else min(least, before - LEAST_SAVING)
        if most <= 0 or (kept < cells and has_moments):  # Moments take one term at a point.
            continue
        body = Body.of(changed, problem.outputs)
        instructions, used = _cost(body, lanes, fixed_sizes)
        if instructions <= MOST_INSTRUCTIONS and (each := instructions / used / cells) < most:
            best, least = body._replace(loops=body.loops._replace(results_at_point=kept)), each
    return best


def _ways(nest: Nest, body: Body, most: int, fixed_sizes: bool) -> Iterator[tuple[Nest, Factors]]:
    """Yield the nests that may be quicker than this one, each with how far it is unrolled, which is up to `most`."""
    columns, axes = body.loops.columns, [axis for axis in reversed(nest.order) if nest.shape[axis] > 1]
    if columns.size <= most and (body.loops.groups or body.loops.rows):
        for count in range(1, len(axes)):
            factors = {axis: nest.shape[axis] for axis in axes[:count]}
            if columns.size <= math.prod(factors.values()) <= (most if fixed_sizes else columns.size):
                yield _unrolled(nest, factors), factors
    elif axes and columns.name == f"i{axes[0]}":
        digits = [digit for index in _indices(body.nodes) for digit in _digits_along(index, columns)]
        periods = {digit.divisor * (digit.modulus or 1) for digit in digits}
        periods = {period for period in periods if nest.shape[axes[0]] % period == 0}
        if not fixed_sizes and any(_digits_along(node.value, columns) for node in body.nodes if node.op == "index"):
            periods &= {2}  # A slice's step divides only some lengths. Odd and even ones have their own kernels anyway.
        for period in sorted(periods):
            if period <= most:
                yield _unrolled(nest, {axes[0]: period}), {axes[0]: period}
        if periods and SMALL < min(periods) < nest.shape[axes[0]]:
            yield _split(nest, axes[0], min(periods)), {}


def _split(nest: Nest, axis: int, period: int) -> Nest:
    """Return the nest with a new innermost axis, for the runs of `period` elements along `axis`."""

    def body(at: At) -> list[Result]:
        return nest.body((*at[:axis], at[axis] * period + at[-1], *at[axis + 1 : -1]))

    new, shape = len(nest.shape), (*nest.shape[:axis], nest.shape[axis] // period, *nest.shape[axis + 1 :], period)
    reduced = (*nest.reduced, new) if nest.reduced and axis in nest.reduced else nest.reduced
    return Nest(shape, (*nest.order, new), reduced, body)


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
            return one_by_one + DIVISION * len(_digits_along(offset, loops.columns))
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
