"""Mending the result of a Winograd or FFT convolution in float32 or float64, by kernels/mend.cu."""

import struct
from collections.abc import Sequence

from minidl.core.device import Buffer, Launch
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.sources import specialised
from minidl.ir.operation import Problem
from minidl.ops.convolution import Convolve

THREADS = 256
CHECKS = 16  # elements for each thread


def mending_source(problem: Problem) -> str:
    assert isinstance(problem.op, Convolve)
    result = problem.op.roles([None, None], "result").index("result")
    return specialised("mend.cu", problem.inputs[0].dtype, {"RESULT": result, "THREADS": THREADS, "CHECKS": CHECKS})


def mending(runner: Runner, problem: Problem, inputs: Sequence[Buffer], output: Buffer) -> Launch:
    """A launch, to follow the convolution's, after which only the windows of a non-finite value are touched by it."""
    assert isinstance(problem.op, Convolve)
    op, (result,), job = problem.op, problem.outputs, b""
    specs = op.roles(problem.inputs, result)
    for buffer, spec in zip(op.roles(inputs, output), specs, strict=True):
        job += struct.pack("Q8i", buffer.address, *spec.shape, *spec.strides)
    stride, padding, dilation, groups = op.geometry
    before = [pads[0] for pads in padding]
    job += struct.pack("6q2i", *stride, *before, *dilation, result.size, specs[1].shape[0] // groups)
    blocks = (result.size - 1) // (THREADS * CHECKS) + 1
    return runner.launcher(mending_source(problem), "mend", (blocks, 1), THREADS, job)
