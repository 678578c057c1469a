"""The CPU's solver of convolutions, which ranks the algorithms' plans and binds one to buffers."""

import ctypes
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

from minidl.codegen.contraction import Contraction
from minidl.core.device import Buffer, Launch
from minidl.core.relocation import Relocatable, as_words, from_words
from minidl.devices.base import host_buffer
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.convolution import col2im, depthwise, direct, direct_gradient, gemm_gradient, narrow, winograd
from minidl.devices.cpu.convolution.plan import Conv, KernelCall, Plan
from minidl.devices.cpu.epilogue import Epilogue
from minidl.devices.cpu.isa import Machine
from minidl.devices.cpu.llvm.sizes import Sizes
from minidl.devices.cpu.solver import Kernel
from minidl.ir.dtypes import FLOAT32, FLOAT64
from minidl.ir.operation import Problem
from minidl.ops.convolution import Convolve
from minidl.tuning.solver import Candidate, Context, Solver

# In each module, `offers(machine, conv)` yields an Offer for each way in which it could run a convolution, and
# `plan(machine, conv, *parameters)` returns the plan of one of them. The tuning database stores these keys.
ALGORITHMS = {
    "depthwise": depthwise,
    "narrow": narrow,
    "winograd": winograd,
    "thin": col2im,
    "gemm_gradient": gemm_gradient,
    "direct_gradient": direct_gradient,
    "direct": direct,
}
MOST_PIXELS = 2**30  # Kernels number pixels in 32 bits.
_Again = Callable[[Sequence[int]], None]
_TwoWords = ctypes.c_int64 * 2


class _Spare(threading.local):
    """Room for the one repacked filter that is not workspace. A thread's launches run in turn, so they all share it."""

    buffer = Buffer(None, 0, 0, 0)

    def reserve(self, nbytes: int) -> Buffer:
        if nbytes > self.buffer.nbytes:
            self.buffer = host_buffer(nbytes)
        return self.buffer


spare = _Spare()


@functools.lru_cache(maxsize=kernel_cache.KEPT_KERNELS)
def _plan(machine: Machine, conv: Conv, configuration: tuple[Any, ...]) -> Plan:
    plan: Plan = ALGORITHMS[configuration[0]].plan(machine, conv, *configuration[1:])
    return plan


