"""A few rows times a large matrix whose columns are contiguous, as in a Dense layer that decodes a small batch.

Each weight is used once, so the time is that of reading the matrix. A task takes a run of its columns, several at a
time, and keeps a vector of partial sums for each pair of a row and a column. Nothing is packed.
"""

import functools
from collections.abc import Iterator

from minidl.codegen.matrices import Gemm
from minidl.devices.cpu import kernel_cache
from minidl.devices.cpu.builder import Value
from minidl.devices.cpu.epilogue import EpilogueEmitter
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.primitives import from_memory, stored_as, to_memory
from minidl.devices.cpu.tiled_products import ProductSolver, epilogue_of
from minidl.devices.cpu.tiles import TileBuilder
from minidl.ir.dtypes import widened
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div, power_of_two_below, round_up
from minidl.tuning.solver import Candidate, Context

ROWS = range(2, 9)  # A plain nest reads the matrix as fast for one row, and more rows repay packing it.
LEAST_INNER = 128  # Shorter columns spend their time in adding up lanes.
LEAST_COLUMNS = 128
TASK_WEIGHTS = 2**15
MOST_COLUMNS = 8  # Up to so many streams of memory are read side by side.
GROUPS_AHEAD = 2  # The columns of a later group are fetched meanwhile.
WIDEST_VECTOR = 16


def _columns_in_task(gemm: Gemm) -> int:
    return round_up(ceil_div(TASK_WEIGHTS, gemm.inner), WIDEST_VECTOR)


@functools.lru_cache(maxsize=kernel_cache.KEPT_KERNELS)
def _source(isa: Isa, problem: Problem) -> str:
    """Return the kernel. Its arguments are the rows, the matrix, the first output, and those of the epilogue."""
    gemm, dtype, output_dtype = Gemm.of(problem.core), problem.inputs[0].dtype, problem.outputs[0].dtype
    k, epilogue = TileBuilder(isa, widened(dtype).itemsize), epilogue_of(problem, gemm)
    emitter = EpilogueEmitter(k, epilogue, 3) if epilogue else None
    a, b, y = (k.pointer(n, stored_as(each)) for n, each in enumerate((dtype, dtype, output_dtype)))
    # The sums take up to three quarters of the registers, and the number of columns divides a vector's lanes.
    most = min(3 * isa.registers // 4 // gemm.rows, MOST_COLUMNS, k.lanes)
    together = power_of_two_below(most)
    results, whole = k.stack(k.element, gemm.rows * k.lanes), gemm.inner - gemm.inner % k.lanes

    def dot_products(first: Value) -> list[Value]:
        columns = [b + k.minimum(first + n, gemm.columns - 1) * gemm.b.across for n in range(together)]

        def added(sums: list[Value], at: Value | int, mask: int | None) -> list[Value]:
            rows = [a + n * gemm.a.down for n in range(gemm.rows)]
            lefts, rights = ([from_memory(k.load(x + at, k.lanes, mask), dtype) for x in xs] for xs in (rows, columns))
            pairs = [(left, right) for left in lefts for right in rights]
            return [k.fmuladd(*pair, total) for pair, total in zip(pairs, sums, strict=True)]

        with k.loop("inner", 0, whole, k.lanes, [k.zero] * (gemm.rows * together)) as inner:
            ahead = columns[0] + inner.index * together + GROUPS_AHEAD * together * gemm.b.across
            for offset in range(0, together * k.lanes, k.line):
                k.prefetch(ahead + offset)
            inner.carried = added(inner.carried, inner.index, None)
        sums = added(inner.carried, whole, gemm.inner - whole) if whole < gemm.inner else inner.carried
        return [k.total(each) for each in sums]

    start = k.task * _columns_in_task(gemm)
    with k.loop("vectors", start, k.minimum(start + _columns_in_task(gemm), gemm.columns), k.lanes) as vector:
        with k.loop("columns", 0, k.lanes, together) as lane:
            for n, total in enumerate(dot_products(vector.index + lane.index)):
                k.store(results + lane.index + (n // together * k.lanes + n % together), total)
        with k.loop("rows", 0, gemm.rows) as row:
            value, mask = k.load(results + row.index * k.lanes, k.lanes), k.tail_mask(vector.index, gemm.columns)
            offset = row.index * gemm.y.down + vector.index
            value = emitter.apply(value, vector.index, offset, mask) if emitter else value
            k.store(y + offset, to_memory(value, output_dtype), mask)
    return k.source()


class DotProducts(ProductSolver):
    def suits(self, problem: Problem, context: Context) -> bool:
        if not super().suits(problem, context):
            return False
        gemm = Gemm.of(problem.core)
        contiguous = gemm.a.across == gemm.b.down == 1 and not (gemm.stack or gemm.swapped)
        return contiguous and gemm.rows in ROWS and gemm.inner >= LEAST_INNER and gemm.columns >= LEAST_COLUMNS

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("dot products", 0)

    def kernel(self, problem: Problem, candidate: Candidate) -> tuple[str, int]:
        gemm = Gemm.of(problem.core)
        return _source(self.isa, problem), ceil_div(gemm.columns, _columns_in_task(gemm))
