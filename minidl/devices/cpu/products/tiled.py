"""Matrix products with any strides, stacks and element type, in one launch and with no workspace.

A task computes a block of rows by one panel of columns, of one matrix of the stack. For each stretch of the inner axis
it packs that panel of `b` on its own stack, and multiplies it by the rows of `a` where they lie. The sums stay on the
stack too, in at least 32 bits, until the epilogue stores them.
"""

from collections.abc import Iterator
from typing import Generic, NamedTuple, TypeVar

from minidl.codegen.matrices import Gemm
from minidl.devices.cpu.epilogue import Epilogue, EpilogueEmitter, Vector
from minidl.devices.cpu.isa import Isa, Machine
from minidl.devices.cpu.llvm.builder import Pointer
from minidl.devices.cpu.llvm.primitives import from_memory, stored_as, to_memory
from minidl.devices.cpu.llvm.sizes import Size, Sizes
from minidl.devices.cpu.llvm.tiles import Count, Fetch, Matrix, Tile, TileBuilder, best_tiles, divides
from minidl.devices.cpu.llvm.values import Index, Value
from minidl.devices.cpu.products.solver import ProductSolver, epilogue_of
from minidl.ir.dtypes import HALVES, DType, widened
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div, even_block, round_up
from minidl.tuning.solver import Candidate, Context

PANEL_BYTES = 72 * 1024  # A longer stretch outruns the first-level cache, but adds up fewer partial sums.
SUMS_BYTES = 96 * 1024  # More rows repay the packing better, but a thread's stack is small.
LEAST_TILES = 8  # A task has this many, even if that leaves threads idle, as packing costs about as much as two.
SHORT_BATCH = 512  # Rows. More repay packing ahead.
LARGE_SIDE = 256
USUAL_STACK_AXES = 2
WIDENED_ROWS = 16  # This many lanes hold a column of any tile.

_Number = TypeVar("_Number")


def reads_large_operand_once(gemm: Gemm) -> bool:
    """Return whether a short batch meets large weights. Packing those ahead would cost two more passes over them."""
    return gemm.a.across == 1 and gemm.rows <= SHORT_BATCH and min(gemm.inner, gemm.columns) >= LARGE_SIDE


def _general_tile(isa: Isa, itemsize: int, gemm: Gemm) -> Tile:
    """Return one of the few tiles for open sizes. A stack's columns are often a length, so its tile is narrow."""
    if isa.registers < 32:
        return Tile(6 if isa.fma else 5, 2)
    tiles = [Tile(8, 2)] if gemm.stack else [Tile(6, 4), Tile(8, 3), Tile(8, 2)]
    # The narrowest is about a fifth slower.
    return min(tiles, key=lambda t: round_up(gemm.columns, t.vectors * isa.lanes(itemsize)) * max(7 - t.vectors, 4))


def _tiles(isa: Isa, itemsize: int, gemm: Gemm, fixed_sizes: bool) -> Iterator[Tile]:
    """Yield the tiles worth trying, the best first. Fixed and open sizes have the same, and so share measurements."""
    general = _general_tile(isa, itemsize, gemm)
    if not fixed_sizes:
        yield general
    fitting = best_tiles(isa, itemsize, gemm.columns, gemm.rows)[:2]
    yield from (tile for tile in dict.fromkeys([*fitting, general]) if fixed_sizes or tile != general)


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


class _Extents(NamedTuple, Generic[_Number]):
    """The sizes and steps of one matrix of a Gemm, and those of its Blocking."""

    rows: _Number
    inner: _Number
    columns: _Number
    task_rows: _Number
    stretch: _Number
    a_down: _Number
    a_across: _Number
    b_down: _Number
    b_across: _Number
    y_down: _Number


class _Signature(NamedTuple):
    dtype: DType
    output_dtype: DType
    tile: Tile
    most_rows: int  # The stack has room for a task of this many rows, and for a stretch of this depth.
    most_depth: int
    extents: _Extents[Size]
    stack: tuple[tuple[Size, ...], ...]  # Each axis has its size, and the strides of `a`, `b` and `y`.
    fetching_tiles: int  # So many tiles share the prefetching of the next stretch, if any do.
    epilogue: Epilogue | None


