"""Writing a nest's kernel. The package explains groups, rows and columns."""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from minidl.devices.cpu import kernel_cache
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm.builder import Builder
from minidl.devices.cpu.llvm.primitives import stored_as
from minidl.devices.cpu.llvm.sizes import Size, Sizes
from minidl.devices.cpu.llvm.values import I64, Value
from minidl.devices.cpu.nests.emit import Memory, Point
from minidl.devices.cpu.nests.plan import Accumulation, Plan, across_stages, after
from minidl.devices.cpu.nests.reductions import Reduction, Table
from minidl.devices.cpu.nests.schedule import (
    LEAST_COLUMNS,
    Loops,
    Task,
    tasks_of,
    widest_table,
    widest_tile,
    widest_transposed,
)
from minidl.devices.cpu.nests.signature import Counters, Offset, Operand, signature_of
from minidl.ir.dtypes import DType
from minidl.ir.expr import Expr
from minidl.ir.operation import Problem
from minidl.support.sizes import power_of_two_above

TABLE_BYTES = 2**15  # Of the stack, for the tables. As much again is for the values kept between stages.
LEAST_ROOM = 2**11  # Points. With open sizes a row's room on the stack is a power of two, from this one on.
WORTH_OPTIMISING = 2**11  # Vector operations. Fewer take about a microsecond anyway, and compile five times as fast.
_ROW_START = "start of the row"  # The counter that places a row among the values kept on the stack.


class GeneratedKernel(NamedTuple):
    """A kernel's LLVM IR, with what is needed to launch it and to merge its partial results."""

    source: str
    sizes: list[int]
    tasks: list[Task]
    loops: Loops
    parts: int  # The number of partial results behind each result. With 1, tasks write the outputs themselves.
    reductions: dict[tuple[int, ...], Reduction]  # Those that write outputs, by their outputs.


class _Frame(NamedTuple):
    """What a kernel's code takes from its tasks."""

    one_tile: bool  # Whether every task has all the columns, whose number is in the code.
    tile: int  # The columns that the tables have room for.
    points: int  # The room that a value takes if it is kept between passes.
    parts: Size  # In the code, only whether it is 1 matters.
    first_partial: int  # The slot of the first array of partial results.
    fetches_down: bool
    optimised: bool


def generate(problem: Problem, isa: Isa, fixed_sizes: bool = False) -> GeneratedKernel:
    """Return the kernel for a problem that a nest can hold."""
    first_size = 1 + len(problem.inputs) + len(problem.outputs)
    sizes = Sizes(fixed_sizes, first_size)
    signature, loops = signature_of(problem, sizes, isa.lanes(4))
    plan, staged, (_, rows, width) = _plan(signature, isa), signature.staged, loops.extents
    widest = widest_tile(loops, plan.column_bytes, TABLE_BYTES, staged)
    in_task = widest_transposed(loops, widest) if plan.transposes else widest
    tasks, parts = tasks_of(loops, plan.work, in_task, whole_rows=staged)
    has_many_passes, first_tile = len(plan.passes) > 1 and bool(loops.rows), tasks[0].end_column
    if fixed_sizes:
        # Where addresses spell out the width anyway, so does the loop.
        one_tile = width <= plan.lanes or ((plan.has_outer_loops or staged) and first_tile == width)
        tile = width if one_tile else widest or 0
        fetches_down = has_many_passes and first_tile < min(width, LEAST_COLUMNS)
        optimised = math.prod(loops.extents) * plan.work >= WORTH_OPTIMISING * plan.lanes
        frame = _Frame(one_tile, tile, rows * tile, min(parts, 2), first_size, fetches_down, optimised)
    else:
        tile = signature.width or (widest_table(plan.column_bytes, TABLE_BYTES) if widest else _room(width * staged))
        points = _room(rows * min(width, widest or width) * staged)
        given = sizes.open(parts) if plan.reductions else 1
        fetches_down = has_many_passes and not (signature.width or loops.columns_reduced)
        frame = _Frame(bool(signature.width), tile, points, given, first_size + len(sizes.words), fetches_down, True)
    return GeneratedKernel(_source(plan, frame), sizes.words, tasks, loops, parts, plan.reductions)


def _room(points: int) -> int:
    """Return the room for a number of points that is not in the code. Twice TABLE_BYTES stands for any larger."""
    return power_of_two_above(min(max(points, LEAST_ROOM), 2 * TABLE_BYTES))


_plan = functools.lru_cache(maxsize=kernel_cache.KEPT_KERNELS)(Plan)


@functools.lru_cache(maxsize=kernel_cache.KEPT_KERNELS)
def _source(plan: Plan, frame: _Frame) -> str:
    return _Writer(plan, frame).source()


