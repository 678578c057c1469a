"""Matrix products with any strides, stacks and element type, in one launch and with no workspace.

A task computes a block of rows by one panel of columns, of one matrix of the stack. For each stretch of the inner axis
it packs that panel of `b` on its own stack, and multiplies it by the rows of `a` where they lie. The sums stay on the
stack too, in at least 32 bits, until the epilogue stores them.
"""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from minidl.codegen.contraction import Contraction
from minidl.codegen.matrices import Gemm
from minidl.core.device import Buffer, Launch
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.builder import Pointer, Value
from minidl.devices.cpu.epilogue import Epilogue, EpilogueEmitter
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.primitives import from_memory, stored_as, to_memory
from minidl.devices.cpu.tiles import Matrix, Tile, TileBuilder, best_tiles
from minidl.ir.dtypes import HALVES, DType, widened
from minidl.ir.operation import Problem
from minidl.ops.products import Matmul
from minidl.support.sizes import ceil_div, even_block, round_up
from minidl.tuning.solver import Candidate, Context, Solver

PANEL_BYTES = 24 * 1024  # A packed panel stays in the first-level cache.
SUMS_BYTES = 64 * 1024  # More rows repay the packing better, but a thread's stack is small.
LEAST_TILES = 8  # A task has this many, even if that leaves threads idle, as packing costs about as much as two.
SHORT_BATCH = 192  # Rows. More repay packing ahead.
LARGE_SIDE = 256
WIDENED_ROWS = 16  # This many lanes hold a column of any tile.


def reads_large_operand_once(gemm: Gemm) -> bool:
    """Return whether a short batch meets large weights. Packing those ahead would cost two more passes over them."""
    return gemm.b.down == 1 and gemm.rows <= SHORT_BATCH and min(gemm.inner, gemm.columns) >= LARGE_SIDE


class Blocking(NamedTuple):
    tile: Tile
    width: int  # The columns in a panel.
    rows: int  # The rows in a task.
    depth: int  # The length of a stretch of the inner axis.

    def tasks(self, gemm: Gemm) -> int:
        return gemm.matrices * ceil_div(gemm.rows, self.rows) * ceil_div(gemm.columns, self.width)