def _signature(isa: Isa, problem: Problem, gemm: Gemm, blocking: Blocking, sizes: Sizes) -> _Signature:
    dtype, (tile, width, rows, depth) = problem.inputs[0].dtype, blocking
    lengths, steps = (gemm.rows, gemm.inner, gemm.columns, rows, depth), (*gemm.a, *gemm.b)
    numbers = [*map(sizes.open, lengths), *map(sizes.step, steps), sizes.open(gemm.y.down)]
    extents = _Extents(*numbers)
    stack = [tuple(map(sizes.open, (size, *strides))) for size, strides in gemm.stack]
    if not sizes.fixed:
        itemsize = widened(dtype).itemsize
        rows = round_up(SUMS_BYTES // (width * itemsize), tile.rows)
        depth = round_up(PANEL_BYTES // (width * itemsize), isa.lanes(itemsize))
        # Axes of a stack that are absent or joined at some sizes need no kernel of their own.
        stack += [tuple(map(sizes.open, (1, 0, 0, 0))) for _ in range(len(stack), USUAL_STACK_AXES)]
    fetches_ahead = reads_large_operand_once(gemm) if sizes.fixed else not gemm.stack
    fetching_tiles = fetches_ahead * (ceil_div(rows, tile.rows) if sizes.fixed else LEAST_TILES)
    output_dtype, epilogue = problem.outputs[0].dtype, epilogue_of(problem, gemm, sizes)
    return _Signature(dtype, output_dtype, tile, rows, depth, extents, tuple(stack), fetching_tiles, epilogue)


class _ProductBuilder(TileBuilder):
    """Builds the kernel of one product."""

    def __init__(self, isa: Isa, signature: _Signature) -> None:
        super().__init__(isa, widened(signature.dtype).itemsize)
        self.signature, self.dtype, self.width = signature, signature.dtype, signature.tile.vectors * self.lanes
        self.extents: _Extents[Index] = _Extents(*map(self.size, signature.extents))
        self.room = round_up(signature.most_depth, self.lanes)  # A stretch is copied in whole vectors.
        self.panel = self.stack(self.element, self.room * self.width)
        self.sums = self.stack(self.element, signature.most_rows * self.width)

    def read(self, pointer: Pointer, mask: Value | int | None, lanes: int | None = None) -> Value:
        return from_memory(self.load(pointer, lanes or self.lanes, mask), self.dtype)

    def pack_panel(self, start: Pointer, first_column: Value, depth: Value | int) -> None:
        """Copy a stretch of the panel's columns from `b`. Lanes past its last column hold what nothing keeps."""
        gemm, width, lanes = self.extents, self.width, self.lanes
        with self.loop("vectors", 0, width, lanes) as vector:
            column, target = first_column + vector.index, self.panel + vector.index
            if gemm.b_across == 1:
                mask = self.tail_mask(column, gemm.columns, width)
                with self.loop("rows", 0, depth) as row:
                    self.store(target + row.index * width, self.read(start + row.index * gemm.b_down + column, mask))
            else:
                columns = [start + self.minimum(column + n, gemm.columns - 1) * gemm.b_across for n in range(lanes)]
                with self.loop("squares", 0, depth, lanes) as row:
                    mask = None if divides(lanes, gemm.inner) else depth - row.index
                    square = self.transposed([self.read(each + row.index, mask) for each in columns])
                    for n, values in enumerate(square):
                        self.store(target + (row.index + n) * width, values)

    def share_of_next(self, b: Pointer, first_column: Value, at: Value, tile: Value) -> Fetch:
        """Return one tile's share of the stretch that is packed next, so that packing need not wait for memory."""
        gemm, signature, goes_on = self.extents, self.signature, at + self.extents.stretch < self.extents.inner
        column, row = (
            self.select(goes_on, first_column, first_column + self.width),
            self.select(goes_on, at + gemm.stretch, 0),
        )
        start = b + column * gemm.b_across + row * gemm.b_down
        runs, length, pitch = self.width, signature.most_depth, gemm.b_across
        if gemm.b_across == 1:
            runs, length, pitch = length, runs, gemm.b_down
        share = ceil_div(runs, signature.fetching_tiles)
        return Fetch(start + self.minimum(tile * share, runs - share) * pitch, length, share, pitch)

    def rows_of_tile(self, start: Pointer, first: Value, depth: Value | int) -> tuple[list[Pointer], Index]:
        """Return where a tile's rows of `a` begin, and the step along them. 16-bit floats are widened first."""
        gemm, count = self.extents, self.signature.tile.rows
        rows = [start + self.minimum(first + n, gemm.rows - 1) * gemm.a_down for n in range(count)]
        if self.dtype not in HALVES:
            return rows, gemm.a_across
        copy = self.stack(self.element, WIDENED_ROWS * self.room)
        if gemm.a_across != 1:
            with self.loop("columns", 0, depth) as column:
                values = self.read(rows[0] + column.index * gemm.a_across, gemm.rows - first, WIDENED_ROWS)
                self.store(copy + column.index * WIDENED_ROWS, values)
            return [copy + n for n in range(count)], WIDENED_ROWS
        with self.loop("vectors", 0, depth, self.lanes) as at:
            mask = None if divides(self.lanes, gemm.inner) else depth - at.index
            for n, row in enumerate(rows):
                self.store(copy + n * self.room + at.index, self.read(row + at.index, mask))
        return [copy + n * self.room for n in range(count)], 1

    def accumulate(self, a: Pointer, b: Pointer, first_row: Value, rows: Value, first_column: Value) -> None:
        """Leave the task's block of the product in `sums`."""
        gemm, signature, width, stretch = self.extents, self.signature, self.width, self.extents.stretch
        tile, panel = signature.tile, Matrix(self.panel, width)
        with self.loop("stretches", 0, gemm.inner, stretch) as inner:
            depth = stretch if divides(stretch, gemm.inner) else self.minimum(gemm.inner - inner.index, stretch)
            self.pack_panel(b + inner.index * gemm.b_down, first_column, depth)
            with self.loop("tiles", 0, rows, tile.rows) as row:
                number = row.index // tile.rows
                ahead = [self.share_of_next(b, first_column, inner.index, number)] if signature.fetching_tiles else []
                lefts, step = self.rows_of_tile(a + inner.index * gemm.a_across, first_row + row.index, depth)
                cells = [self.sums + row.index * width + n * self.lanes for n in range(tile.rows * tile.vectors)]
                terms = depth if isinstance(depth, int) else Count(depth, signature.most_depth)
                sums = self.product([self.zero] * len(cells), lefts, panel, terms, step, (), ahead)
                if stretch != gemm.inner:
                    with self.when(inner.index > 0, sums) as sums:
                        sums[:] = [each + self.load(cell, self.lanes) for each, cell in zip(sums, cells, strict=True)]
                for cell, value in zip(cells, sums, strict=True):
                    self.store(cell, value)


def _source(isa: Isa, signature: _Signature) -> str:
    k, dtype, output_dtype = _ProductBuilder(isa, signature), signature.dtype, signature.output_dtype
    gemm, stack = k.extents, [list(map(k.size, axis)) for axis in signature.stack]
    emitter = EpilogueEmitter(k, signature.epilogue, 3) if signature.epilogue else None
    blocks, panels = k.blocks(gemm.rows, gemm.task_rows), k.blocks(gemm.columns, k.width)
    _, *matrix, block, panel = k.unravel(k.task, *(size for size, *_ in stack), blocks, panels)
    a, b, y = (sum(index * axis[n] for index, axis in zip(matrix, stack, strict=True)) for n in (1, 2, 3))
    first_row, first_column = block * gemm.task_rows, panel * k.width
    rows = k.minimum(gemm.rows - first_row, gemm.task_rows)
    columns = k.minimum(gemm.columns - first_column, k.width)
    k.accumulate(k.pointer(0, stored_as(dtype)) + a, k.pointer(1, stored_as(dtype)) + b, first_row, rows, first_column)

    def store(row: Value, column: Value, count: int, mask: Index | None = None) -> None:
        vectors, row_start = [], (first_row + row) * gemm.y_down + y
        for at in (column + n * k.lanes for n in range(count)):
            value = k.load(k.sums + row * k.width + at, k.lanes)
            vectors.append(Vector(value, first_column + at, row_start + first_column + at, mask))
        values = emitter.apply(*vectors) if emitter else [vector.value for vector in vectors]
        for vector, value in zip(vectors, values, strict=True):
            k.store(output + vector.offset, to_memory(value, output_dtype), mask)

    # Only a row's last vector has a mask, as some processors take many times as long over a masked store.
    output, whole = k.pointer(2, stored_as(output_dtype)), columns & -k.lanes
    together = signature.tile.vectors if divides(k.width, gemm.columns) else 1
    with k.loop("results", 0, rows) as row:
        with k.loop("vectors", 0, whole, together * k.lanes) as vector:
            store(row.index, vector.index, together)
        if not divides(k.lanes, gemm.columns):
            with k.when(whole < columns):
                store(row.index, whole, 1, gemm.columns & (k.lanes - 1))
    return k.source()


class TiledProducts(ProductSolver):
    """Runs any matrix product that has no prologue. A configuration is its register tile."""

    generate = staticmethod(_source)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        gemm, itemsize = Gemm.of(problem.core), widened(problem.inputs[0].dtype).itemsize
        for tile in _tiles(self.isa, itemsize, gemm, context.fixed_sizes):
            yield Candidate(f"tiled gemm {tile.rows}x{tile.vectors * self.isa.lanes(itemsize)}", 0, tuple(tile))

    def signature(self, problem: Problem, candidate: Candidate, sizes: Sizes) -> tuple[_Signature, int]:
        assert isinstance(candidate.configuration, tuple)
        gemm, itemsize = Gemm.of(problem.core), widened(problem.inputs[0].dtype).itemsize
        blocking = _blocking(self.machine, gemm, itemsize, Tile(*candidate.configuration))
        return _signature(self.isa, problem, gemm, blocking, sizes), blocking.tasks(gemm)
