"""A few rows times a large matrix whose columns are contiguous, as in a Dense layer that decodes a small batch.

Each weight is used once, so the time is that of reading the matrix. A task takes a run of its columns, several at a
time, and keeps a vector of partial sums for each pair of a row and a column. Nothing is packed.
"""

from typing import NamedTuple

from minidl.codegen.matrices import Gemm
from minidl.devices.cpu.epilogue import Epilogue, EpilogueEmitter, Vector
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.llvm.primitives import from_memory, stored_as, to_memory
from minidl.devices.cpu.llvm.sizes import Size, Sizes
from minidl.devices.cpu.llvm.tiles import TileBuilder, divides
from minidl.devices.cpu.llvm.values import Index, Value
from minidl.devices.cpu.products.solver import ProductSolver, epilogue_of
from minidl.ir.dtypes import DType, widened
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div, power_of_two_above, power_of_two_below, round_up
from minidl.tuning.solver import Candidate, Context

ROWS = range(2, 9)  # A plain nest reads the matrix as fast for one row, and more rows repay packing it.
FEWEST_OPEN_ROWS = 4  # With open sizes, one kernel takes up to so many rows and another the rest.
LEAST_INNER = 128  # Shorter columns spend their time in adding up lanes.
LEAST_COLUMNS = 128
TASK_WEIGHTS = 2**15
MOST_COLUMNS = 8  # Up to so many streams of memory are read side by side.
GROUPS_AHEAD = 2  # The columns of a later group are fetched meanwhile.
WIDEST_VECTOR = 16


def _columns_in_task(gemm: Gemm) -> int:
    return round_up(ceil_div(TASK_WEIGHTS, gemm.inner), WIDEST_VECTOR)


class _Signature(NamedTuple):
    dtype: DType
    output_dtype: DType
    held_rows: int  # The rows whose sums are computed. Any beyond the last repeat it.
    sizes: tuple[Size, ...]  # The rows, the inner size, the columns in all and in a task, and the three pitches.
    epilogue: Epilogue | None


def _source(isa: Isa, signature: _Signature) -> str:
    dtype, output_dtype, held_rows, sizes, epilogue = signature
    k = TileBuilder(isa, widened(dtype).itemsize)
    row_count, inner_size, column_count, in_task, a_pitch, b_pitch, y_pitch = map(k.size, sizes)
    emitter = EpilogueEmitter(k, epilogue, 3) if epilogue else None
    a, b, y = (k.pointer(n, stored_as(each)) for n, each in enumerate((dtype, dtype, output_dtype)))
    # The sums take up to three quarters of the registers, and the number of columns divides a vector's lanes.
    together = power_of_two_below(min(3 * isa.registers // 4 // held_rows, MOST_COLUMNS, k.lanes))
    results, whole = k.stack(k.element, held_rows * k.lanes), inner_size & -k.lanes
    rows = [a + k.minimum(n, row_count - 1) * a_pitch for n in range(held_rows)]

    def dot_products(first: Value) -> list[Value]:
        columns = [b + k.minimum(first + n, column_count - 1) * b_pitch for n in range(together)]

        def added(sums: list[Value], at: Index, mask: Index | None) -> list[Value]:
            lefts, rights = ([from_memory(k.load(x + at, k.lanes, mask), dtype) for x in xs] for xs in (rows, columns))
            pairs = [(left, right) for left in lefts for right in rights]
            return [k.fmuladd(*pair, total) for pair, total in zip(pairs, sums, strict=True)]

        with k.loop("inner", 0, whole, k.lanes, [k.zero] * (held_rows * together)) as inner:
            ahead = columns[0] + inner.index * together + GROUPS_AHEAD * together * b_pitch
            for offset in range(0, together * k.lanes, k.line):
                k.prefetch(ahead + offset)
            inner.carried = added(inner.carried, inner.index, None)
        sums = inner.carried if divides(k.lanes, inner_size) else added(inner.carried, whole, inner_size - whole)
        return [k.total(each) for each in sums]

    start = k.task * in_task
    with k.loop("vectors", start, k.minimum(start + in_task, column_count), k.lanes) as vector:
        with k.loop("columns", 0, k.lanes, together) as lane:
            for n, total in enumerate(dot_products(vector.index + lane.index)):
                k.store(results + lane.index + (n // together * k.lanes + n % together), total)
        with k.loop("rows", 0, row_count) as row:
            value, mask = k.load(results + row.index * k.lanes, k.lanes), k.tail_mask(vector.index, column_count)
            offset = row.index * y_pitch + vector.index
            (value,) = emitter.apply(Vector(value, vector.index, offset, mask)) if emitter else [value]
            k.store(y + offset, to_memory(value, output_dtype), mask)
    return k.source()


class DotProducts(ProductSolver):
    algorithm = "dot products"
    generate = staticmethod(_source)

    def suits(self, problem: Problem, context: Context) -> bool:
        if not super().suits(problem, context):
            return False
        gemm = Gemm.of(problem.core)
        contiguous = gemm.a.across == gemm.b.down == 1 and not (gemm.stack or gemm.swapped)
        return contiguous and gemm.rows in ROWS and gemm.inner >= LEAST_INNER and gemm.columns >= LEAST_COLUMNS

    def signature(self, problem: Problem, candidate: Candidate, sizes: Sizes) -> tuple[_Signature, int]:
        gemm, dtypes = Gemm.of(problem.core), (problem.inputs[0].dtype, problem.outputs[0].dtype)
        numbers = gemm.rows, gemm.inner, gemm.columns, _columns_in_task(gemm), gemm.a.down, gemm.b.across, gemm.y.down
        held_rows = gemm.rows if sizes.fixed else power_of_two_above(max(gemm.rows, FEWEST_OPEN_ROWS))
        signature = _Signature(*dtypes, held_rows, tuple(map(sizes.open, numbers)), epilogue_of(problem, gemm, sizes))
        return signature, ceil_div(gemm.columns, _columns_in_task(gemm))
