"""Attention of a few queries, as in a step of decoding, by kernels/decoding.cu."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from minidl.codegen.heads import Addresses, Heads, fusing_refusal
from minidl.core.device import Launch
from minidl.devices.gpu.attention.kernels import AttentionKernels
from minidl.devices.gpu.attention.solver import AttentionSolver
from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import HALVES, widened
from minidl.ir.operation import Problem
from minidl.ops.attention import Attention
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context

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


class DecodingAttention(AttentionSolver):
    """Its time follows the keys that the masks allow, and not the size of the cache."""

    ops = (Attention,)
    writes_strided = spreads_nan = False

    def suits(self, problem: Problem, context: Context) -> bool:
        (*_, queries, width), value = problem.inputs[0].shape, problem.inputs[2]
        fits = queries <= MOST_QUERIES and width and value.size and max(width, value.shape[-1]) <= WIDEST
        if not fits or fusing_refusal(problem):
            return False
        heads = Heads.of(problem)
        return heads.group == 1 or heads.dtype not in HALVES or heads.count * heads.keys * width <= MOST_SHARED_KEYS

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        shares = _Shares.of(Heads.of(problem), self.target)
        if shares.splits > 1:
            yield Candidate("few queries, split", shares.splits * shares.split_bytes, shares.splits)
        yield Candidate("few queries", 0, 1)

    def own_sources(self, kernels: AttentionKernels, candidate: Candidate) -> list[str]:
        shares, splits = _Shares.of(kernels.heads, self.target), candidate.configuration
        assert isinstance(splits, int)
        constants = {"THREADS": THREADS, "AHEAD": AHEAD, "PIECE": shares.piece, "LANES": shares.lanes, "SPLITS": splits}
        return [kernels.specialised("decoding.cu", constants)]

    def own_launches(self, problem: Problem, context: Context, candidate: Candidate, at: Addresses) -> Iterator[Launch]:
        kernels, splits = self.kernels(problem), candidate.configuration
        assert isinstance(splits, int)
        (source,), job = self.own_sources(kernels, candidate), kernels.job(at)
        rows = kernels.heads.count * kernels.heads.queries
        yield self.runner.launcher(source, "attend", (rows, splits), THREADS, job)
        if splits > 1:
            yield self.runner.launcher(source, "merge_splits", (rows, 1), self.target.warp_width, job)
