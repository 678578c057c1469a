"""The base of a GPU's solvers of attention, and the one that takes any problem."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence

from minidl.codegen.heads import Addresses, Heads, attention_of, fusing_refusal
from minidl.core.backprop import Backward
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.attention.kernels import AttentionKernels, Bias
from minidl.devices.gpu.solver import KernelSolver
from minidl.ir.operation import Operation, Problem
from minidl.ops.attention import Attention
from minidl.tuning.solver import Candidate, Context

LARGE_SCORES = 2**30  # Up to this many bytes the decomposition is taken, as its products have the libraries' speed.


class AttentionSolver(KernelSolver):
    """Runs its own kernels, and then those that mend their results if a value that must not count could spoil them."""

    ops: tuple[type[Operation], ...] = (Attention, Backward)
    writes_strided = True
    spreads_nan = True  # Tensor cores cannot skip a masked pair, and multiply it by 0.

    @abstractmethod
    def own_sources(self, kernels: AttentionKernels, candidate: Candidate) -> list[str]: ...

    @abstractmethod
    def own_launches(
        self, problem: Problem, context: Context, candidate: Candidate, at: Addresses
    ) -> Iterable[Launch]: ...

    def bias(self, heads: Heads) -> Bias | None:
        """Return the form in which its own kernels need the masks joined, if they do."""
        return None

    def kernels(self, problem: Problem) -> AttentionKernels:
        heads = Heads.of(problem)
        mends = self.spreads_nan and (heads.is_masked or heads.is_selected)
        return AttentionKernels(heads, self.target, mends, self.bias(heads))

    def mending_bytes(self, problem: Problem) -> int:
        """Return the workspace of the mending, and of the gradients that nobody needs."""
        kernels = self.kernels(problem)
        return kernels.workspace_bytes if kernels.mends else kernels.heads.unwanted_bytes

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        kernels = self.kernels(problem)
        return self.own_sources(kernels, candidate) + ([kernels.source] if kernels.mends else [])

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        kernels = self.kernels(problem)
        at = kernels.heads.addresses(inputs, outputs, workspace)
        mending = kernels.launches(self.runner, at) if kernels.mends else []
        return in_order([*self.own_launches(problem, context, candidate, at), *mending])


class TiledAttention(AttentionSolver):
    """Attention in memory that is linear in the length, for what no other solver takes. It uses no tensor cores."""

    spreads_nan = False

    def suits(self, problem: Problem, context: Context) -> bool:
        return attention_of(problem) is not None

    def refusal(self, problem: Problem, context: Context) -> str | None:
        too_wide = "a row of its heads does not fit in shared memory"
        return fusing_refusal(problem) or (None if self.kernels(problem).tile_rows else too_wide)

    def beats_decomposition(self, problem: Problem) -> bool:
        return Heads.of(problem).score_bytes > LARGE_SCORES

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("tiled", self.kernels(problem).workspace_bytes)

    def own_sources(self, kernels: AttentionKernels, candidate: Candidate) -> list[str]:
        return [kernels.source]

    def own_launches(self, problem: Problem, context: Context, candidate: Candidate, at: Addresses) -> Iterable[Launch]:
        return self.kernels(problem).launches(self.runner, at)
