"""Argsort by the merge sort of kernels/sort.cu or, for long rows, by the radix sort of kernels/radix.cu."""

import itertools
import struct
from collections.abc import Iterator, Sequence

import ml_dtypes

from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.indexing.cumulative import RunningTotals
from minidl.devices.gpu.solver import KernelSolver
from minidl.devices.gpu.sources import specialised
from minidl.ir.dtypes import FLOATS, INT32, DType
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.cumulative import Cumulative
from minidl.ops.sorting import Argsort
from minidl.support.sizes import aligned, ceil_div, power_of_two_above
from minidl.tuning.solver import Binding, Candidate, Context

THREADS = 256
ITEMS = 8  # A thread's. A tile of the widest items then takes 36 KiB of shared memory.
DIGITS = 256
LONG_ROW = 2**19  # From here on, the merges take more passes over memory than the bytes of a key do.


def _source(file: str, dtype: DType) -> str:
    fraction = ml_dtypes.finfo(dtype).nmant if dtype in FLOATS else 0  # type: ignore[no-untyped-call]
    constants = {"THREADS": THREADS, "ITEMS": ITEMS, "FRACTION_BITS": fraction, "SIGNED": dtype.kind == "i"}
    return specialised(file, dtype, constants)


def _pitch(problem: Problem) -> int:
    """Return how many items of a row the first launch leaves for the others, which never make more of them."""
    length, count, tile = problem.inputs[0].shape[1], problem.outputs[0].shape[1], THREADS * ITEMS
    return min(length, ceil_div(length, tile) * count) if length > tile else 0


class Sorts(KernelSolver):
    """The workspace is two lists of runs, which the merges read and write in turn."""

    ops = (Argsort,)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        (x,) = problem.inputs
        yield Candidate("merges", 2 * aligned(x.shape[0] * _pitch(problem) * (16 if x.dtype.itemsize == 8 else 8)))

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [_source("sort.cu", problem.inputs[0].dtype)]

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


class RadixSorts(Sorts):
    """The workspace is two lists of items, each tile's counts of the digits, their running sums, and room for those."""

    def suits(self, problem: Problem, context: Context) -> bool:
        (x,), (y,) = problem.inputs, problem.outputs
        return x.dtype.itemsize <= 4 and x.shape[1] >= LONG_ROW and 8 * y.size > x.size

    def _sums(self, problem: Problem, context: Context) -> tuple[Problem, Binding]:
        (rows, length), solver = problem.inputs[0].shape, RunningTotals(self.runner)
        sums = Problem(Cumulative("add"), (Spec((rows, ceil_div(length, THREADS * ITEMS), DIGITS), INT32),))
        return sums, Binding(solver, next(solver.candidates(sums, context)), context)

    def _workspace(self, problem: Problem, context: Context) -> list[int]:
        sums, binding = self._sums(problem, context)
        items, counts = aligned(8 * problem.inputs[0].size), aligned(sums.inputs[0].nbytes)
        return [items, items, counts, counts, binding.candidate.workspace_bytes]

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("radix", sum(self._workspace(problem, context)))

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        sums, binding = self._sums(problem, context)
        return [_source("radix.cu", problem.inputs[0].dtype), *binding.sources(sums)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        op, (x,), sizes = problem.op, problem.inputs, self._workspace(problem, context)
        assert isinstance(op, Argsort)
        *lists, counts, ends, spare = map(workspace.part, itertools.accumulate(sizes, initial=0), sizes)
        (sums, binding), source = self._sums(problem, context), _source("radix.cu", x.dtype)
        (rows, tiles, _), launches = sums.inputs[0].shape, []
        for byte in range(x.dtype.itemsize):
            positions = outputs[0].address if byte == x.dtype.itemsize - 1 else 0
            pointers = (each.address for each in (inputs[0], lists[byte % 2], lists[1 - byte % 2], counts, ends))
            job = struct.pack("6Q4I", *pointers, positions, x.shape[1], op.count, op.descending, byte)
            count, place = (
                self.runner.launcher(source, name, (tiles, rows), THREADS, job) for name in ("count", "place")
            )
            launches += [count, binding.bind(sums, [counts], [ends], spare), place]
        return in_order(launches)