class Convolutions(Solver):
    """Runs convolutions in float32 and float64. A configuration is an algorithm's name and its parameters."""

    engine = "jit"
    ops = (Convolve, Contraction)
    sliceable = False  # No workspace here grows with the batch.

    def __init__(self, machine: Machine) -> None:
        self.machine = machine

    def _plan(self, problem: Problem, context: Context, candidate: Candidate) -> Plan:
        return _plan(self.machine, Conv.of(problem, context.fixed_sizes), candidate.configuration)

    def _kernels(self, problem: Problem, calls: Sequence[KernelCall | None]) -> list[Kernel]:
        kernels = []
        buffers = len(problem.inputs) + len(problem.outputs) + 2  # The two are the workspace and the words.
        for generate, conv, settings, tasks, counts, any_length in filter(None, calls):
            sizes = Sizes(conv.fixed_sizes, buffers)
            given = tuple(map(sizes.open, (conv.batch, *counts)))
            signature = conv._replace(batch=0, counts=given, epilogue=conv.epilogue and Epilogue.of(problem, 1, sizes))
            signature = signature.at_any_length(sizes) if any_length else signature
            kernels.append(
                Kernel(kernel_cache.source(generate, self.machine.isa, signature, *settings), tasks, sizes.words)
            )
        return kernels

    def suits(self, problem: Problem, context: Context) -> bool:
        op, core = problem.op, problem.core
        if not isinstance(core.op, Convolve) or core.inputs[0].dtype not in (FLOAT32, FLOAT64):
            return False
        if not isinstance(op, Contraction):
            return True
        conv = Conv.of(problem)
        adds_up_in_output = conv.by_filter or any(col2im.offers(self.machine, conv))
        if adds_up_in_output or any(op.prologues) or op.epilogue[0].dtype != core.inputs[0].dtype:
            return False
        return conv.epilogue is not None and conv.epilogue.fits_tiles()

    def refusal(self, problem: Problem, context: Context) -> str | None:
        if not all(spec.size for spec in (*problem.inputs, *problem.outputs)):
            return "there is nothing to multiply"
        conv = Conv.of(problem)
        if max(conv.pixels(conv.x), conv.pixels(conv.y)) > MOST_PIXELS:
            return f"it takes at most {MOST_PIXELS} pixels"
        return None

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        machine, conv = self.machine, Conv.of(problem, context.fixed_sizes)
        speeds: dict[Candidate, float] = {}
        for name, algorithm in ALGORITHMS.items():
            for speed, parameters in algorithm.offers(machine, conv):
                configuration = (name, *parameters)
                plan = _plan(machine, conv, configuration)
                workspace_bytes = plan.workspace_bytes + (plan.packed_bytes if plan.transformed else 0)
                busy_threads = min(plan.calls[0].tasks, machine.threads)
                speeds[Candidate(plan.algorithm, workspace_bytes, configuration)] = speed * busy_threads
        yield from sorted(speeds, key=lambda candidate: -speeds[candidate])

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        plan = self._plan(problem, context, candidate)
        return [kernel.source for kernel in self._kernels(problem, (plan.packing, *plan.calls))]

    def packed_bytes(self, problem: Problem, context: Context, candidate: Candidate) -> int:
        plan = self._plan(problem, context, candidate)
        return plan.packed_bytes if plan.packing else 0

    def packed_layout(self, problem: Problem, context: Context, candidate: Candidate) -> Hashable:
        call = self._plan(problem, context, candidate).packing
        return call and call._replace(conv=call.conv._replace(batch=0, fixed_sizes=False))

    def bind_packing(
        self, problem: Problem, context: Context, candidate: Candidate, filter: Buffer, packed: Buffer
    ) -> Launch:
        kernels = self._kernels(problem, [self._plan(problem, context, candidate).packing])
        return self._launch(kernels, [filter] * 4, packed)

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        core, plan, count = problem.core.op, self._plan(problem, context, candidate), len(problem.inputs)
        assert isinstance(core, Convolve)
        buffers = (*core.roles(inputs, outputs[0]), workspace, *inputs[2:count], *outputs[1:])

        def without_workspace(addresses: Sequence[int]) -> None:
            """Run the best algorithm that needs no workspace, on buffers in the order above. It compiles on demand."""
            best = next(each for each in self.candidates(problem, context) if not each.workspace_bytes)
            given = [Buffer(None, 0, 0, address) for address in addresses]
            self._launch_plan(problem, self._plan(problem, context, best), given)()

        again = without_workspace if plan.finite_only else None
        if len(inputs) > count:  # The caller keeps the packed filter.
            return self._launch(self._kernels(problem, plan.calls), buffers, inputs[-1], again)
        return self._launch_plan(problem, plan, buffers, again)

    def _launch_plan(
        self, problem: Problem, plan: Plan, buffers: Sequence[Buffer], again: _Again | None = None
    ) -> Launch:
        """Return the launch that packs the filter, after the workspace or in the spare room, and then convolves."""
        packed = buffers[3].part(plan.workspace_bytes, plan.packed_bytes) if plan.transformed else plan.packed_bytes
        return self._launch(self._kernels(problem, [plan.packing, *plan.calls]), buffers, packed, again)

    def _launch(
        self, kernels: Sequence[Kernel], buffers: Sequence[Buffer], packed: Buffer | int, again: _Again | None = None
    ) -> Launch:
        """Return the launch of some kernels, in order.

        `packed` is the packed filter's buffer, or how much of the spare room it takes. `again` is run as well if the
        kernels report a result that is not finite.
        """
        loaded = [kernel_cache.load(kernel.source, self.machine.isa) for kernel in kernels]
        pairs = zip(loaded, kernels, strict=True)
        ends = [(as_words([code.address, tasks]), as_words(sizes)) for code, (_, tasks, sizes) in pairs if tasks]

        def start(argument: bytes) -> None:
            # This call holds the room itself, as Python may free a daemon thread's locals while a kernel runs.
            room, addresses = spare.reserve(packed) if isinstance(packed, int) else None, from_words(argument)
            given = addresses.pop()
            words = _TwoWords(room.address if room else given, 0)
            arguments = argument[:32] + as_words([ctypes.addressof(words)]) + argument[32:-8]
            for header, sizes in ends:
                threads.run(header + arguments + sizes, (room, words))
            if again and words[1]:
                again(addresses)

        addresses = [*(buffer.address for buffer in buffers), 0 if isinstance(packed, int) else packed.address]
        return Relocatable(start, as_words(addresses), (loaded, buffers))
