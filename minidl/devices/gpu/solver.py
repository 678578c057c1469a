"""What the solvers of minidl's own GPU kernels have in common."""

from minidl.codegen.limits import counts_in_32_bits
from minidl.devices.gpu.kernel_cache import Runner
from minidl.ir.operation import Problem
from minidl.tuning.solver import Context, Solver


def size_refusal(problem: Problem) -> str | None:
    """Return why no GPU kernel can index this problem, if none can."""
    if not counts_in_32_bits(problem, terms_too=True):  # The libraries' kernels have the same limit.
        return "a tensor on the GPU must have fewer than 2³¹ elements, so use a smaller batch"
    return None


class KernelSolver(Solver):
    """A solver that has `runner` compile and launch its kernels. Another vendor's device renames its engine."""

    engine = "cuda"

    def __init__(self, runner: Runner) -> None:
        self.runner, self.target = runner, runner.target

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem)
