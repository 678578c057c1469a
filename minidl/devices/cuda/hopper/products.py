"""Matrix products by product.cu, for the epilogues that cuBLASLt does not know, such as GELU and its gradient."""

import functools
import struct
from collections.abc import Iterator, Sequence

from minidl.codegen.contraction import Contraction, standard_epilogue
from minidl.codegen.matrices import Gemm, Steps
from minidl.core.device import Buffer, Launch
from minidl.devices.cuda.hopper import frames
from minidl.devices.cuda.hopper.epilogue import (
    ACROSS,
    CLUSTER,
    DOWN,
    SHARED_BYTES,
    THREADS,
    HopperKernel,
    hopper_kernel,
)
from minidl.devices.cuda.hopper.frames import LANES, SIDE
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.nests.solver import partials_in, then_merging
from minidl.devices.gpu.solver import size_refusal
from minidl.ir.dtypes import HALVES
from minidl.ir.operation import Problem
from minidl.ops.products import Matmul
from minidl.support.sizes import ceil_div, round_up
from minidl.tuning.solver import Candidate, Context, Solver

# The pass over memory that an epilogue saves takes as long as this many steps of the product's inner axis.
SAVED_STEPS = 200
SHORTEST_INNER = 256  # A shorter product is over before four warps have finished the tile before it.


def _tensor_map(address: int, steps: Steps, rows: int, columns: int) -> bytes:
    return frames.tensor_map(address, (columns, rows) if steps.across == 1 else (rows, columns), [max(steps)])


def _job(gemm: Gemm, addresses: list[int]) -> bytes:
    """Return the kernel's argument, from the addresses of its buffers."""
    a, b = addresses[gemm.swapped], addresses[not gemm.swapped]
    maps = _tensor_map(a, gemm.a, gemm.rows, gemm.inner) + _tensor_map(b, gemm.b, gemm.inner, gemm.columns)
    return maps + struct.pack(f"{len(addresses)}Q3i", *addresses, gemm.rows, gemm.inner, gemm.columns)


def _is_possible(problem: Problem) -> bool:
    """Return whether a Contraction is one aligned product of 16-bit matrices, which reduces only down its columns."""
    op, core = problem.op, problem.core
    assert isinstance(op, Contraction)
    if any(op.prologues) or not isinstance(core.op, Matmul) or core.inputs[0].dtype not in HALVES:
        return False
    gemm, (result,) = Gemm.of(core), core.outputs
    is_aligned = gemm.columns % LANES == 0 and all(max(steps) % LANES == 0 for steps in (gemm.a, gemm.b))
    if gemm.stack or not is_aligned or min(gemm.rows, gemm.inner, gemm.columns) < SIDE:
        return False
    down, across = (axis for axis in result.order if result.shape[axis] > 1)
    reductions = [formula.reduction for formula in op.epilogue if formula.reduction]
    return all(down in each.axes and across not in each.axes for each in reductions)


def _pairs_of_tiles(gemm: Gemm) -> int:
    return ceil_div(gemm.rows, CLUSTER * DOWN * SIDE) * ceil_div(gemm.columns, ACROSS * SIDE)


def _pays(gemm: Gemm, clusters: int) -> bool:
    """Return whether the epilogue saves more than is lost where tiles of one size leave multiprocessors idle."""
    covered = round_up(_pairs_of_tiles(gemm), clusters) * CLUSTER * DOWN * ACROSS * SIDE**2
    lost_steps = (covered / (gemm.rows * gemm.columns) - 1) * gemm.inner
    return _pairs_of_tiles(gemm) > clusters and gemm.inner >= SHORTEST_INNER and lost_steps < SAVED_STEPS


class HopperProducts(Solver):
    """Takes the large products whose epilogue would otherwise be a kernel of its own."""

    engine = "cuda"
    ops = (Contraction,)
    sliceable, rivals_any_core = False, True

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self._clusters = runner.target.multiprocessors // CLUSTER

    def suits(self, problem: Problem, context: Context) -> bool:
        if self.runner.target.architecture != frames.ARCHITECTURE or standard_epilogue(problem) is not None:
            return False
        return _is_possible(problem) and _pays(Gemm.of(problem.core), self._clusters)

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem)

    def _kernel(self, problem: Problem) -> HopperKernel:
        return hopper_kernel(problem, Gemm.of(problem.core), self.runner.target)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        merge = self._kernel(problem).merge
        yield Candidate("Hopper gemm", sum(merge.partial_bytes) if merge else 0)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        kernel = self._kernel(problem)
        return [kernel.source, *([kernel.merge.source] if kernel.merge else [])]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        gemm, (source, merge) = Gemm.of(problem.core), self._kernel(problem)
        addresses = [*(buffer.address for buffer in (*inputs, *outputs)), *partials_in(workspace, merge)]
        grid = CLUSTER * min(_pairs_of_tiles(gemm), self._clusters), 1
        launcher = functools.partial(self.runner.launcher, source, "product", grid, THREADS, shared_bytes=SHARED_BYTES)
        first = frames.with_tensor_maps(launcher, functools.partial(_job, gemm), addresses)
        return then_merging(self.runner, first, merge, ceil_div(gemm.rows, SIDE), outputs, workspace)
