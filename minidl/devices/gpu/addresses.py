"""The table of the addresses of a stack's matrices, which kernels/addresses.cu fills."""

import struct
from collections.abc import Sequence

from minidl.codegen.matrices import Gemm
from minidl.core.device import Buffer, Launch
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.sources import specialised
from minidl.ir.dtypes import INT64
from minidl.support.sizes import aligned, ceil_div

THREADS = 128


def table_bytes(gemm: Gemm) -> int:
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
