"""Attention of a few queries, as in a step of decoding, by kernels/decoding.cu."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.codegen.heads import Heads, fusing_refusal
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.attention import AttentionKernels
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.solver import size_refusal
from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import HALVES, widened
from minidl.ir.operation import Problem
from minidl.ops.attention import Attention
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context, Solver

MOST_QUERIES = 1  # Each query reads the keys again, so more are better served by tiles.
# Each head of a group reads their keys again. Beyond so many elements, tensor cores that read them once are quicker.
MOST_SHARED_KEYS = 2**26
WIDEST = 256
VECTOR_BYTES = 16
THREADS = 256
AHEAD = 4  # A thread has so many keys and values in flight.
SPLIT_TURNS = 4  # Up to so many turns of a block's loop take less time than a second launch.
BLOCKS_EACH = 4  # So many blocks keep a multiprocessor busy.


class _Shares(NamedTuple):
    """How the keys are shared out."""

    piece: int  # The elements in one load.
    lanes: int  # The threads that share a key.
    splits: int  # The blocks that share a query, if there is workspace for their results.
    split_bytes: int

    @staticmethod
    def of(heads: Heads, target: Target) -> "_Shares":
        steps = [step for name in "qkv" for step in (*heads.operands[name].stack, heads.operands[name].row)]
        piece = math.gcd(VECTOR_BYTES // heads.dtype.itemsize, heads.width, heads.value_width, *steps)
        pieces = max(heads.width, heads.value_width) // piece
        lanes = min(1 << (pieces - 1).bit_length(), target.warp_width)
        rows, turns = heads.count * heads.queries, ceil_div(heads.keys, AHEAD * THREADS // lanes)
        splits = min(turns, ceil_div(BLOCKS_EACH * target.multiprocessors, rows)) if turns > SPLIT_TURNS else 1
        numbers = lanes * (2 + ceil_div(heads.value_width, piece * lanes) * piece)
        return _Shares(piece, lanes, splits, rows * numbers * widened(heads.dtype).itemsize)


class DecodingAttention(Solver):
    """Its time follows the keys that the masks allow, and not the size of the cache."""

    engine = "cuda"
    ops = (Attention,)

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def suits(self, problem: Problem, context: Context) -> bool:
        (*_, queries, width), value = problem.inputs[0].shape, problem.inputs[2]
        fits = queries <= MOST_QUERIES and width and value.size and max(width, value.shape[-1]) <= WIDEST
        if not fits or fusing_refusal(problem):
            return False
        heads = Heads.of(problem)
        return heads.group == 1 or heads.dtype not in HALVES or heads.count * heads.keys * width <= MOST_SHARED_KEYS

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        shares = _Shares.of(Heads.of(problem), self.runner.target)
        if shares.splits > 1:
            yield Candidate("few queries, split", shares.splits * shares.split_bytes, shares.splits)
        yield Candidate("few queries", 0, 1)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        heads, target = Heads.of(problem), self.runner.target
        shares, splits = _Shares.of(heads, target), candidate.configuration
        assert isinstance(splits, int)
        constants = {"THREADS": THREADS, "AHEAD": AHEAD, "PIECE": shares.piece, "LANES": shares.lanes, "SPLITS": splits}
        return [AttentionKernels(heads, target, mends=False).specialised("decoding.cu", constants)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        heads, target, splits = Heads.of(problem), self.runner.target, candidate.configuration
        assert isinstance(splits, int)
        job = AttentionKernels(heads, target, mends=False).job(heads.addresses(inputs, outputs, workspace))
        (source,), rows = self.sources(problem, context, candidate), heads.count * heads.queries
        attend = self.runner.launcher(source, "attend", (rows, splits), THREADS, job)
        if splits == 1:
            return attend
        return in_order([attend, self.runner.launcher(source, "merge_splits", (rows, 1), target.warp_width, job)])
