"""Timing candidates on scratch buffers, so that a search never touches the user's data."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from minidl.core.device import Buffer, Device
from minidl.core.errors import DeviceMemoryError
from minidl.core.op import Launch, Problem
from minidl.core.spec import Spec
from minidl.tuning.solver import Candidate, Context, Solver

RUNS = 3
HOPELESS = 2.0  # a candidate this many times slower than the best so far is not run again


class Binding(NamedTuple):
    solver: Solver
    candidate: Candidate
    context: Context

    def bind(self, problem: Problem, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: Buffer) -> Launch:
        return self.solver.bind(problem, self.context, self.candidate, inputs, outputs, workspace)


def scratch(device: Device, spec: Spec) -> Buffer:
    """Random values, since zeros run faster than real data. One block is made on the host and repeated."""
    buffer, block = device.allocate(spec.nbytes), Spec((min(spec.size, 2**16),), spec.dtype)
    device.write(buffer.part(0, block.nbytes), block, np.random.default_rng(0).standard_normal(block.shape))
    filled = block.nbytes
    while filled < spec.nbytes:
        count = min(filled, spec.nbytes - filled)
        device.copy(buffer.part(filled, count), buffer.part(0, count))
        filled += count
    return buffer


def measure(device: Device, problem: Problem, bindings: Sequence[Binding]) -> dict[Binding, float]:
    """Each candidate's best time in seconds. One workspace exists at a time; one that finds no memory never wins."""
    inputs = [scratch(device, spec) for spec in problem.inputs]
    outputs = [device.allocate(spec.nbytes) for spec in problem.outputs]

    def best_time(binding: Binding, to_beat: float) -> float:
        try:
            launch = binding.bind(problem, inputs, outputs, device.allocate(binding.candidate.workspace_bytes))
        except DeviceMemoryError:
            return math.inf
        second = device.time_each([launch] * 2)[1]  # the first run loads code and fills caches
        return second if second > HOPELESS * to_beat else min(device.time_each([launch] * RUNS))

    seconds: dict[Binding, float] = {}
    for binding in bindings:
        seconds[binding] = best_time(binding, min(seconds.values(), default=math.inf))
    return seconds