class _Writer:
    """Writes a kernel's code."""

    def __init__(self, plan: Plan, frame: _Frame) -> None:
        self.b, self.plan, self.frame, self.signature = Builder(plan.isa), plan, frame, plan.signature
        self.lane, self.lanes = plan.signature.lane, plan.lanes

    # The kernel's frame

    def source(self) -> str:
        b, plan, frame, signature, slots = self.b, self.plan, self.frame, self.signature, itertools.count(1)
        bounds = b.pointer(0, I64) + b.task * len(Task._fields)
        first_group, end_group, self.first_row, self.end_row, *tile, self.destination = (
            b.load(bounds + n) for n in range(len(Task._fields))
        )
        self.start, self.end = (b.constant(I64, n) for n in (0, frame.tile)) if frame.one_tile else tile
        inputs, self.outputs = (
            [Memory(b.pointer(next(slots), stored_as(operand.dtype)), operand) for operand in operands]
            for operands in (signature.inputs, signature.outputs)
        )
        slots = itertools.count(frame.first_partial)
        self.partials = {
            outputs: [b.pointer(next(slots), stored_as(reduction.held)) for _ in range(reduction.words)]
            for outputs, reduction in plan.reductions.items()
            if frame.parts != 1
        }
        length = self.lanes if signature.columns_reduced else frame.tile
        self.states = {action: self._table(r.held, length, r.words) for r, action, _ in plan.accumulations}
        is_too_wide = signature.staged and signature.columns_reduced and plan.column_bytes * frame.tile > TABLE_BYTES
        task_tabled = [] if is_too_wide else plan.task_tabled
        tabled = itertools.chain(task_tabled, *plan.stage_tabled)
        self.tables = {node: self._table(node.dtype, frame.tile) for node in tabled}
        self.filled: list[Expr] = []  # The values whose tables the code written so far has filled.
        self.buffers = self._buffers()

        top = Point(b, inputs, plan.depends, self.lane).hoist()
        top.down = signature.rows[-1][0] if frame.fetches_down else None
        if task_tabled:
            self._columns(top, partial(self._tabulate, task_tabled))
            self.filled += task_tabled
        for _, group in self._each("groups", top, signature.groups, first_group, end_group):
            for stage in range(len(plan.passes)):
                self._begin(stage, group.within(self._counters(signature.rows, self.first_row)))
                for number, row in self._each("rows", group, signature.rows, self.first_row, self.end_row):
                    if self.buffers:
                        row = row.within({_ROW_START: number * (self.end - self.start) - self.start})
                    self._columns(row, partial(self._compute, stage))
                self._finish(stage, group)
        return b.source(frame.optimised)

    def _table(self, dtype: DType, length: int, words: int = 1) -> Table:
        return Table([self.b.stack(stored_as(dtype), length) for _ in range(words)], dtype)

    def _buffers(self) -> dict[Expr, tuple[int, Memory, Offset]]:
        """Return where each value that is kept between passes lies, with the pass that writes it.

        The best place is an output that only the last pass writes, as it must come into the cache anyway.
        """
        passes, outputs, lane = self.plan.passes, self.signature.outputs, self.lane
        if len(passes) == 1:
            return {}
        stores = [each for each in self.signature.actions if (each.kind, each.stage) == ("store", len(passes) - 1)]
        runs = {each.outputs[0]: each.offset for each in stores if each.offset.step(lane) == 1}
        spare = {slot: offset for slot, offset in runs.items() if not outputs[slot].bits}
        on_stack, room, found = Offset(((_ROW_START, 1), (lane, 1)), 0, frozenset({_ROW_START, lane})), TABLE_BYTES, {}
        for node, stage in across_stages(passes, self.plan.depends, lane, self.tables).items():
            slot = next((slot for slot in spare if outputs[slot].dtype == node.dtype), None)
            if slot is not None:
                self.outputs[slot] = self.outputs[slot]._replace(operand=outputs[slot]._replace(is_large=False))
                found[node] = stage, self.outputs[slot], spare.pop(slot)
            elif (nbytes := self.frame.points * node.dtype.itemsize) <= room:
                room -= nbytes
                memory = Memory(self.b.stack(stored_as(node.dtype), self.frame.points), Operand(node.dtype))
                found[node] = stage, memory, on_stack
        return found

    def _counters(self, counters: Counters, number: Value) -> dict[str, Value]:
        """Return the values of nested counters at the iteration with this number."""
        values = {}
        for name, size in counters[:0:-1]:
            values[name], number = self.b.remainder(number, size), self.b.divided(number, size)
        return values | {name: number for name, _ in counters[:1]}

    def _each(
        self, name: str, outer: Point, counters: Counters, first: Value, end: Value
    ) -> Iterator[tuple[Value | int, Point]]:
        """Yield an iteration's number and its point once, inside a loop if there is anything to count."""
        if not counters:
            yield 0, outer
            return
        with self.b.loop(name, first, end) as loop:
            yield loop.index, outer.within(self._counters(counters, loop.index)).hoist()

    def _columns(self, outer: Point, visit: Callable[[Point, Value], None]) -> None:
        """Visit each vector of the tile, with its position in the tables."""
        b, width = self.b, self.signature.width

        def enter(column: Value, lanes: int, count: Value | None = None) -> None:
            point = outer.within({self.lane: column}, lanes)
            point.tail = None if count is None else (count, b.first_lanes(count, lanes))
            at = column if self.frame.one_tile else column - self.start  # A constant keeps a table in registers.
            for node in self.filled:
                (point.values[node],) = self.tables[node].load(at, lanes)
            visit(point, at)

        if width is not None and width <= self.lanes:
            return enter(self.start, width)
        whole = self.end & -self.lanes
        with b.loop("columns", self.start, whole, self.lanes) as column:
            enter(column.index, self.lanes)
        if width is None:
            with b.when(whole < self.end):
                enter(whole, self.lanes, self.end - whole)
        elif width % self.lanes:
            with b.when(whole < self.end):
                enter(whole, width % self.lanes)

    def _tabulate(self, nodes: Sequence[Expr], point: Point, at: Value) -> None:
        for node in nodes:
            self.tables[node].store(at, [point.vector(node)])

    # One pass

    def _reducing(self, stage: int) -> list[Accumulation]:
        return [each for each in self.plan.accumulations if each.action.stage == stage]

    def _begin(self, stage: int, first_row: Point) -> None:
        """Empty the states of a pass's reductions."""

        def empty(point: Point, at: Value | int) -> None:
            for reduction, action, terms in self._reducing(stage):
                first = point.vector(terms[0]) if reduction.kind == "moments" else None
                lanes = self.lanes if self.signature.columns_reduced else point.lanes
                self.states[action].store(at, reduction.empty(self.b, lanes, first))

        if self.signature.columns_reduced:
            empty(first_row.within({self.lane: self.start}, 1), 0)
        elif self._reducing(stage):
            self._columns(first_row, empty)

    def _compute(self, stage: int, point: Point, at: Value) -> None:
        """Do a pass's work at one vector of columns."""
        for node, (written, memory, offset) in self.buffers.items():
            if written < stage:
                point.values[node] = point.load(memory, offset)
        # Every value comes before any store, as an output may be an input's buffer.
        for root in self.plan.passes[stage]:
            point.value(root)
        for node, (written, memory, offset) in self.buffers.items():
            if written == stage:
                point.store(memory, offset, point.vector(node))
        self._write(point, "store", stage)
        for reduction, action, terms in self._reducing(stage):
            states, place = self.states[action], 0 if self.signature.columns_reduced else at
            before = states.load(place, point.lanes)
            updated = reduction.add(before, [*map(point.vector, terms)])
            if point.tail is not None and self.signature.columns_reduced:
                updated = [self.b.select(point.tail[1], *pair) for pair in zip(updated, before, strict=False)]
            states.store(place, updated)

    def _write(self, point: Point, kind: str, stage: int) -> None:
        actions = [action for action in self.signature.actions if (action.kind, action.stage) == (kind, stage)]
        for action in actions:
            memory = self.outputs[action.outputs[0]]
            if not memory.operand.is_interleaved or point.lanes == 1:
                point.store(memory, action.offset, point.vector(action.value))
            elif action is (run := [each for each in actions if each.outputs == action.outputs])[0]:
                point.store_interleaved(memory, action.offset, [point.vector(each.value) for each in run])

    def _finish(self, stage: int, group: Point) -> None:
        """Hand a pass's reductions to the outputs, to the partial results, or to the stages after it."""
        if not (accumulations := self._reducing(stage)):
            return
        rows, tabled = self.end_row - self.first_row, self.plan.stage_tabled[stage + 1]
        group.counters[after(stage)] = rows

        def finish_columns(point: Point, at: Value) -> None:
            for each in accumulations:
                self._deliver(each, self.states[each.action].load(at, point.lanes), rows, point)
            self._write(point, "row", stage + 1)
            self._tabulate(tabled, point, at)

        if not self.signature.columns_reduced:
            self._columns(group, finish_columns)
            self.filled += tabled
            return
        for each in accumulations:
            state = each.reduction.across_lanes(self.states[each.action].load(0, self.lanes))
            self._deliver(each, state, rows * (self.end - self.start), group)
        self._write(group.hoist(), "row", stage + 1)

    def _deliver(self, accumulation: Accumulation, state: list[Value], count: Value, point: Point) -> None:
        (reduction, action, _), parts = accumulation, self.b.size(self.frame.parts)

        def as_partial_result() -> None:
            for array, word in zip(self.partials[action.outputs], state, strict=True):
                point.store(Memory(array + self.destination, Operand(reduction.held)), action.offset, word)

        def as_result() -> None:
            values = reduction.results(state, count)
            point.values.update(zip(action.totals, values, strict=False))
            for slot, value in zip(action.outputs, values, strict=False):
                point.store(self.outputs[slot], action.offset, value)

        if isinstance(parts, int):
            return as_result() if parts == 1 else as_partial_result()
        for condition, deliver in ((parts > 1, as_partial_result), (parts <= 1, as_result)):
            with self.b.when(condition):
                deliver()
