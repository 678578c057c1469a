"""From a nest to the source of its kernels, by filling in kernels/nest.cu and kernels/merge.cu."""

import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from minidl.codegen.nest import Nest
from minidl.devices.gpu.nests import sizes
from minidl.devices.gpu.nests.schedule import Schedule
from minidl.devices.gpu.nests.table import tabulate
from minidl.devices.gpu.nests.writer import Accumulator, Writer
from minidl.devices.gpu.sources import c_type, filled
from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import HALVES
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div, power_of_two_above, power_of_two_below, round_up

MERGE_THREADS = 256
FEWEST_MERGE_COLUMNS = 4  # of a block, which then reads whole sectors of moments
MERGE_AHEAD = 4  # The partial results that a thread takes, unless they are too many for a block.
USUAL_SPLITS = 512  # With open sizes, every merge is shaped for this many.


class Merge(NamedTuple):
    """The kernel that finishes split reductions."""

    source: str
    blocks: int  # for each reduction
    width: int  # the elements of each output
    partial_bytes: tuple[int, ...]  # of each reduction
    outputs: tuple[tuple[int, ...], ...]  # of each reduction


class GeneratedKernel(NamedTuple):
    """A nest's kernel. Its pointers are the inputs, the outputs, and the partial results of each split reduction."""

    sections: dict[str, list[str]]
    constants: dict[str, int]
    schedule: Schedule
    extent: int  # of the outermost dimension
    merge: Merge | None
    sizes: bytes  # These follow the jobs in its argument.
    shared_bytes: int = 0  # of dynamic shared memory

    @property
    def workspace_bytes(self) -> int:
        return sum(self.merge.partial_bytes) if self.merge else 0

    def source(self, jobs: int = 1) -> str:
        """Return the source of a kernel that serves this many tensors in one launch."""
        return filled("nest.cu", self.constants | {"JOBS": jobs}, self.sections)


def merge_kernel(
    problem: Problem, reductions: Sequence[Accumulator], splits: int, target: Target, fixed_sizes: bool
) -> Merge:
    outputs = tuple(reduction.terms[0].outputs for reduction in reductions)
    width = problem.outputs[outputs[0][0]].size
    # A block takes few columns and many splits of each, unless there are few splits or plenty of columns.
    usual = splits if fixed_sizes else USUAL_SPLITS
    for_few_splits = MERGE_THREADS // power_of_two_above(ceil_div(usual, MERGE_AHEAD))
    for_many_columns = power_of_two_below(width // (4 * target.multiprocessors))
    columns = max(for_few_splits, for_many_columns, min(FEWEST_MERGE_COLUMNS, power_of_two_below(width)))
    columns = min(columns, MERGE_THREADS)
    ahead = MERGE_AHEAD * (1 if usual * columns <= MERGE_AHEAD * MERGE_THREADS else 2)
    merges, numbers = [], itertools.count()
    for n, (reduction, slots) in enumerate(zip(reductions, outputs, strict=True)):
        types = [reduction.type, *(c_type(problem.outputs[slot].dtype) for slot in slots)]
        partials, *results = (f"({name}*)job.pointers[{next(numbers)}]" for name in types)
        arguments = ", ".join([partials, "job.splits", "job.width", *results])
        merges.append(f"if (blockIdx.y == {n}) merge_splits<MERGE_THREADS, {columns}, {ahead}>({arguments});")
    constants = {"MERGE_THREADS": MERGE_THREADS, "POINTERS": next(numbers), "QUICK": False}
    partial_bytes = tuple(round_up(reduction.nbytes * width * splits, 16) for reduction in reductions)
    source = filled("merge.cu", constants, {"merges": merges})
    return Merge(source, ceil_div(width, columns), width, partial_bytes, outputs)


def _block_constants(writer: Writer, target: Target) -> dict[str, int]:
    """Return what `merge_block` must know of the threads that share a column."""
    table, threads = writer.table, writer.schedule.tiling.threads
    if not writer.reductions:
        return {"BLOCK_ROWS": 1, "ROWS_IN_WARP": 1, "SCRATCH_BYTES": 1}
    rows, block = math.prod(threads[d] for d in table.rows), math.prod(threads)
    # Threads merge through registers if they are neighbours in a warp, and the block has only whole warps.
    innermost = itertools.takewhile(lambda d: d in table.rows or threads[d] == 1, range(len(threads)))
    neighbours = math.gcd(math.prod(threads[d] for d in innermost), target.warp_width)
    in_warp = 1 if block % target.warp_width else neighbours
    accumulators = block // in_warp * writer.main.own_columns * writer.own_lanes
    wanted = accumulators * max(reduction.nbytes for reduction in writer.reductions) if rows > in_warp else 1
    return {"BLOCK_ROWS": rows, "ROWS_IN_WARP": in_warp, "SCRATCH_BYTES": min(wanted, target.shared_bytes // 2)}


def generate(
    problem: Problem, nest: Nest, target: Target, may_split: bool = True, fixed_sizes: bool = True
) -> GeneratedKernel:
    """Return the kernel of a nest. `may_split` lets several blocks share a reduction, which takes workspace."""
    return kernel_of(Writer(problem, tabulate(nest, problem, fixed_sizes), target, may_split), target)


def kernel_of(writer: Writer, target: Target) -> GeneratedKernel:
    """Return the kernel whose statements a writer gives."""
    problem, table, schedule, pointers = writer.problem, writer.table, writer.schedule, writer.pointers()
    constants = {
        "THREADS": schedule.threads,
        "RESIDENT_BLOCKS": schedule.resident_blocks,
        "LANES": table.lanes,
        **_block_constants(writer, target),
        "SPLIT": writer.is_split,
        "STAGED": table.nest.staged,
        "POINTERS": len(pointers),
        "QUICK": any(spec.dtype in HALVES for spec in (*problem.inputs, *problem.outputs)),
    }
    merge = None
    if writer.is_split:
        merge = merge_kernel(problem, writer.reductions, schedule.splits, target, table.fixed_sizes)
    marked = writer.body()
    body, words = (sizes.fixed(marked), b"") if table.fixed_sizes else sizes.opened(marked)
    if len(words) + 8 * len(pointers) > target.argument_bytes // 2:
        body, words = sizes.fixed(marked), b""
    words = words or bytes(8)  # C has no empty arrays.
    sections, constants["SIZES"] = {"headers": [], "pointers": pointers, "body": body}, len(words) // 8
    return GeneratedKernel(sections, constants, schedule, table.dimensions[-1].extent, merge, words)
