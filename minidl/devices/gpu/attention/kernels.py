"""The kernels of kernels/attention.cu, which compute attention without tensor cores, or mend what those computed."""

import math
import struct
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from minidl.codegen.heads import GRADIENTS, Addresses, Heads, Operand
from minidl.core.device import Launch
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.sources import specialised
from minidl.devices.gpu.target import Target
from minidl.ir.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, HALVES, DType, widened
from minidl.ir.spec import Shape
from minidl.support.sizes import aligned, ceil_div

THREADS = 128
PART_BYTES = 128  # A thread keeps this much of each of up to four rows in registers.
MOST_TILE_ROWS = 32
BLOCKS_EACH = 8  # For each multiprocessor. Blocks loop over the work.
MENDING_BLOCKS_EACH = 2  # So few all start at once, and a launch with nothing to mend is short.
_BY_ROWS = ("attend", "query_gradients", "key_gradients")
_MASK_TYPES = (BOOL, BFLOAT16, FLOAT16, FLOAT32, FLOAT64)  # The kernels know each by its place here.


class Bias(NamedTuple):
    """The sum of the masks, in a buffer of its own: dense, with rows that are padded to `row` elements."""

    dtype: DType
    stack: Shape  # An axis along which no mask varies may have size 1.
    row: int


class AttentionKernels:
    """The kernels of one problem. Those that mend follow another solver's, and change nothing if it was right."""

    def __init__(self, heads: Heads, target: Target, mends: bool, bias: Bias | None = None) -> None:
        self.heads, self.mends, self.bias = heads, mends, bias
        blocks_each, itemsize = 1 if mends and heads.is_only_causal else BLOCKS_EACH, widened(heads.dtype).itemsize
        self.blocks = blocks_each * target.multiprocessors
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
        constants |= {"ROW_BLOCKS": self.row_blocks, "HAS_WITNESSES": self.heads.is_only_causal}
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
