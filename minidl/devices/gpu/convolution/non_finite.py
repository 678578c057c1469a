"""Computing again, as direct sums, the results that Winograd's or an FFT made not finite, by kernels/non_finite.cu."""

import math
import struct
from collections.abc import Sequence

from minidl.core.device import Buffer, Launch
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.sources import specialised
from minidl.ir.operation import Problem
from minidl.ops.convolution import Convolve
from minidl.support.sizes import ceil_div

THREADS = 256
CHECKS = 16  # Each thread looks at this many elements.


def repair_source(problem: Problem) -> str:
    assert isinstance(problem.op, Convolve)
    result = problem.op.roles([None, None], "result").index("result")
    constants = {"RESULT": result, "AXES": problem.op.geometry.rank, "THREADS": THREADS, "CHECKS": CHECKS}
    return specialised("non_finite.cu", problem.inputs[0].dtype, constants)


def repair(runner: Runner, problem: Problem, inputs: Sequence[Buffer], output: Buffer) -> Launch:
    """Return the launch that follows a convolution's, and confines each value that is not finite to its own windows."""
    assert isinstance(problem.op, Convolve)
    op, (result,), geometry, job = problem.op, problem.outputs, problem.op.geometry, b""
    shapes = op.shapes(*problem.inputs)
    for buffer, (outer, channels, *size) in zip(op.roles(inputs, output), shapes, strict=True):
        job += struct.pack(f"Q{3 + geometry.rank}i0Q", buffer.address, outer, channels, math.prod(size), *size)
    window = *geometry.stride, *geometry.before, *geometry.dilation
    job += struct.pack(f"{len(window)}q2i", *window, result.size, shapes[1][0] // geometry.groups)
    blocks = ceil_div(result.size, THREADS * CHECKS)
    return runner.launcher(repair_source(problem), "repair", (blocks, 1), THREADS, job)
