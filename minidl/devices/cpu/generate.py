"""From a nest to its kernel.

The innermost loop runs over columns, which are neighbours in memory, a vector at a time; the last vector is as short
as what is left. The loops around it that a reduction sums over are rows, and the others are groups. Memory is thus
read in order, and whatever depends on the column alone (a channel's scale, or its running sum) lies in a table on the
stack, which a tile of columns keeps small enough for the first-level cache.

A task's bounds are data, so one kernel serves every batch size. Its arguments are the address of the tasks, the
inputs, the outputs and, if tasks share a reduction, an array for each word of its partial results.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from minidl.codegen.contractions import matmul_nest
from minidl.codegen.index import Counter, ravel, simplified
from minidl.codegen.nest import Result, by_patches, nest_of
from minidl.devices.cpu.builder import I64, Builder, Value
from minidl.devices.cpu.emit import Memory, Point, dependence
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.primitives import stored_as
from minidl.devices.cpu.reductions import Reduction, Table
from minidl.devices.cpu.schedule import Loops, Task, loops_of, point_of, tasks_of
from minidl.ir import expr
from minidl.ir.expr import Expr
from minidl.ir.operation import Problem
from minidl.ops.products import Matmul

TABLE_BYTES = 2**15
WORTH_OPTIMISING = 2**11  # vector operations: fewer take about a microsecond anyway, and compile five times as fast
TILE_UNIT = 64  # columns: tasks never write to the same cache line, and every vector width divides it
_WORK = {"power": 60, "philox": 60, "remainder": 30, "floor_divide": 30, "load": 2, "const": 0}
_WORK |= dict.fromkeys(("exp", "log", "sin", "cos", "tanh", "sigmoid"), 16)


class Plan(NamedTuple):
    source: str
    tasks: list[Task]
    loops: Loops
    parts: int  # partial results behind each result; with 1, tasks write the outputs themselves
    reductions: dict[tuple[int, ...], Reduction]  # by their outputs


def plan(problem: Problem, isa: Isa) -> Plan:
    kernel = _Kernel(problem, isa)
    return Plan(kernel.source(), kernel.tasks, kernel.loops, kernel.parts, kernel.reductions)


def _results(problem: Problem) -> tuple[list[Result], Loops]:
    # The nest sees masks as plain bools; a Point knows which of them are packed.
    unpacked = tuple(spec._replace(bits=False) for spec in problem.inputs)
    nest = matmul_nest(problem) if isinstance(problem.op, Matmul) else nest_of(problem._replace(inputs=unpacked))
    outputs = problem.outputs
    if len(nest.shape) == 4 and nest.shape[1] > 1:
        nest = by_patches(nest, problem)
    results = [
        result._replace(at=(simplified(ravel(result.at, outputs[result.outputs[0]].strides)),))
        if result.kind == "store"
        else result._replace(at=())
        for result in nest.body(point_of(nest))
    ]
    nodes = [node for node in expr.walk(result.value for result in results) if node.op in ("index", "load")]
    indices = [node.value if node.op == "index" else node.value.offset for node in nodes]
    return results, loops_of(nest, [*indices, *(offset for result in results for offset in result.at)])


class _Kernel:
    def __init__(self, problem: Problem, isa: Isa) -> None:
        self.b, self.specs = Builder(isa), (problem.inputs, problem.outputs)
        self.results, self.loops = results, loops = _results(problem)
        self.reductions = {
            r.outputs: Reduction(r.kind, self.specs[1][r.outputs[0]].dtype) for r in results if r.kind != "store"
        }
        self.lane, width = loops.columns
        names = [counter.name for counter in (*loops.groups, *loops.rows, loops.columns)]
        self.depends = dependence((result.value for result in results), names, self.lane)
        packed = any(spec.bits for specs in self.specs for spec in specs)
        self.lanes = min(max(isa.lanes(4), 8 if packed else 1), 1 << (width - 1).bit_length())

        self.tabled = list(self._per_column()) if len(names) > 1 else []
        words = [node.dtype.itemsize for node in self.tabled]
        words += [] if loops.columns_reduced else [r.held.itemsize * r.words for r in self.reductions.values()]
        widest = max(TABLE_BYTES // sum(words) // TILE_UNIT, 1) * TILE_UNIT if words else None
        turns = {node.value.name: node.value.size for node in self.depends if node.op == "loop"}
        work = sum(
            _WORK.get(node.op, 1) * max(turns.get(name, 1) for name in counters)
            for node, counters in self.depends.items()
            if self.lane in counters
        )
        work += 2 * len(results)
        self.tasks, self.parts = tasks_of(loops, work, TILE_UNIT, widest)
        self.optimised = math.prod(loops.extents) * work >= WORTH_OPTIMISING * self.lanes
        # Where addresses spell out the width anyway, so does the loop.
        self.one_tile = width <= self.lanes or (len(names) > 1 and self.tasks[0].end_column == width)
        self.tile = width if self.one_tile else widest or 0

    def _per_column(self) -> Iterator[Expr]:
        """The values that depend on the column alone, are used by others, and cost more than a load."""
        alone = frozenset({self.lane})
        used = [operand for node, counters in self.depends.items() if counters != alone for operand in node.args]
        for node in dict.fromkeys([*used, *(result.value for result in self.results)]):
            if self.depends[node] == alone and node.op not in ("load", "index", "loop"):
                yield node

    def source(self) -> str:
        b, loops, slots = self.b, self.loops, iter(range(1, 2**31))
        bounds = b.pointer(0, I64) + b.task * len(Task._fields)
        first_group, end_group, first_row, end_row, *tile, destination = (
            b.load(bounds + n) for n in range(len(Task._fields))
        )
        self.start, self.end = (b.constant(I64, n) for n in (0, loops.columns.size)) if self.one_tile else tile
        inputs, self.outputs = (
            [Memory(b.pointer(next(slots), stored_as(spec.dtype)), spec) for spec in specs] for specs in self.specs
        )
        self.partials = {
            outputs: Table([b.pointer(next(slots), stored_as(r.held)) for _ in range(r.words)], r.held)
            for outputs, r in self.reductions.items()
            if self.parts > 1
        }
        length = self.lanes if loops.columns_reduced else self.tile
        self.states = {
            outputs: Table([b.stack(stored_as(r.held), length) for _ in range(r.words)], r.held)
            for outputs, r in self.reductions.items()
        }
        self.tables = {node: Table([b.stack(stored_as(node.dtype), self.tile)], node.dtype) for node in self.tabled}

        top = Point(b, inputs, self.depends, self.lane).hoist()
        if self.tables:
            self._columns(top, self._tabulate)
        for group, number in self._each("groups", top, loops.groups, first_group, end_group):
            if self.reductions:
                self._begin(group.within(self._counters(loops.rows, first_row)))
            for row, _ in self._each("rows", group, loops.rows, first_row, end_row):
                self._columns(row, self._compute)
            if self.reductions:
                self._finish(group, number, destination, end_row - first_row)
        return b.source(self.optimised)

    def _counters(self, counters: Sequence[Counter], number: Value) -> dict[str, Value]:
        values = {}
        for name, size in counters[:0:-1]:
            values[name], number = self.b.binary("urem", number, size), self.b.binary("udiv", number, size)
        return values | {counter.name: number for counter in counters[:1]}

    def _each(
        self, name: str, outer: Point, counters: Sequence[Counter], first: Value, end: Value
    ) -> Iterator[tuple[Point, Value]]:
        """Yields once, inside a loop if there is anything to count."""
        if not counters:
            yield outer, self.b.constant(I64, 0)
            return
        with self.b.loop(name, first, end) as loop:
            yield outer.within(self._counters(counters, loop.index)).hoist(), loop.index

    def _columns(self, outer: Point, visit: Callable[[Point, Value], None]) -> None:
        """Visit each vector of the tile, with its position in the tables."""
        b, width = self.b, self.loops.columns.size
        if width <= self.lanes:
            return visit(outer.within({self.lane: self.start}, width), self.start)
        whole = self.end & -self.lanes
        with b.loop("columns", self.start, whole, self.lanes) as column:
            visit(outer.within({self.lane: column.index}, self.lanes), column.index - self.start)
        if width % self.lanes:
            with b.when(whole < self.end):
                visit(outer.within({self.lane: whole}, width % self.lanes), whole - self.start)

    def _tabulate(self, point: Point, at: Value) -> None:
        for node, table in self.tables.items():
            table.store(at, [point.vector(node)])

    def _terms(self, point: Point, outputs: tuple[int, ...]) -> list[Value]:
        return [point.vector(result.value) for result in self.results if result.outputs == outputs]

    def _begin(self, first_row: Point) -> None:
        def empty(point: Point, at: Value | int) -> None:
            for outputs, reduction in self.reductions.items():
                first = self._terms(point, outputs)[0] if reduction.kind == "moments" else None
                lanes = self.lanes if self.loops.columns_reduced else point.lanes
                self.states[outputs].store(at, reduction.empty(self.b, lanes, first))

        if self.loops.columns_reduced:
            empty(first_row.within({self.lane: self.start}, 1), 0)
        else:
            self._columns(first_row, empty)

    def _compute(self, point: Point, at: Value) -> None:
        for node, table in self.tables.items():
            (point.values[node],) = table.load(at, point.lanes)
        for result in self.results:  # every value comes before any store, as an output may be in an input's buffer
            point.value(result.value)
        for result in self.results:
            for offset in result.at:
                point.store(self.outputs[result.outputs[0]], offset, point.vector(result.value))
        for outputs, reduction in self.reductions.items():
            states, place = self.states[outputs], 0 if self.loops.columns_reduced else at
            states.store(place, reduction.add(states.load(place, point.lanes), self._terms(point, outputs)))

    def _finish(self, group: Point, number: Value, destination: Value, rows: Value) -> None:
        def write(outputs: tuple[int, ...], state: list[Value], at: Value, count: Value) -> None:
            if self.partials:
                return self.partials[outputs].store(destination + at, state)
            for slot, value in zip(outputs, self.reductions[outputs].results(state, count), strict=True):
                self.b.store(self.outputs[slot].start + at, value)

        def write_columns(point: Point, at: Value) -> None:
            for outputs, states in self.states.items():
                position = number * self.loops.columns.size + point.counters[self.lane]
                write(outputs, states.load(at, point.lanes), position, rows)

        if not self.loops.columns_reduced:
            return self._columns(group, write_columns)
        for outputs, states in self.states.items():
            state = self.reductions[outputs].across_lanes(states.load(0, self.lanes))
            write(outputs, state, number, rows * (self.end - self.start))
