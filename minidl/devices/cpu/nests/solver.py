"""The `jit` engine's solver for everything that a nest can hold."""

import functools
import itertools
from array import array
from collections.abc import Iterator, Sequence

from minidl.codegen.contraction import Contraction
from minidl.codegen.contraction_nests import is_small_product
from minidl.codegen.fused import REDUCTIONS, Batch, Fused, parts_of, parts_with_buffers
from minidl.codegen.limits import counts_in_32_bits
from minidl.codegen.matrices import Gemm
from minidl.codegen.nest import ELEMENT_OPS
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.isa import LINE, Isa
from minidl.devices.cpu.nests.reductions import MERGED_COLUMNS, merge
from minidl.devices.cpu.nests.schedule import Task
from minidl.devices.cpu.nests.writer import generate
from minidl.ir.operation import Problem
from minidl.ops.products import Matmul
from minidl.support.forks import cached_property
from minidl.support.sizes import ceil_div, round_up
from minidl.tuning.solver import Candidate, Context, Solver

SMALL_PRODUCT = 2**16  # Multiplications, in the whole stack.
SMALL_MATRICES = 2**6  # Multiplications, for one matrix of a stack of any length.
FEW_ROWS = 2


class _Prepared:
    """All that binding a problem needs. Its code is compiled when it is first bound."""

    def __init__(self, problem: Problem, isa: Isa, fixed_sizes: bool) -> None:
        self.source, self.sizes, tasks, loops, self.parts, self.reductions = generate(problem, isa, fixed_sizes)
        self.isa, self.tasks, self.results = isa, len(tasks), loops.results
        counts = {
            task.destination: (task.end_row - task.first_row)
            * (task.end_column - task.first_column if loops.columns_reduced else 1)
            for task in tasks
        }
        # This has each task's bounds, and then the number of terms behind each partial result.
        self.table = array("q", itertools.chain(*tasks, counts.values()))
        self.partials: dict[tuple[int, ...], tuple[int, ...]] = {}  # Each word's offset in the workspace.
        self.workspace_bytes = 0
        # With open sizes a kernel takes the arrays, and its merges are loaded, even while one task has all the terms.
        for outputs, reduction in self.reductions.items() if self.parts > 1 or not fixed_sizes else ():
            step = round_up(self.parts * self.results * reduction.held.itemsize, LINE) if self.parts > 1 else 0
            self.partials[outputs] = tuple([self.workspace_bytes + word * step for word in range(reduction.words)])
            self.workspace_bytes += reduction.words * step

    @cached_property
    def kernel(self) -> kernel_cache.LoadedKernel:
        return kernel_cache.load(self.source, self.isa)

    def bind(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: Buffer) -> list[Launch]:
        keep = (self.table, *[buffer.memory for buffer in (*inputs, *outputs, workspace)])
        table, _ = self.table.buffer_info()
        counts = table + self.tasks * len(Task._fields) * self.table.itemsize
        arguments, merges = [table, *[buffer.address for buffer in (*inputs, *outputs)], *self.sizes], []
        for slots, offsets in self.partials.items():
            partials = [workspace.address + offset for offset in offsets]
            kernel = kernel_cache.kernel(merge, self.isa, self.reductions[slots])
            own = [self.results, self.parts, counts, *partials, *(outputs[slot].address for slot in slots)]
            if self.parts > 1:
                merges.append(threads.launch(kernel, own, ceil_div(self.results, MERGED_COLUMNS), keep))
            arguments += partials
        return [threads.launch(self.kernel, arguments, self.tasks, keep), *merges]


_prepared = functools.lru_cache(maxsize=kernel_cache.KEPT_KERNELS)(_Prepared)


class Generated(Solver):
    """Runs any nest. Where several tasks share a reduction, their partial results are the workspace."""

    engine = "jit"
    ops = (*ELEMENT_OPS, *REDUCTIONS, Fused, Batch)

    def __init__(self, isa: Isa) -> None:
        self.isa = isa

    def refusal(self, problem: Problem, context: Context) -> str | None:
        if not counts_in_32_bits(problem):
            return "a tensor must have fewer than 2³¹ elements, so use a smaller batch"
        return None

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        nbytes = (
            0 if isinstance(problem.op, Batch) else _prepared(problem, self.isa, context.fixed_sizes).workspace_bytes
        )
        yield Candidate("generated", nbytes)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [_prepared(part, self.isa, context.fixed_sizes).source for part in parts_of(problem)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        launches = []
        for part, reads, writes in parts_with_buffers(problem, inputs, outputs):
            launches += _prepared(part, self.isa, context.fixed_sizes).bind(reads, writes, workspace)
        return in_order(launches)


class SmallProducts(Generated):
    """Runs a matrix product as a plain nest, where packing an operand would cost more than it saves."""

    ops = (Matmul, Contraction)

    def suits(self, problem: Problem, context: Context) -> bool:
        if not isinstance(problem.core.op, Matmul):
            return False
        gemm = Gemm.of(problem.core)
        thin = min(gemm.rows, gemm.inner, gemm.columns) <= FEW_ROWS
        # With open sizes the tiles' kernel is there already, and one more would not repay compiling it.
        most = max(SMALL_PRODUCT * context.fixed_sizes, gemm.matrices * SMALL_MATRICES)
        return is_small_product(problem, problem.operations if thin else most)
