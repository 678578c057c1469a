"""The sums of runs of rows, which are an embedding's gradient, in one pass."""

from collections.abc import Iterator, Sequence

from minidl.core.device import Buffer, Launch
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.builder import I64, Builder, Value
from minidl.devices.cpu.isa import Isa
from minidl.devices.cpu.primitives import from_memory, held_as, stored_as
from minidl.ir.dtypes import DType, widened
from minidl.ir.operation import Problem
from minidl.ops.indexing import SegmentSum
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context, Solver

TASK_ELEMENTS = 2**14  # Of the result.
CHUNK = 128  # A run is summed this many rows at a time, which keeps the rounding of a long one small.


def _source(isa: Isa, dtype: DType, width: int) -> str:
    """Return the kernel, in which a task has some rows of the result and walks along their runs."""
    b, element = Builder(isa), held_as(widened(dtype))
    rows, keys, order, sums = map(b.pointer, range(4), (stored_as(dtype), I64, I64, element))
    length, count, per_task, halvings = map(b.integer, range(4, 8))
    lanes = isa.lanes(element.bits // 8)
    whole, zero = width - width % lanes, b.constant(element.vector(lanes), 0)

    def place_of(key: Value) -> Value:
        """Return the first place whose key is not below this one."""
        with b.loop("halvings", 0, halvings, carried=[b.constant(I64, 0), length]) as search:
            first, end = search.carried
            middle = (first + end) >> 1
            is_below = (first < end) & (b.load(keys + b.minimum(middle, length - 1)) < key)
            search.carried = [b.select(is_below, middle + 1, first), b.select(is_below, end, middle)]
        return search.carried[0]

    def sum_columns(key: Value, first: Value, end: Value, column: Value | int, mask: int | None) -> None:
        with b.loop("chunks", first, end, CHUNK, [zero]) as chunk:
            with b.loop("rows", chunk.index, b.minimum(chunk.index + CHUNK, end), carried=[zero]) as place:
                row = rows + b.load(order + place.index) * width
                place.carried = [place.carried[0] + from_memory(b.load(row + column, lanes, mask), dtype)]
            chunk.carried = [chunk.carried[0] + place.carried[0]]
        b.store(sums + key * width + column, chunk.carried[0], mask)

    first_key = b.task * per_task
    with b.loop("keys", first_key, b.minimum(first_key + per_task, count), carried=[place_of(first_key)]) as key:
        first, end = key.carried[0], place_of(key.index + 1)
        with b.loop("columns", 0, whole, lanes) as column:
            sum_columns(key.index, first, end, column.index, None)
        if whole < width:
            sum_columns(key.index, first, end, whole, width - whole)
        key.carried = [end]
    return b.source()


class SegmentSums(Solver):
    engine = "jit"
    ops = (SegmentSum,)

    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("sorted runs")

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        (length, width), (count, _), buffers = problem.inputs[0].shape, problem.outputs[0].shape, (*inputs, *outputs)
        kernel = kernel_cache.kernel(_source, self.isa, problem.inputs[0].dtype, width)
        per_task = ceil_div(TASK_ELEMENTS, width)
        arguments = [*(buffer.address for buffer in buffers), length, count, per_task, length.bit_length()]
        return threads.launch(kernel, arguments, ceil_div(count, per_task), buffers)
