"""The `jit` engine's solver for attention."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from minidl.codegen.heads import Heads, attention_of, fusing_refusal
from minidl.core.backprop import Backward
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.attention import backward, forward
from minidl.devices.cpu.attention.builder import QUERIES, Layout, Signature, arguments
from minidl.devices.cpu.isa import Isa, Machine
from minidl.ir.operation import Problem
from minidl.ops.attention import Attention
from minidl.support.sizes import aligned, ceil_div
from minidl.tuning.solver import Candidate, Context, Solver

FEW_QUERIES = 4  # Up to here, most lanes of a tile would be idle.
FEW_SCORES = 512  # This counts those of one head.
LARGE_SCORE_BYTES = 2**24
MOST_PARTS = 16  # Each part of a group has a slab as large as its keys and values.

Generator = Callable[[Isa, Signature], str]


def _goes_by_query(heads: Heads) -> bool:
    return heads.queries <= FEW_QUERIES and not (heads.is_backward or heads.op.dropout_p)


def _kernels(heads: Heads, configuration: Any) -> list[tuple[Generator, int]]:
    """Return each kernel with its number of tasks. A configuration is backward's parts, or forward's queries a task."""
    if heads.is_backward:
        groups = heads.count // heads.group
        return [(backward.gradients, groups * configuration), *[(backward.sum_of_slabs, groups)] * (configuration > 1)]
    generate = forward.tiled if configuration == QUERIES else forward.by_query
    return [(generate, heads.count * ceil_div(heads.queries, configuration))]


class TiledAttention(Solver):
    """Its workspace is the unwanted gradients, each thread's scratch, and in backward the slabs."""

    engine = "jit"
    ops = (Attention, Backward)
    writes_strided = True
    whole_at_open_sizes = True

    def __init__(self, machine: Machine) -> None:
        self.isa, self.threads = machine.isa, machine.threads

    def suits(self, problem: Problem, context: Context) -> bool:
        return attention_of(problem) is not None

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return fusing_refusal(problem)

    def beats_decomposition(self, problem: Problem) -> bool:
        """Tiny heads leave most of a tile idle, so their scores are quicker to keep in the cache."""
        heads = Heads.of(problem)
        fills_tiles = heads.queries >= QUERIES // 8 and heads.queries * heads.keys >= FEW_SCORES
        return _goes_by_query(heads) or fills_tiles or heads.score_bytes > LARGE_SCORE_BYTES

    def _start_of_slabs(self, heads: Heads) -> int:
        layout = Layout(self.isa, Signature.of(heads))
        return heads.unwanted_bytes + aligned(self.threads * layout.scratch * layout.itemsize)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        heads = Heads.of(problem)
        layout, start = Layout(self.isa, Signature.of(heads)), self._start_of_slabs(heads)
        if not heads.is_backward:
            if _goes_by_query(heads):
                yield Candidate("query by query", start, 1)
            yield Candidate("tiled", start, QUERIES)
            return
        groups, slab_bytes = heads.count // heads.group, layout.slab(heads.keys) * layout.itemsize
        most = min(heads.group * ceil_div(heads.queries, QUERIES), MOST_PARTS)
        # These are the fewest parts that keep the threads about as busy as any number would.
        times = {parts: ceil_div(groups * parts, self.threads) / parts for parts in range(1, most + 1)}
        parts = next(parts for parts, time in times.items() if time <= 1.15 * min(times.values()))
        if parts > 1:
            yield Candidate(f"tiled in {parts} parts", start + groups * parts * slab_bytes, parts)
        yield Candidate("tiled", start + self.threads * slab_bytes, 1)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        signature = Signature.of(heads := Heads.of(problem))
        return [kernel_cache.source(each, self.isa, signature) for each, _ in _kernels(heads, candidate.configuration)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        heads, configuration, keep = Heads.of(problem), candidate.configuration, (inputs, outputs, workspace)
        assert isinstance(configuration, int)
        slabs = workspace.address + self._start_of_slabs(heads)
        words = arguments(heads, heads.addresses(inputs, outputs, workspace), configuration, slabs)
        kernels = zip(self.sources(problem, context, candidate), _kernels(heads, configuration), strict=True)
        return in_order(
            [threads.launch(kernel_cache.load(source, self.isa), words, tasks, keep) for source, (_, tasks) in kernels]
        )
