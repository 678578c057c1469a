"""A Gemm as a BLAS library takes it: matrices that lie by columns, and one axis of a stack in each call."""

import itertools
import struct
from collections.abc import Iterator, Sequence

from minidl.codegen.matrices import Gemm, StackAxis, Steps
from minidl.core.device import Buffer, Launch
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.sources import specialised
from minidl.ir.dtypes import INT64
from minidl.support.sizes import aligned, ceil_div

THREADS = 128


def split_stack(gemm: Gemm) -> tuple[StackAxis, list[StackAxis]]:
    """Return the one axis of the stack that a call can take, which is the longest, and the others."""
    longest, *others = sorted(gemm.stack, key=lambda axis: -axis.size) or [StackAxis(1, (0, 0, 0))]
    return longest, others


def call_offsets(gemm: Gemm, itemsize: int) -> Iterator[tuple[int, ...]]:
    """Yield, for each call, how many bytes into `a`, `b` and `y` its first matrices lie."""
    _, outer = split_stack(gemm)
    for indices in itertools.product(*(range(axis.size) for axis in outer)):
        steps = list(zip(indices, outer, strict=True))
        yield tuple(itemsize * sum(index * axis.strides[n] for index, axis in steps) for n in range(3))


def leading_dimension(steps: Steps, rows: int, columns: int) -> int:
    """Return the distance between the rows or the columns of a matrix, whichever are contiguous."""
    return max(steps.down, columns) if steps.across == 1 else max(steps.across, rows)


def table_bytes(gemm: Gemm) -> int:
    """Return the size of the table of every matrix's address, which lets one call take a stack of several axes."""
    return aligned(3 * gemm.matrices * INT64.itemsize)


def listing_source(gemm: Gemm) -> str:
    return specialised("addresses.cu", INT64, {"AXES": len(gemm.stack), "THREADS": THREADS})


def listing(
    runner: Runner, gemm: Gemm, itemsize: int, operands: Sequence[Buffer], table: Buffer
) -> tuple[Launch, list[int]]:
    """Return the launch that fills the table, and where in it the lists of `a`, `b` and `y` start."""
    words = [table.address, gemm.matrices, *(buffer.address for buffer in operands)]
    for size, strides in gemm.stack:
        words += [size, *(stride * itemsize for stride in strides)]
    job, grid = struct.pack(f"{len(words)}q", *words), (ceil_div(gemm.matrices, THREADS), 1)
    starts = [table.address + number * gemm.matrices * INT64.itemsize for number in range(3)]
    return runner.launcher(listing_source(gemm), "addresses", grid, THREADS, job), starts
