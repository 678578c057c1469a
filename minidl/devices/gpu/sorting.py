"""Argsort by the merge sort of kernels/sort.cu."""

import struct
from collections.abc import Iterator, Sequence

import ml_dtypes

from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.generated import size_refusal
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.sources import specialised
from minidl.ir.dtypes import FLOATS
from minidl.ir.operation import Problem
from minidl.ops.sorting import Argsort
from minidl.support.sizes import aligned, ceil_div, power_of_two_above
from minidl.tuning.solver import Candidate, Context, Solver

THREADS = 256
ITEMS = 8  # A thread's. A tile of the widest items then takes 36 KiB of shared memory.


def _pitch(problem: Problem) -> int:
    """Return how many items of a row the first launch leaves for the others, which never make more of them."""
    length, count, tile = problem.inputs[0].shape[1], problem.outputs[0].shape[1], THREADS * ITEMS
    return min(length, ceil_div(length, tile) * count) if length > tile else 0


class Sorts(Solver):
    """The workspace is two lists of runs, which the merges read and write in turn."""

    engine = "cuda"
    ops = (Argsort,)

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        (x,) = problem.inputs
        yield Candidate("merges", 2 * aligned(x.shape[0] * _pitch(problem) * (16 if x.dtype.itemsize == 8 else 8)))

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        dtype = problem.inputs[0].dtype
        fraction = ml_dtypes.finfo(dtype).nmant if dtype in FLOATS else 0  # type: ignore[no-untyped-call]
        constants = {"THREADS": THREADS, "ITEMS": ITEMS, "FRACTION_BITS": fraction, "SIGNED": dtype.kind == "i"}
        return [specialised("sort.cu", dtype, constants)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        op, (source,), (rows, length) = problem.op, self.sources(problem, context, candidate), problem.inputs[0].shape
        assert isinstance(op, Argsort)
        tile, lists = THREADS * ITEMS, [workspace.address, workspace.address + candidate.workspace_bytes // 2]

        def launch(name: str, span: int, blocks: int) -> Launch:
            lists.reverse()
            pointers = inputs[0].address, *lists, outputs[0].address if span >= length else 0
            job = struct.pack("4Q6I", *pointers, rows, length, op.count, op.descending, span, _pitch(problem))
            return self.runner.launcher(source, name, (blocks * ceil_div(length, span), 1), THREADS, job)

        span = min(max(power_of_two_above(length), ITEMS), tile)
        launches = [launch("sort_tiles", span, ceil_div(rows, tile // span))]
        while span < length:
            span *= 2
            launches.append(launch("merge_runs", span, rows * ceil_div(min(span, op.count), tile)))
        return in_order(launches)
