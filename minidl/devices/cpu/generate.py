"""From a nest to its kernel.

The innermost loop runs over columns, which are neighbours in memory, a vector at a time; the last vector is as short
as what is left. The loops around it that a reduction sums over are rows, and the others are groups. Memory is thus
read in order, and whatever depends on the column alone (a channel's scale, or its running sum) lies in a table on the
stack, which a tile of columns keeps small enough for the first-level cache.

A staged nest passes over a group's rows and columns once for each stage, while they are still in the cache. A costly
value that a later pass needs again, such as an exponential, waits in a buffer.

A task's bounds are data, so one kernel serves every batch size. Its arguments are the address of the tasks, the
inputs, the outputs and, if tasks share a reduction, an array for each word of its partial results.
"""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from minidl.codegen.contraction_nests import contraction_nest
from minidl.codegen.dependence import dependence
from minidl.codegen.index import Counter, Index, counters_of
from minidl.codegen.nest import Nest, Result, by_patches, nest_of, reductions_among
from minidl.devices.cpu import reuse
from minidl.devices.cpu.builder import I64, Builder, Value
from minidl.devices.cpu.emit import Memory, Point, is_run
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.primitives import stored_as
from minidl.devices.cpu.reductions import Reduction, Table
from minidl.devices.cpu.schedule import LEAST_COLUMNS, Loops, Task, loops_of, tasks_of, widest_tile
from minidl.ir import expr
from minidl.ir.dtypes import DType
from minidl.ir.expr import Expr
from minidl.ir.layout import dense_strides
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.support.sizes import power_of_two_above

TABLE_BYTES = 2**15  # Of the stack, for the tables. As much again is for the values kept between stages.
WORTH_OPTIMISING = 2**11  # Vector operations. Fewer take about a microsecond anyway, and compile five times as fast.


class GeneratedKernel(NamedTuple):
    """A kernel's LLVM IR, with what is needed to launch it and to merge its partial results."""

    source: str
    tasks: list[Task]
    loops: Loops
    parts: int  # The number of partial results behind each result. With 1, tasks write the outputs themselves.
    reductions: dict[tuple[int, ...], Reduction]  # Those that write outputs, by their outputs.


class _Accumulation(NamedTuple):
    """A reduction in a kernel. It has several terms at a point that is a patch of cells."""

    reduction: Reduction
    result: Result
    terms: list[Expr]


def generate(problem: Problem, isa: Isa) -> GeneratedKernel:
    """Return the kernel for a problem that a nest can hold."""
    writer = _Writer(problem, isa)
    reductions = {each.result.outputs: each.reduction for each in writer.accumulations if each.result.outputs}
    return GeneratedKernel(writer.source(), writer.tasks, writer.loops, writer.parts, reductions)


def _nest(problem: Problem) -> Nest:
    # The nest sees masks as plain bools, and a Point knows which of them are packed.
    unpacked = problem._replace(inputs=tuple(spec._replace(bits=False) for spec in problem.inputs))
    nest = contraction_nest(problem) if problem.op.contraction else nest_of(unpacked)
    return by_patches(nest, problem) if len(nest.shape) > 2 and nest.shape[1] > 1 and nest.order[-1] == 1 else nest


def _with_offsets(nest: Nest, outputs: Sequence[Spec]) -> list[Result]:
    """Return the nest's results, with the `at` of each that writes an output replaced by its one offset there."""
    results = []
    for result in nest.body(counters_of(nest.shape)):
        if result.outputs:
            result = result._replace(at=(result.offset_in(outputs),))
        results.append(result)
    return results


def _accumulations(results: Sequence[Result], outputs: Sequence[Spec]) -> list[_Accumulation]:
    found = []
    for terms in reductions_among(results):
        first = terms[0]
        dtype = outputs[first.outputs[0]].dtype if first.outputs else first.value.dtype
        found.append(_Accumulation(Reduction(first.kind, dtype), first, [term.value for term in terms]))
    return found


