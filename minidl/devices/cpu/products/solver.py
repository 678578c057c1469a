"""What the solvers that run a matrix product as one kernel share."""

import functools
from abc import abstractmethod
from collections.abc import Callable, Hashable, Sequence

from minidl.codegen.contraction import Contraction
from minidl.codegen.matrices import Gemm
from minidl.core.device import Buffer
from minidl.devices.cpu import kernel_cache
from minidl.devices.cpu.epilogue import Epilogue
from minidl.devices.cpu.llvm.sizes import Sizes
from minidl.devices.cpu.solver import Kernel, KernelSolver
from minidl.ir.operation import Problem
from minidl.ops.products import Matmul
from minidl.tuning.solver import Candidate, Context


def epilogue_of(problem: Problem, gemm: Gemm, sizes: Sizes | None = None) -> Epilogue | None:
    return Epilogue.of(problem, len(problem.inputs[0].shape) - 1 - gemm.swapped, sizes)


@functools.lru_cache(maxsize=256)
def _epilogue_fits_tiles(problem: Problem) -> bool:
    epilogue = epilogue_of(problem, Gemm.of(problem.core))
    return epilogue is None or epilogue.fits_tiles()


class ProductSolver(KernelSolver):
    """Takes products with no prologue. A kernel is given `a`, `b`, the first output, the epilogue's and sizes."""

    ops = (Matmul, Contraction)
    generate: Callable[..., str]  # It writes the kernel for an instruction set and a signature.

    @abstractmethod
    def signature(self, problem: Problem, candidate: Candidate, sizes: Sizes) -> tuple[Hashable, int]:
        """Return all that the kernel's code depends on, and its number of tasks."""

    def suits(self, problem: Problem, context: Context) -> bool:
        op = problem.op
        if not isinstance(problem.core.op, Matmul):
            return False
        return not isinstance(op, Contraction) or (not any(op.prologues) and _epilogue_fits_tiles(problem))

    def kernel(self, problem: Problem, candidate: Candidate, fixed_sizes: bool) -> Kernel:
        sizes = Sizes(fixed_sizes, len(problem.inputs) + len(problem.outputs))
        signature, tasks = self.signature(problem, candidate, sizes)
        return Kernel(kernel_cache.source(self.generate, self.isa, signature), tasks, sizes.words)

    def buffers(
        self, problem: Problem, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: Buffer
    ) -> Sequence[Buffer]:
        swapped = Gemm.of(problem.core).swapped
        return inputs[swapped], inputs[not swapped], outputs[0], *inputs[2:], *outputs[1:]
