"""The bases of the CPU's solvers: one that launches a single kernel, and one that hands its problem on."""

import functools
from abc import abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.core.device import Buffer, Launch
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.isa import Machine
from minidl.ir.operation import Problem
from minidl.tuning.solver import Candidate, Context, Solver


class Kernel(NamedTuple):
    """A kernel's LLVM IR, and how it is launched."""

    source: str
    tasks: int
    numbers: Sequence[int]  # These are its arguments after the buffers.


class KernelSolver(Solver):
    """Runs a problem as one kernel. Unless it has `candidates` of its own, it offers `algorithm`, with no workspace."""

    engine = "jit"
    algorithm: str

    def __init__(self, machine: Machine) -> None:
        self.machine, self.isa = machine, machine.isa
        self._kernel = functools.lru_cache(kernel_cache.KEPT_KERNELS)(self.kernel)  # Layers repeat the same problems.

    @abstractmethod
    def kernel(self, problem: Problem, candidate: Candidate, fixed_sizes: bool) -> Kernel: ...

    def buffers(
        self, problem: Problem, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: Buffer
    ) -> Sequence[Buffer]:
        """Return the kernel's first arguments."""
        return (*inputs, *outputs, workspace)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate(self.algorithm)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [self._kernel(problem, candidate, context.fixed_sizes).source]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        source, tasks, numbers = self._kernel(problem, candidate, context.fixed_sizes)
        buffers = self.buffers(problem, inputs, outputs, workspace)
        arguments = [*(buffer.address for buffer in buffers), *numbers]
        return threads.launch(kernel_cache.load(source, self.isa), arguments, tasks, tuple([x.memory for x in buffers]))


class Delegating(Solver):
    """Has `inner` solve a related problem."""

    engine = "jit"

    def __init__(self, inner: Solver) -> None:
        self.inner = inner

    @abstractmethod
    def related(self, problem: Problem) -> Problem: ...

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return self.inner.refusal(self.related(problem), context)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        return self.inner.candidates(self.related(problem), context)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return self.inner.sources(self.related(problem), context, candidate)
