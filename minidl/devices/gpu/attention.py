"""Attention by kernels/attention.cu: as a solver of its own, and to mend a library's results."""

import math
import struct
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from minidl.codegen.heads import GRADIENTS, Addresses, Heads, Operand, attention_of, fusing_refusal
from minidl.core.backprop import Backward
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.sources import specialised
from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, HALVES, DType, widened
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape
from minidl.ops.attention import Attention
from minidl.support.sizes import aligned, ceil_div
from minidl.tuning.solver import Candidate, Context, Solver

THREADS = 128
PART_BYTES = 128  # A thread keeps this much of each of up to four rows in registers.
MOST_TILE_ROWS = 32
BLOCKS_EACH = 8  # For each multiprocessor. Blocks loop over the work.
MENDING_BLOCKS_EACH = 2  # So few all start at once, and a launch with nothing to mend is short.
LARGE_SCORES = 2**30  # Up to this many bytes the decomposition is taken, as its products have the libraries' speed.
_BY_ROWS = ("attend", "query_gradients", "key_gradients")
_MASK_TYPES = (BOOL, BFLOAT16, FLOAT16, FLOAT32, FLOAT64)  # The kernels know each by its place here.


class Bias(NamedTuple):
    """The sum of the masks, in a buffer of its own: dense, with rows that are padded to `row` elements."""

    dtype: DType
    stack: Shape  # An axis along which no mask varies may have size 1.
    row: int


class AttentionKernels:
    """The kernels of one problem. Those that mend follow a library's, and change nothing if its results are sound."""

    def __init__(self, heads: Heads, target: Target, mends: bool, bias: Bias | None = None) -> None:
        self.heads, self.mends, self.bias = heads, mends, bias
        self.blocks, itemsize = BLOCKS_EACH * target.multiprocessors, widened(heads.dtype).itemsize
        self.row_blocks = MENDING_BLOCKS_EACH * target.multiprocessors if mends else self.blocks
        pieces = ceil_div(max(heads.width, heads.value_width) * itemsize, PART_BYTES)
        self.lanes = min(1 << (pieces - 1).bit_length(), target.warp_width)
        padded = sum(ceil_div(width, 4 * self.lanes) * 4 * self.lanes for width in (heads.width, heads.value_width))
        self.tile_rows = min(target.shared_bytes // 2 // (padded * itemsize), MOST_TILE_ROWS)
        self.summary_bytes = aligned(2 * itemsize * heads.count * heads.queries * heads.is_backward)

    @property
    def workspace_bytes(self) -> int:
        """The unwanted gradients come first, and then the summaries, the alarms and the bias."""
        heads, bias = self.heads, self.bias
        bias_bytes = math.prod(bias.stack) * heads.queries * bias.row * bias.dtype.itemsize if bias else 0
        return heads.unwanted_bytes + self._bias_start + bias_bytes

    @property
    def _bias_start(self) -> int:
        return self.summary_bytes + aligned(4 * self.blocks * self.mends)

    def bias_address(self, at: Addresses) -> int:
        return at.free + self._bias_start

    @property
    def source(self) -> str:
        constants = {"THREADS": THREADS, "LANES": self.lanes, "TILE": self.tile_rows, "BLOCKS": self.blocks}
        constants["ROW_BLOCKS"] = self.row_blocks
        return self.specialised("attention.cu", constants)

    def specialised(self, file: str, own: Mapping[str, int]) -> str:
        """Return the source of a file that includes heads.cuh, with its own constants and those of the problem."""
        heads = self.heads
        constants = {
            **own,
            "WIDTH": heads.width,
            "VALUE_WIDTH": heads.value_width,
            "AXES": len(heads.stack),
            "BACKWARD": heads.is_backward,
            "CAUSAL": heads.op.is_causal,
            "DROPOUT": heads.op.dropout_p > 0,
            "MENDS": self.mends,
            "QUICK": heads.dtype in HALVES,
            "MASKS": len(heads.masks),
            "ADDS_MASKS": any(mask.dtype != BOOL for mask in heads.masks),
            "WIDE_BIAS": self.bias is not None and self.bias.dtype != heads.dtype,
        }
        mask_types = (*(_MASK_TYPES.index(mask.dtype) for mask in heads.masks), 0)
        return specialised(file, heads.dtype, {**constants, "MASK_TYPES": mask_types})

    def job(self, at: Addresses) -> bytes:
        heads, p = self.heads, self.heads.op.dropout_p
        absent = Operand(heads.dtype, 0, (0,) * len(heads.stack), 0, 0)
        bias = self.bias or Bias(heads.dtype, heads.stack, 0)
        names = ("q", "k", "v", "y", "lse", "dy", *GRADIENTS)
        operands = [(at.operands.get(name, 0), heads.operands.get(name, absent)) for name in names]
        operands += [(0, heads.draws), (self.bias_address(at), absent._replace(row=bias.row))]
        operands += [*zip(at.masks, heads.masks, strict=True), (0, absent)]  # C has no empty arrays.
        words = [word for address, x in operands for word in (address, *x.stack, x.row, x.column)]
        words += [*at.draw, at.free, at.free + self.summary_bytes]
        words += [*heads.stack, heads.count, heads.group, heads.queries, heads.keys]
        words += [*bias.stack, math.prod(bias.stack)]
        return struct.pack(f"{len(words)}q3d", *words, heads.op.scale, p, 1 / (1 - p) if p < 1 else 0)

    def launches(self, runner: Runner, at: Addresses, names: Sequence[str] | None = None) -> list[Launch]:
        """Return the launches of the named kernels, or else of those that compute the results."""
        if names is None:
            names = ["query_gradients", "key_gradients"] if self.heads.is_backward else ["attend"]
            names = ["inspect", *names] if self.mends else names
        source, job = self.source, self.job(at)
        grids = [(self.row_blocks if name in _BY_ROWS else self.blocks, 1) for name in names]
        return [runner.launcher(source, name, grid, THREADS, job) for name, grid in zip(names, grids, strict=True)]


class TiledAttention(Solver):
    """Attention in memory that is linear in the length, for what no library takes. It uses no tensor cores."""

    engine = "cuda"
    ops = (Attention, Backward)
    writes_strided = True

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def _kernels(self, problem: Problem) -> AttentionKernels:
        return AttentionKernels(Heads.of(problem), self.runner.target, mends=False)

    def suits(self, problem: Problem, context: Context) -> bool:
        return attention_of(problem) is not None

    def refusal(self, problem: Problem, context: Context) -> str | None:
        too_wide = "a row of its heads does not fit in shared memory"
        return fusing_refusal(problem) or (None if self._kernels(problem).tile_rows else too_wide)

    def beats_decomposition(self, problem: Problem) -> bool:
        return Heads.of(problem).score_bytes > LARGE_SCORES

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("tiled", self._kernels(problem).workspace_bytes)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        return [self._kernels(problem).source]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        kernels = self._kernels(problem)
        return in_order(kernels.launches(self.runner, kernels.heads.addresses(inputs, outputs, workspace)))