def _blocking(machine: Machine, gemm: Gemm, itemsize: int, tile: Tile) -> Blocking:
    lanes = machine.isa.lanes(itemsize)
    width = tile.vectors * lanes
    blocks = ceil_div(2 * machine.threads, gemm.matrices * ceil_div(gemm.columns, width))
    most_rows = min(SUMS_BYTES // (width * itemsize), max(ceil_div(gemm.rows, blocks), LEAST_TILES * tile.rows))
    depth = min(even_block(gemm.inner, PANEL_BYTES // (width * itemsize), lanes), gemm.inner)
    return Blocking(tile, width, even_block(gemm.rows, most_rows, tile.rows), depth)


class _ProductBuilder(TileBuilder):
    """Builds the kernel of one product. Its arguments are `a`, `b`, the first output, and those of the epilogue."""

    def __init__(self, machine: Machine, gemm: Gemm, dtype: DType, blocking: Blocking) -> None:
        super().__init__(machine.isa, widened(dtype).itemsize)
        self.gemm, self.dtype, self.blocking = gemm, dtype, blocking
        self.room = round_up(blocking.depth, self.lanes)  # A stretch is copied in whole vectors.
        self.panel = self.stack(self.element, self.room * blocking.width)
        self.sums = self.stack(self.element, blocking.rows * blocking.width)

    def read(self, pointer: Pointer, mask: Value | int | None, lanes: int | None = None) -> Value:
        return from_memory(self.load(pointer, lanes or self.lanes, mask), self.dtype)

    def pack_panel(self, start: Pointer, first_column: Value, depth: Value | int) -> None:
        """Copy a stretch of the panel's columns from `b`. Lanes past its last column hold what nothing keeps."""
        gemm, width, lanes = self.gemm, self.blocking.width, self.lanes
        with self.loop("vectors", 0, width, lanes) as vector:
            column, target = first_column + vector.index, self.panel + vector.index
            if gemm.b.across == 1:
                with self.loop("rows", 0, depth) as row:
                    values = self.read(
                        start + row.index * gemm.b.down + column, self.tail_mask(column, gemm.columns, width)
                    )
                    self.store(target + row.index * width, values)
            else:
                columns = [start + self.minimum(column + n, gemm.columns - 1) * gemm.b.across for n in range(lanes)]
                with self.loop("squares", 0, depth, lanes) as row:
                    mask = depth - row.index if gemm.inner % lanes else None
                    square = self.transposed([self.read(each + row.index, mask) for each in columns])
                    for n, values in enumerate(square):
                        self.store(target + (row.index + n) * width, values)

    def fetch_share(self, start: Pointer, tile: Value) -> None:
        """Prefetch one tile's share of the stretch that is packed next, so that packing need not wait for memory."""
        blocking = self.blocking
        share = ceil_div(blocking.width, ceil_div(blocking.rows, blocking.tile.rows))
        with (
            self.loop("columns", tile * share, self.minimum((tile + 1) * share, blocking.width)) as column,
            self.loop("lines", 0, blocking.depth, self.line) as at,
        ):
            self.prefetch(start + column.index * self.gemm.b.across + at.index)

    def rows_of_tile(self, start: Pointer, first: Value, depth: Value | int) -> tuple[list[Pointer], int]:
        """Return where a tile's rows of `a` begin, and the step along them. 16-bit floats are widened first."""
        gemm, count = self.gemm, self.blocking.tile.rows
        rows = [start + self.minimum(first + n, gemm.rows - 1) * gemm.a.down for n in range(count)]
        if self.dtype not in HALVES:
            return rows, gemm.a.across
        copy = self.stack(self.element, WIDENED_ROWS * self.room)
        if gemm.a.across != 1:
            with self.loop("columns", 0, depth) as column:
                values = self.read(rows[0] + column.index * gemm.a.across, gemm.rows - first, WIDENED_ROWS)
                self.store(copy + column.index * WIDENED_ROWS, values)
            return [copy + n for n in range(count)], WIDENED_ROWS
        with self.loop("vectors", 0, depth, self.lanes) as at:
            mask = depth - at.index if gemm.inner % self.lanes else None
            for n, row in enumerate(rows):
                self.store(copy + n * self.room + at.index, self.read(row + at.index, mask))
        return [copy + n * self.room for n in range(count)], 1

    def accumulate(self, a: Pointer, b: Pointer, first_row: Value, rows: Value, first_column: Value) -> None:
        """Leave the task's block of the product in `sums`."""
        gemm, (tile, width, _, stretch) = self.gemm, self.blocking
        with self.loop("stretches", 0, gemm.inner, stretch) as inner:
            depth = self.minimum(gemm.inner - inner.index, stretch) if gemm.inner % stretch else stretch
            self.pack_panel(b + inner.index * gemm.b.down, first_column, depth)
            following = self.select(inner.index + stretch < gemm.inner, inner.index + stretch, width * gemm.b.across)
            with self.loop("tiles", 0, rows, tile.rows) as row:
                if reads_large_operand_once(gemm):
                    self.fetch_share(b + first_column * gemm.b.across + following, row.index // tile.rows)
                lefts, step = self.rows_of_tile(a + inner.index * gemm.a.across, first_row + row.index, depth)
                cells = [self.sums + row.index * width + n * self.lanes for n in range(tile.rows * tile.vectors)]
                sums = self.product([self.zero] * len(cells), lefts, Matrix(self.panel, width), depth, step)
                if stretch < gemm.inner:
                    with self.when(inner.index > 0, sums) as sums:
                        sums[:] = [each + self.load(cell, self.lanes) for each, cell in zip(sums, cells, strict=True)]
                for cell, value in zip(cells, sums, strict=True):
                    self.store(cell, value)


def epilogue_of(problem: Problem, gemm: Gemm) -> Epilogue | None:
    return Epilogue.of(problem, len(problem.inputs[0].shape) - 1 - gemm.swapped)


@functools.lru_cache(maxsize=kernel_cache.KEPT_KERNELS)
def _source(machine: Machine, problem: Problem, blocking: Blocking) -> str:
    gemm, dtype, output_dtype = Gemm.of(problem.core), problem.inputs[0].dtype, problem.outputs[0].dtype
    k, epilogue = _ProductBuilder(machine, gemm, dtype, blocking), epilogue_of(problem, gemm)
    emitter = EpilogueEmitter(k, epilogue, 3) if epilogue else None
    blocks, panels = ceil_div(gemm.rows, blocking.rows), ceil_div(gemm.columns, blocking.width)
    _, *matrix, block, panel = k.unravel(k.task, *(axis.size for axis in gemm.stack), blocks, panels)
    a, b, y = (sum(index * axis.strides[n] for index, axis in zip(matrix, gemm.stack, strict=True)) for n in range(3))
    first_row, first_column = block * blocking.rows, panel * blocking.width
    rows = k.minimum(gemm.rows - first_row, blocking.rows)
    columns = k.minimum(gemm.columns - first_column, blocking.width)
    k.accumulate(k.pointer(0, stored_as(dtype)) + a, k.pointer(1, stored_as(dtype)) + b, first_row, rows, first_column)

    def store(row: Value, column: Value, mask: int | None) -> None:
        value = k.load(k.sums + row * blocking.width + column, k.lanes)
        offset = (first_row + row) * gemm.y.down + first_column + column + y
        value = emitter.apply(value, first_column + column, offset, mask) if emitter else value
        k.store(output + offset, to_memory(value, output_dtype), mask)

    # Only a row's last vector has a mask, as some processors take many times as long over a masked store.
    output, whole = k.pointer(2, stored_as(output_dtype)), columns & -k.lanes
    with k.loop("results", 0, rows) as row:
        with k.loop("vectors", 0, whole, k.lanes) as vector:
            store(row.index, vector.index, None)
        if gemm.columns % k.lanes:
            with k.when(whole < columns):
                store(row.index, whole, gemm.columns % k.lanes)
    return k.source()


class ProductSolver(Solver):
    """Runs a matrix product as one kernel, whose arguments are `a`, `b`, the first output and the epilogue's."""

    engine = "jit"
    ops = (Matmul, Contraction)

    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    @abstractmethod
    def kernel(self, problem: Problem, candidate: Candidate) -> tuple[str, int]:
        """Return the kernel's source, and its number of tasks."""

    def suits(self, problem: Problem, context: Context) -> bool:
        op = problem.op
        if not isinstance(problem.core.op, Matmul) or (isinstance(op, Contraction) and any(op.prologues)):
            return False
        epilogue = epilogue_of(problem, Gemm.of(problem.core))
        return epilogue is None or epilogue.fits_tiles()

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [self.kernel(problem, candidate)[0]]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        swapped, (source, tasks) = Gemm.of(problem.core).swapped, self.kernel(problem, candidate)
        buffers = (inputs[swapped], inputs[not swapped], outputs[0], *inputs[2:], *outputs[1:])
        addresses = [buffer.address for buffer in buffers]
        return threads.launch(kernel_cache.load(source, self.isa), addresses, tasks, buffers)


class TiledProducts(ProductSolver):
    """Runs any matrix product that has no prologue. A configuration is its register tile."""

    def __init__(self, machine: Machine) -> None:
        super().__init__(machine.isa)
        self.machine = machine

    def _blocking(self, problem: Problem, tile: Any) -> Blocking:
        return _blocking(self.machine, Gemm.of(problem.core), widened(problem.inputs[0].dtype).itemsize, Tile(*tile))

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        gemm, itemsize = Gemm.of(problem.core), widened(problem.inputs[0].dtype).itemsize
        for tile in best_tiles(self.isa, itemsize, gemm.columns, gemm.rows)[:2]:
            yield Candidate(f"tiled gemm {tile.rows}x{self._blocking(problem, tile).width}", 0, tuple(tile))

    def kernel(self, problem: Problem, candidate: Candidate) -> tuple[str, int]:
        blocking = self._blocking(problem, candidate.configuration)
        return _source(self.machine, problem, blocking), blocking.tasks(Gemm.of(problem.core))
