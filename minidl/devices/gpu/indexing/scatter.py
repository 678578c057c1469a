"""Scatter by kernels/scatter.cu: with atomics or, where the bits must repeat, in the order of the sorted keys."""

import struct
from collections.abc import Iterator, Sequence

from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.indexing.sorting import Sorts
from minidl.devices.gpu.solver import KernelSolver
from minidl.devices.gpu.sources import specialised
from minidl.ir.dtypes import FLOATS
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.gathering import Scatter
from minidl.ops.sorting import Argsort
from minidl.support.sizes import aligned, ceil_div
from minidl.tuning.solver import Binding, Candidate, Context

THREADS = 256
LANES = 4  # The elements of a thread that fills or scatters.
SPREAD = 8  # Those of a thread that combines a run, which share its searches.
CHUNK = 64
ATOMICS, SORTED_RUNS = "atomics", "sorted runs"


class Scatters(KernelSolver):
    """The workspace of sorted runs holds the order, the chunks' totals and the sort's own."""

    ops = (Scatter,)

    def _sort(self, problem: Problem, context: Context) -> tuple[Problem, Binding]:
        keys, solver = problem.inputs[2], Sorts(self.runner)
        sort = Problem(Argsort(keys.shape[1], descending=False), (Spec(keys.shape[:2], keys.dtype),))
        return sort, Binding(solver, next(solver.candidates(sort, context)), context)

    def _workspace(self, problem: Problem, context: Context) -> tuple[int, int, int]:
        (x, rows, keys), (_, binding) = problem.inputs, self._sort(problem, context)
        return aligned(keys.nbytes), aligned(rows.size // CHUNK * x.dtype.itemsize), binding.candidate.workspace_bytes

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        if not context.deterministic or problem.inputs[0].dtype not in FLOATS:
            yield Candidate(ATOMICS)
        yield Candidate(SORTED_RUNS, sum(self._workspace(problem, context)))

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        assert isinstance(problem.op, Scatter)
        constants = {"THREADS": THREADS, "LANES": LANES, "SPREAD": SPREAD, "CHUNK": CHUNK}
        source = specialised("scatter.cu", problem.inputs[1].dtype, constants | {"ADDS": problem.op.combine == "add"})
        sort, binding = self._sort(problem, context)
        sorting = binding.sources(sort) if candidate.algorithm == SORTED_RUNS else []
        return [f"#define COMBINE op::{problem.op.combine}\n{source}", *sorting]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        (x, rows, keys), (y,), source = problem.inputs, problem.outputs, self.sources(problem, context, candidate)[0]
        (batch, length, width), count = rows.shape, y.shape[1]
        order_bytes, chunk_bytes, sort_bytes = self._workspace(problem, context)
        pointers = [*(buffer.address for buffer in (*inputs, *outputs, workspace)), workspace.address + order_bytes]
        job = struct.pack("6Q6I", *pointers, batch, length, count, width, length * (keys.shape[0] > 1), bool(x.shape))
        launches = []
        if candidate.algorithm == ATOMICS:
            threads = {"start": ceil_div(y.size, LANES), "scatter": ceil_div(rows.size, LANES)}
        else:
            sort, binding = self._sort(problem, context)
            order, spare = workspace.part(0, order_bytes), workspace.part(order_bytes + chunk_bytes, sort_bytes)
            launches.append(binding.bind(sort, inputs[2:], [order], spare))
            threads = {"combine_chunks": length // CHUNK * batch * width}
            threads["combine_runs"] = batch * count * ceil_div(width, SPREAD)
        for name, number in threads.items():
            if number:
                launches.append(self.runner.launcher(source, name, (ceil_div(number, THREADS), 1), THREADS, job))
        return in_order(launches)
