"""The `cuda` engine: solvers whose kernels are generated from nests."""

import functools
import itertools
import struct
from collections.abc import Iterator, Sequence
from typing import TypeVar

from minidl.codegen.contraction import Contraction
from minidl.codegen.contraction_nests import contraction_nest, is_small_product
from minidl.codegen.fused import REDUCTIONS, Batch, Fused, parts_of, parts_with_buffers
from minidl.codegen.matrices import Gemm
from minidl.codegen.nest import ELEMENT_OPS, by_patches, nest_of
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.nests.kernel import MERGE_THREADS, GeneratedKernel, Merge, generate
from minidl.devices.gpu.solver import KernelSolver, size_refusal
from minidl.devices.gpu.target import Target
from minidl.ir.operation import Problem
from minidl.ops.convolution import Convolve
from minidl.ops.products import Matmul
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context

T = TypeVar("T")

OTHER_ARGUMENTS = 95  # A kernel's sizes and its pointers to partial results take less room than this many pointers.
SMALL_PRODUCT = 2**23  # multiplications: up to here a product takes about as long as its launch
SMALL_OPEN_PRODUCT = 2**16  # A library compiles nothing for a new length, whereas a nest has classes of lengths.
SMALL_MATRICES = 2**12  # The multiplications for one matrix of a stack of any length.


@functools.lru_cache(maxsize=2048)
def _kernel(problem: Problem, target: Target, may_split: bool, fixed_sizes: bool) -> GeneratedKernel:
    nest = contraction_nest(problem) if problem.op.contraction else by_patches(nest_of(problem), problem)
    return generate(problem, nest, target, may_split, fixed_sizes)


class Generated(KernelSolver):
    """Runs any nest. A split reduction is two kernels, and its partial results are the workspace."""

    ops = (*ELEMENT_OPS, *REDUCTIONS, Fused, Batch, Matmul, Convolve, Contraction)
    last_resort, sliceable = True, False

    def refusal(self, problem: Problem, context: Context) -> str | None:
        most = self.target.argument_bytes // 8 - OTHER_ARGUMENTS
        if not isinstance(problem.op, Batch) and len(problem.inputs) + len(problem.outputs) > most:
            return f"one op takes at most {most} tensors, so concatenate in groups"
        return size_refusal(problem)

    def kernel(self, problem: Problem, context: Context, configuration: object) -> GeneratedKernel:
        """Return the problem's kernel. The parts of a batch differ only in length, so the longest's serves all."""
        longest = max(parts_of(problem), key=lambda part: part.outputs[0].size)
        return _kernel(longest, self.target, bool(configuration), context.fixed_sizes)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        name = "direct" if problem.op.contraction else "generated"
        kernel = self.kernel(problem, context, True)
        if kernel.merge:
            yield Candidate(f"{name}, split", kernel.workspace_bytes, True)
        yield Candidate(name, 0, not kernel.merge)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        kernel = self.kernel(problem, context, candidate.configuration)
        counts = dict.fromkeys(map(len, _groups(kernel, parts_of(problem), self.target)))
        return [*map(kernel.source, counts), *([kernel.merge.source] if kernel.merge else [])]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        kernel = self.kernel(problem, context, candidate.configuration)
        if len(parts_of(problem)) > 1:
            groups = _groups(kernel, list(parts_with_buffers(problem, inputs, outputs)), self.target)
            return in_order([_batch_launch(self.runner, kernel, group) for group in groups])
        source, schedule = kernel.source(), kernel.schedule
        merge, addresses = kernel.merge, [buffer.address for buffer in (*inputs, *outputs)]
        addresses += partials_in(workspace, merge)
        job = _job(addresses, kernel.extent, schedule.row_tiles, 0, schedule.splits) + kernel.sizes
        grid = schedule.tiles, schedule.splits
        first = self.runner.launcher(source, "nest", grid, schedule.threads, job, shared_bytes=kernel.shared_bytes)
        return then_merging(self.runner, first, merge, schedule.splits, outputs, workspace)


def partials_in(workspace: Buffer, merge: Merge | None) -> list[int]:
    """Return the address of each split reduction's partial results."""
    return list(itertools.accumulate(merge.partial_bytes if merge else (), initial=workspace.address))[:-1]


def then_merging(
    runner: Runner, first: Launch, merge: Merge | None, splits: int, outputs: Sequence[Buffer], workspace: Buffer
) -> Launch:
    """Return a launch that is followed by the merge of its partial results, if it leaves any."""
    if merge is None:
        return first
    pointers = []
    for address, slots in zip(partials_in(workspace, merge), merge.outputs, strict=True):
        pointers += [address, *(outputs[slot].address for slot in slots)]
    job = struct.pack(f"{len(pointers)}Q2i", *pointers, splits, merge.width)
    grid = (merge.blocks, len(merge.outputs))
    return in_order([first, runner.launcher(merge.source, "merge", grid, MERGE_THREADS, job, early=True)])


def _job(pointers: Sequence[int], extent: int, row_tiles: int, first_block: int, splits: int) -> bytes:
    return struct.pack(f"{len(pointers)}Q4I", *pointers, extent, row_tiles, first_block, splits)


def _groups(kernel: GeneratedKernel, parts: Sequence[T], target: Target) -> list[Sequence[T]]:
    """Cut a batch's parts into groups whose jobs fit in the argument of one launch."""
    job_bytes = len(_job([0] * kernel.constants["POINTERS"], 0, 0, 0, 0))
    most = max((target.argument_bytes - len(kernel.sizes)) // job_bytes, 1)
    return [parts[start : start + most] for start in range(0, len(parts), most)]


def _batch_launch(
    runner: Runner, kernel: GeneratedKernel, parts: Sequence[tuple[Problem, Sequence[Buffer], Sequence[Buffer]]]
) -> Launch:
    """Return one launch for some parts of a batch, each with its inputs and outputs."""
    tiling, jobs, blocks = kernel.schedule.tiling, b"", 0
    assert len(tiling.order) == 1, "only flat kernels are batched"
    for part, reads, writes in parts:
        extent = part.outputs[0].size
        row_tiles = ceil_div(extent, tiling.lanes * tiling.span(0))
        splits = min(row_tiles, kernel.schedule.splits)
        jobs += _job([buffer.address for buffer in (*reads, *writes)], extent, row_tiles, blocks, splits)
        blocks += splits
    grid = (blocks, 1) if len(parts) > 1 else (1, blocks)  # A lone job has its splits along the second axis.
    return runner.launcher(kernel.source(len(parts)), "nest", grid, kernel.schedule.threads, jobs + kernel.sizes)


class SmallProducts(Generated):
    """Goes before the libraries for matrix products that are too small to repay their planning, or fill a tile."""

    ops = (Matmul, Contraction)
    last_resort = False

    def suits(self, problem: Problem, context: Context) -> bool:
        most = SMALL_PRODUCT if context.fixed_sizes else SMALL_OPEN_PRODUCT
        matrices = Gemm.of(problem.core).matrices if isinstance(problem.core.op, Matmul) else 0
        return is_small_product(problem, max(most, matrices * SMALL_MATRICES))