class _Writer:
    """Chooses a nest's loops, tables and tasks when it is made, and writes its code in `source`."""

    def __init__(self, problem: Problem, isa: Isa) -> None:
        self.b, self.input_specs, self.output_specs = Builder(isa), problem.inputs, problem.outputs
        nest = _nest(problem)
        self.results = results = _with_offsets(nest, self.output_specs)
        self.accumulations = _accumulations(results, self.output_specs)
        stages = range(1 + max(result.stage for result in results if result.kind != "row"))
        self.passes = [[each for each in results if each.stage == n and each.kind != "row"] for n in stages]

        values = [result.value for result in results]
        nodes = [node for node in expr.walk(values) if node.op in ("index", "load")]
        indices = [node.value if node.op == "index" else node.value.offset for node in nodes]
        self.loops = loops = loops_of(nest, [*indices, *(offset for result in results for offset in result.at)])
        self.lane, width = loops.columns
        packed = any(spec.bits for spec in (*self.input_specs, *self.output_specs))
        self.lanes = min(max(isa.lanes(4), 8 if packed else 1), power_of_two_above(width))

        # A total changes with what the reduction keeps, and with a counter that is set once its stage is over.
        names = [counter.name for counter in (*loops.groups, *loops.rows, loops.columns)]
        kept = {counter.name for counter in loops.groups} | (set() if loops.columns_reduced else {self.lane})
        totals = {total: frozenset({*kept, _after(each.stage)}) for each in results for total in each.totals}
        joined = {f"i{axis}" for axis in range(len(nest.shape))}.difference(names)  # Another counter runs over these.
        found = dependence(values, self.lane, totals.__getitem__)
        self.depends = {node: counters - joined for node, counters in found.items()}

        self._choose_tables(several_loops=len(names) > 1, whole_width=nest.staged and loops.columns_reduced)
        work = reuse.instructions(self.depends, self.depends, self.lane) + 2 * len(results)
        widest = widest_tile(loops, self._table_bytes(), TABLE_BYTES, nest.staged)
        self.tasks, self.parts = tasks_of(loops, work, widest, whole_rows=nest.staged)
        self.optimised = math.prod(loops.extents) * work >= WORTH_OPTIMISING * self.lanes
        # Where addresses spell out the width anyway, so does the loop.
        self.one_tile = width <= self.lanes or ((len(names) > 1 or nest.staged) and self.tasks[0].end_column == width)
        self.tile = width if self.one_tile else widest or 0

    def _choose_tables(self, several_loops: bool, whole_width: bool) -> None:
        """Choose the values that are tabulated once a task, and those tabulated once a group, before each pass."""
        roots = [[result.value for result in results] for results in self.passes]
        self.task_tabled = reuse.per_column([*itertools.chain(*roots)], self.depends, self.lane, ()) * several_loops
        column_bytes = sum(node.dtype.itemsize for node in self.task_tabled)
        if whole_width and column_bytes * self.loops.columns.size > TABLE_BYTES:
            self.task_tabled = []
        self.stage_tabled: list[list[Expr]] = [[] for _ in range(len(roots) + 1)]
        if self.loops.columns_reduced:
            return
        fixed = [*(counter.name for counter in self.loops.groups), *map(_after, range(len(roots)))]
        seen = set(self.task_tabled)
        for stage in range(1, len(roots)):
            totals = [total for each in self.passes[stage - 1] for total in each.totals]
            wanted = dict.fromkeys([*totals, *reuse.per_column(roots[stage], self.depends, self.lane, fixed)])
            self.stage_tabled[stage] = [node for node in wanted if node not in seen]
            seen.update(wanted)

    def _tabled(self) -> list[Expr]:
        return [*self.task_tabled, *itertools.chain(*self.stage_tabled)]

    def _table_bytes(self) -> int:
        """Return how much of the stack each column of a tile takes."""
        states = [] if self.loops.columns_reduced else [each.reduction for each in self.accumulations]
        return sum(node.dtype.itemsize for node in self._tabled()) + sum(r.held.itemsize * r.words for r in states)

    # The kernel's frame

    def source(self) -> str:
        b, loops, slots = self.b, self.loops, itertools.count(1)
        bounds = b.pointer(0, I64) + b.task * len(Task._fields)
        first_group, end_group, self.first_row, self.end_row, *tile, self.destination = (
            b.load(bounds + n) for n in range(len(Task._fields))
        )
        self.start, self.end = (b.constant(I64, n) for n in (0, loops.columns.size)) if self.one_tile else tile
        inputs, self.outputs = (
            [Memory(b.pointer(next(slots), stored_as(spec.dtype)), spec) for spec in specs]
            for specs in (self.input_specs, self.output_specs)
        )
        self.partials = {
            result.outputs: [b.pointer(next(slots), stored_as(reduction.held)) for _ in range(reduction.words)]
            for reduction, result, _ in self.accumulations
            if self.parts > 1
        }
        length = self.lanes if loops.columns_reduced else self.tile
        self.states = {result: self._table(r.held, length, r.words) for r, result, _ in self.accumulations}
        self.tables = {node: self._table(node.dtype, self.tile) for node in self._tabled()}
        self.filled: list[Expr] = []  # The values whose tables the code written so far has filled.
        self.buffers = self._buffers()

        top = Point(b, inputs, self.depends, self.lane).hoist()
        tile_width = self.tasks[0].end_column
        if len(self.passes) > 1 and loops.rows and tile_width < min(loops.columns.size, LEAST_COLUMNS):
            top.down = loops.rows[-1].name
        if self.task_tabled:
            self._columns(top, partial(self._tabulate, self.task_tabled))
            self.filled += self.task_tabled
        for group in self._each("groups", top, loops.groups, first_group, end_group):
            for stage in range(len(self.passes)):
                self._begin(stage, group.within(self._counters(loops.rows, self.first_row)))
                for row in self._each("rows", group, loops.rows, self.first_row, self.end_row):
                    self._columns(row, partial(self._compute, stage))
                self._finish(stage, group)
        return b.source(self.optimised)

    def _table(self, dtype: DType, length: int, words: int = 1) -> Table:
        return Table([self.b.stack(stored_as(dtype), length) for _ in range(words)], dtype)

    def _buffers(self) -> dict[Expr, tuple[int, Memory, Index]]:
        """Return where each value that is kept between passes lies, with the pass that writes it.

        The best place is an output that only the last pass writes, as it must come into the cache anyway.
        """
        if len(self.passes) == 1:
            return {}
        stores = [each for each in self.passes[-1] if each.kind == "store" and is_run(each.at[0], self.lane)]
        spare = {each.outputs[0]: each.at[0] for each in stores if not self.output_specs[each.outputs[0]].bits}
        counters = [*self.loops.rows, Counter(self.lane, self.tile)]
        shape, room, found = tuple(counter.size for counter in counters), TABLE_BYTES, {}
        offset = Index(zip(counters, dense_strides(shape, tuple(range(len(shape)))), strict=True))
        for node, stage in reuse.across_stages(self.passes, self.depends, self.lane, self.tables).items():
            slot = next((slot for slot in spare if self.output_specs[slot].dtype == node.dtype), None)
            spec = Spec((math.prod(shape),), node.dtype)
            if slot is not None:
                found[node] = stage, self.outputs[slot], spare.pop(slot)
            elif spec.nbytes <= room:
                room -= spec.nbytes
                start = self.b.stack(stored_as(node.dtype), spec.size) + (0 if self.one_tile else -self.start)
                found[node] = stage, Memory(start, spec), offset
        return found

    def _counters(self, counters: Sequence[Counter], number: Value) -> dict[str, Value]:
        """Return the values of nested counters at the iteration with this number."""
        values = {}
        for name, size in counters[:0:-1]:
            values[name], number = self.b.binary("urem", number, size), self.b.binary("udiv", number, size)
        return values | {counter.name: number for counter in counters[:1]}

    def _each(self, name: str, outer: Point, counters: Sequence[Counter], first: Value, end: Value) -> Iterator[Point]:
        """Yield once, inside a loop if there is anything to count."""
        if not counters:
            yield outer
            return
        with self.b.loop(name, first, end) as loop:
            yield outer.within(self._counters(counters, loop.index)).hoist()

    def _columns(self, outer: Point, visit: Callable[[Point, Value], None]) -> None:
        """Visit each vector of the tile, with its position in the tables."""
        b, width = self.b, self.loops.columns.size

        def enter(column: Value, lanes: int) -> None:
            point = outer.within({self.lane: column}, lanes)
            at = column if self.one_tile else column - self.start  # A constant lets LLVM keep a table in registers.
            for node in self.filled:
                (point.values[node],) = self.tables[node].load(at, lanes)
            visit(point, at)

        if width <= self.lanes:
            return enter(self.start, width)
        whole = self.end & -self.lanes
        with b.loop("columns", self.start, whole, self.lanes) as column:
            enter(column.index, self.lanes)
        if width % self.lanes:
            with b.when(whole < self.end):
                enter(whole, width % self.lanes)

    def _tabulate(self, nodes: Sequence[Expr], point: Point, at: Value) -> None:
        for node in nodes:
            self.tables[node].store(at, [point.vector(node)])

    # One pass

    def _reducing(self, stage: int) -> list[_Accumulation]:
        return [each for each in self.accumulations if each.result.stage == stage]

    def _begin(self, stage: int, first_row: Point) -> None:
        """Empty the states of a pass's reductions."""

        def empty(point: Point, at: Value | int) -> None:
            for reduction, result, terms in self._reducing(stage):
                first = point.vector(terms[0]) if reduction.kind == "moments" else None
                lanes = self.lanes if self.loops.columns_reduced else point.lanes
                self.states[result].store(at, reduction.empty(self.b, lanes, first))

        if self.loops.columns_reduced:
            empty(first_row.within({self.lane: self.start}, 1), 0)
        elif self._reducing(stage):
            self._columns(first_row, empty)

    def _compute(self, stage: int, point: Point, at: Value) -> None:
        """Do a pass's work at one vector of columns."""
        for node, (written, memory, offset) in self.buffers.items():
            if written < stage:
                point.values[node] = point.load(memory, offset)
        for result in self.passes[stage]:  # Every value comes before any store, as an output may be an input's buffer.
            point.value(result.value)
        for node, (written, memory, offset) in self.buffers.items():
            if written == stage:
                point.store(memory, offset, point.vector(node))
        self._write(point, "store", stage)
        for reduction, result, terms in self._reducing(stage):
            states, place = self.states[result], 0 if self.loops.columns_reduced else at
            states.store(place, reduction.add(states.load(place, point.lanes), [*map(point.vector, terms)]))

    def _write(self, point: Point, kind: str, stage: int) -> None:
        for result in self.results:
            if (result.kind, result.stage) == (kind, stage):
                point.store(self.outputs[result.outputs[0]], result.at[0], point.vector(result.value))

    def _finish(self, stage: int, group: Point) -> None:
        """Hand a pass's reductions to the outputs, to the partial results, or to the stages after it."""
        if not (accumulations := self._reducing(stage)):
            return
        rows = self.end_row - self.first_row
        group.counters[_after(stage)] = rows

        def finish_columns(point: Point, at: Value) -> None:
            for each in accumulations:
                self._deliver(each, self.states[each.result].load(at, point.lanes), rows, point)
            self._write(point, "row", stage + 1)
            self._tabulate(self.stage_tabled[stage + 1], point, at)

        if not self.loops.columns_reduced:
            self._columns(group, finish_columns)
            self.filled += self.stage_tabled[stage + 1]
            return
        for each in accumulations:
            state = each.reduction.across_lanes(self.states[each.result].load(0, self.lanes))
            self._deliver(each, state, rows * (self.end - self.start), group)
        self._write(group.hoist(), "row", stage + 1)

    def _deliver(self, accumulation: _Accumulation, state: list[Value], count: Value, point: Point) -> None:
        reduction, result, _ = accumulation
        if self.partials:
            spec = Spec((self.loops.results,), reduction.held)
            for array, word in zip(self.partials[result.outputs], state, strict=True):
                point.store(Memory(array + self.destination, spec), result.at[0], word)
            return
        values = reduction.results(state, count)
        point.values.update(zip(result.totals, values, strict=False))
        for slot, value in zip(result.outputs, values, strict=False):
            point.store(self.outputs[slot], result.at[0], value)


def _after(stage: int) -> str:
    """Return the name of the counter that is set once a stage's reductions are complete."""
    return f"after stage {stage}"
