"""Staged kernels that also sum across their rows.

A few blocks each take tile after tile of whole rows. A thread meets the same places of a row in every tile, so it keeps
their sums in registers. At the end a block leaves one partial result for each place, and kernels/merge.cu merges those.
"""

import functools
from collections.abc import Iterable, Iterator

from minidl.codegen.fused import ColumnSums
from minidl.codegen.index import Index
from minidl.codegen.nest import Result, nest_of
from minidl.codegen.stages import row_of
from minidl.devices.gpu.nests.emit import LANE, Block, indented
from minidl.devices.gpu.nests.kernel import GeneratedKernel, kernel_of, merge_kernel
from minidl.devices.gpu.nests.schedule import RESIDENT_THREADS, WORDS_IN_FLIGHT, Demand
from minidl.devices.gpu.nests.solver import Generated
from minidl.devices.gpu.nests.table import Table, tabulate
from minidl.devices.gpu.nests.writer import Accumulator, Writer
from minidl.devices.gpu.target import Target
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context

HELD_WORDS = 72  # A thread's loads and sums should take about this many registers,
SPARE_WORDS = 24  # and must leave this many for the rest.
FEWEST_TILES = 2  # of a block. With one, the partial results would be as large as the terms.


class _SummingWriter(Writer):
    """Adds up the last outputs of a staged nest, where a Writer would store them."""

    def __init__(self, problem: Problem, table: Table, target: Target) -> None:
        assert isinstance(problem.op, ColumnSums)
        self.totals, first = problem.outputs, len(problem.outputs) - len(problem.op.sums)
        stores = {result.outputs[0]: result for result in table.results if result.outputs}
        self.sums = {
            slot: Accumulator(f"sum{slot}", [stores[slot]._replace(kind="sum", at=row_of(stores[slot].at, total.axes))])
            for slot, total in enumerate(problem.op.sums, first)
        }
        self.point_words = sum(each.nbytes for each in self.sums.values()) * table.lanes // 4
        super().__init__(Problem(problem.op.by_rows, problem.inputs), table, target, may_split=False)
        self.spare_words = 0
        self.own_places = self.schedule.tiling.unroll[0] * table.lanes
        self.table_size = self.schedule.threads * self.own_places

    def _demand(self) -> Demand:
        demand = super()._demand()
        self.point_words += demand.words
        return demand._replace(words=ceil_div(self.point_words * WORDS_IN_FLIGHT, HELD_WORDS))

    def is_possible(self, target: Target) -> bool:
        """Return whether rows are whole in a tile, lie as their sums do, and leave room for those."""
        table = self.table
        if table.rows != (0,) or self.transposes or table.row_start is not None or not self.holds_whole_rows:
            return False
        place = Index.counting("x0", table.counts[0]) * table.lanes + Index.counting(LANE, table.lanes)
        registers = target.registers // max(self.schedule.threads, RESIDENT_THREADS)
        has_registers = self.main.points * self.point_words + SPARE_WORDS <= registers
        table_bytes = self.table_size * sum({each.nbytes for each in self.sums.values()})
        in_step = all(each.terms[0].offset_in(self.totals) == place for each in self.sums.values())
        return in_step and has_registers and table_bytes <= target.shared_bytes * 2 // 3

    def _write(self, stores: Iterable[Result], body: Block) -> list[str]:
        stores = list(stores)
        for result in (result for result in stores if result.outputs[0] in self.sums):
            own = f"{self.sums[result.outputs[0]].name}[u / {self.main.own_columns} * LANES + {LANE}]"
            body.lines.append(f"EACH({LANE}, LANES) {own}.add({body.value(result.value)});")
        return super()._write((result for result in stores if result.outputs[0] not in self.sums), body)

    def body(self) -> list[str]:
        lines = [f"{each.type} {each.name}[{self.own_places}] = {{}};" for each in self.sums.values()]
        lines += indented("EACH_ROW_TILE(BACKWARDS)", ["const u32 tile = row_tile;", *super().body()])
        width = self.table.dimensions[0].extent
        for each in self.sums.values():
            lines.append(f"merge_across_columns({each.name}, {each.name}_partials + split * {width}, {width});")
        return lines

    def pointers(self) -> list[str]:
        named, sums = super().pointers(), self.sums.values()
        return named + [
            f"{each.type}* {each.name}_partials = ({each.type}*)job.pointers[{n}];"
            for n, each in enumerate(sums, len(named))
        ]


@functools.lru_cache(maxsize=256)
def _kernel(problem: Problem, target: Target) -> GeneratedKernel | None:
    assert isinstance(problem.op, ColumnSums)
    by_rows = Problem(problem.op.by_rows, problem.inputs)
    writer = _SummingWriter(problem, tabulate(nest_of(by_rows), by_rows), target)
    if not writer.is_possible(target):
        return None
    kernel, schedule = kernel_of(writer, target), writer.schedule
    blocks = min(target.multiprocessors * schedule.resident_blocks, ceil_div(schedule.tiles, FEWEST_TILES))
    return kernel._replace(
        sections=kernel.sections | {"headers": ['#include "column_sums.cuh"']},
        constants=kernel.constants | {"SPLIT": True},
        schedule=schedule._replace(tiles=1, row_tiles=schedule.tiles, splits=blocks),
        merge=merge_kernel(problem, list(writer.sums.values()), blocks, target, fixed_sizes=True),
    )


class SummedColumns(Generated):
    ops = (ColumnSums,)

    def suits(self, problem: Problem, context: Context) -> bool:
        return context.fixed_sizes  # Its code has the sizes in it.

    def refusal(self, problem: Problem, context: Context) -> str | None:
        too_long = "its rows are too long for a block's registers, or are not contiguous"
        return super().refusal(problem, context) or (None if _kernel(problem, self.target) else too_long)

    def kernel(self, problem: Problem, context: Context, configuration: object) -> GeneratedKernel:
        kernel = _kernel(problem, self.target)
        assert kernel is not None
        return kernel

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield next(super().candidates(problem, context))
