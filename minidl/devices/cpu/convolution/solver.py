"""The solvers: they rank the algorithms' plans, and bind one to buffers."""

import ctypes
import functools
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from minidl.core.device import Buffer
from minidl.core.op import Launch, Problem
from minidl.core.spec import FLOAT32, FLOAT64
from minidl.devices.cpu import pool, threads
from minidl.devices.cpu.convolution import depthwise, direct, direct_gradient, gemm_gradient, winograd
from minidl.devices.cpu.convolution.plan import LINE, Conv, Machine, Plan, Stage, padded
from minidl.devices.cpu.isa import Isa
from minidl.devices.fused_convolution import ConvFused
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, ConvForward, Convolve
from minidl.tuning.solver import Candidate, Context, Solver

# Each has `offers(machine, conv)` and `plan(machine, conv, *parameters)`.
ALGORITHMS = {
    "depthwise": depthwise,
    "winograd": winograd,
    "gemm_gradient": gemm_gradient,
    "direct_gradient": direct_gradient,
    "direct": direct,
}
MOST_PIXELS = 2**30  # kernels number pixels in 32 bits
MOST_PHASES = 4096


class _Spare(threading.local):
    """Room for the one repacked filter that is not workspace. A thread's launches run in turn, so they all share it."""

    nbytes = address = 0

    def reserve(self, nbytes: int) -> int:
        if nbytes > self.nbytes:
            self.memory = np.empty(nbytes + LINE, np.uint8)
            self.nbytes, self.address = nbytes, padded(self.memory.ctypes.data, LINE)
        return self.address


spare = _Spare()


@functools.lru_cache(maxsize=pool.KEPT_KERNELS)
def _plan(machine: Machine, conv: Conv, configuration: tuple[Any, ...]) -> Plan:
    plan: Plan = ALGORITHMS[configuration[0]].plan(machine, conv, *configuration[1:])
    return plan


@functools.lru_cache(maxsize=pool.KEPT_KERNELS)
def _source(stage: Stage) -> str:
    return stage.source()


class Convolutions(Solver):
    engine = "jit"
    ops = (ConvForward, ConvBackwardData, ConvBackwardFilter, ConvFused)
    sliceable = False  # no workspace here grows with the batch

    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    def _plan(self, problem: Problem, candidate: Candidate) -> Plan:
        return _plan(Machine(self.isa, threads.count()), Conv.of(problem), candidate.configuration)

    def refusal(self, problem: Problem, context: Context) -> str | None:
        if problem.inputs[0].dtype not in (FLOAT32, FLOAT64):
            return "its products are in float32 and float64 only"
        if not all(spec.size for spec in (*problem.inputs, *problem.outputs)):
            return "there is nothing to multiply"
        conv = Conv.of(problem)
        if max(conv.pixels(conv.x), conv.pixels(conv.y)) > MOST_PIXELS:
            return f"it takes at most {MOST_PIXELS} pixels"
        return None

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        machine, conv = Machine(self.isa, threads.count()), Conv.of(problem)
        offers = [(speed, (name, *own)) for name, a in ALGORITHMS.items() for speed, own in a.offers(machine, conv)]
        for _, configuration in sorted(offers, key=lambda offer: -offer[0]):
            plan = _plan(machine, conv, configuration)
            yield Candidate(plan.algorithm, plan.workspace_bytes + plan.packed_bytes * plan.transformed, configuration)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        plan = self._plan(problem, candidate)
        return [_source(stage) for stage in (plan.packing, *plan.stages) if stage]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        assert isinstance(problem.op, Convolve)
        plan, packed = self._plan(problem, candidate), ctypes.c_int64()
        buffers = (*problem.op.roles(inputs, outputs[0]), workspace, *inputs[2:])
        arguments = [buffer.address for buffer in buffers]
        arguments.insert(4, ctypes.addressof(packed))
        launches = [
            threads.launch(pool.load(_source(stage), self.isa), arguments, stage.tasks, buffers)
            for stage in (plan.packing, *plan.stages)
            if stage
        ]

        def launch() -> None:
            packed.value = (
                workspace.address + plan.workspace_bytes if plan.transformed else spare.reserve(plan.packed_bytes)
            )
            for each in launches:
                each()

        return launch
