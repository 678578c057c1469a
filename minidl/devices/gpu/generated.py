"""The `cuda` engine: solvers whose kernels are generated from nests."""

import functools
import itertools
import math
import struct
from collections.abc import Iterator, Sequence

from minidl.codegen.contraction import Contraction
from minidl.codegen.contraction_nests import contraction_nest, is_small_product
from minidl.codegen.fused import Batch, Fused
from minidl.codegen.limits import counts_in_32_bits
from minidl.codegen.nest import ELEMENT_OPS, by_patches, nest_of
from minidl.codegen.stages import REDUCTIONS
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.generate import MERGE_COLUMNS, MERGE_THREADS, Kernel, generate
from minidl.devices.gpu.kernel_cache import Runner
from minidl.ir.operation import Problem
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, ConvForward
from minidl.ops.products import Matmul
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context, Solver

MOST_POINTERS = 4000  # a kernel's arguments must fit in 32 KiB
SMALL_PRODUCT = 2**23  # multiplications: up to here a product takes about as long as its launch
_CONTRACTIONS = (Matmul, ConvForward, ConvBackwardData, ConvBackwardFilter, Contraction)


def size_refusal(problem: Problem) -> str | None:
    if not counts_in_32_bits(problem, terms_too=True):  # as cuDNN's kernels must too
        return "a tensor on the GPU must have fewer than 2³¹ elements, so use a smaller batch"
    return None


@functools.lru_cache(maxsize=2048)
def _kernel(problem: Problem, multiprocessors: int, may_split: bool) -> Kernel:
    nest = contraction_nest(problem) if problem.op.contraction else by_patches(nest_of(problem), problem)
    return generate(problem, nest, multiprocessors, may_split)


class Generated(Solver):
    engine = "cuda"
    ops = (*ELEMENT_OPS, *REDUCTIONS, Fused, Batch, *_CONTRACTIONS)
    last_resort, sliceable = True, False

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def refusal(self, problem: Problem, context: Context) -> str | None:
        if not isinstance(problem.op, Batch) and len(problem.inputs) + len(problem.outputs) > MOST_POINTERS:
            return f"one op takes at most {MOST_POINTERS} tensors, so concatenate in groups"
        return size_refusal(problem)

    def _kernels(self, problem: Problem, may_split: bool) -> list[Kernel]:
        parts = problem.op.parts if isinstance(problem.op, Batch) else (problem,)
        return [_kernel(part, self.runner.target.multiprocessors, may_split) for part in parts]

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        name = "direct" if problem.op.contraction else "generated"
        if workspace := sum(self._kernels(problem, True)[0].partial_bytes):
            yield Candidate(f"{name}, split", workspace, True)
        yield Candidate(name, 0, not workspace)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        kernels = self._kernels(problem, bool(candidate.configuration))
        return [_largest(kernels).source(len(kernels))]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        kernels = self._kernels(problem, bool(candidate.configuration))
        kernel, jobs, blocks = _largest(kernels), b"", 0
        reads, writes = len(inputs) // len(kernels), len(outputs) // len(kernels)
        partials = list(itertools.accumulate(kernel.partial_bytes, initial=workspace.address))[:-1]
        for n, (_, _, table, plan, _) in enumerate(kernels):
            buffers = (*inputs[n * reads : (n + 1) * reads], *outputs[n * writes : (n + 1) * writes])
            pointers = [*(buffer.address for buffer in buffers), *partials]
            splits = min(plan.splits, ceil_div(table.rows, kernel.schedule.block_rows * kernel.schedule.ahead))
            jobs += struct.pack(f"{len(pointers)}Q4i", *pointers, table.columns, table.rows, blocks, splits)
            blocks += plan.tiles * splits
        source, threads = kernel.source(len(kernels)), kernel.schedule.block_columns * kernel.schedule.block_rows
        first = self.runner.launcher(source, "nest", (blocks, 1), threads, jobs)
        if not candidate.workspace_bytes:
            return first
        width = math.prod(kernel.table.nest.shape[axis] for axis in kernel.table.column_axes)
        second = self.runner.launcher(
            source, "merge", (ceil_div(width, MERGE_COLUMNS), len(partials)), MERGE_THREADS, jobs
        )
        return in_order([first, second])


def _largest(kernels: Sequence[Kernel]) -> Kernel:
    """The parts of a batch differ only in their number of rows, and the longest one's code serves them all."""
    return max(kernels, key=lambda kernel: kernel.table.rows)


class SmallProducts(Generated):
    """Goes before the libraries for matrix products that are too small to repay their planning."""

    ops = (Matmul, Contraction)

    def suits(self, problem: Problem, context: Context) -> bool:
        return is_small_product(problem, SMALL_PRODUCT) and not contraction_nest(problem).staged
