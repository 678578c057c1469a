"""Attention on the tensor cores of Ampere and later, by kernels/flash_attention.cu."""

from collections.abc import Iterator

from minidl.codegen.heads import Addresses, Heads, attention_of, fusing_refusal
from minidl.core.device import Launch
from minidl.devices.gpu.attention.kernels import AttentionKernels
from minidl.devices.gpu.attention.solver import AttentionSolver
from minidl.ir.dtypes import HALVES
from minidl.ir.operation import Problem
from minidl.support.sizes import ceil_div
from minidl.tuning.solver import Candidate, Context

THREADS, SIDE = 128, 64  # Four warps own so many rows, and as many others pass through shared memory at a time.
PIECE = 8  # The elements in 16 bytes, which are fetched together.
WIDEST = 128  # The gradients of wider keys and values would not fit in registers.
LEAST_SCALE = 1e-6  # Masks are divided by the scale.


def _shared_bytes(heads: Heads) -> int:
    """Return the size of two stages. Each has padded rows of two operands, and 16 more bytes for each row."""
    pieces = sum(2 * ceil_div(width, 2 * PIECE) + 1 for width in (heads.width, heads.value_width))
    return 2 * SIDE * 16 * (pieces + 1)


def _schedule(heads: Heads) -> dict[str, int]:
    """Return how many passing rows a warp meets at once, and for how many blocks the registers must suffice."""
    is_narrow = heads.width + heads.value_width <= WIDEST
    return {"SPAN": 32 if heads.is_backward else 64, "RESIDENT": (3 if heads.is_backward else 4) if is_narrow else 2}


class FlashAttention(AttentionSolver):
    """Takes the 16-bit attention that cuDNN does not, above all with dropout, which cuDNN would draw differently."""

    def suits(self, problem: Problem, context: Context) -> bool:
        if not self.target.product_bytes or attention_of(problem) is None or fusing_refusal(problem):
            return False
        heads = Heads.of(problem)
        fits = heads.dtype in HALVES and heads.is_aligned(PIECE) and max(heads.width, heads.value_width) <= WIDEST
        return fits and heads.op.scale >= LEAST_SCALE

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("flash", self.kernels(problem).workspace_bytes)

    def own_sources(self, kernels: AttentionKernels, candidate: Candidate) -> list[str]:
        heads = kernels.heads
        constants = {
            **_schedule(heads),
            "THREADS": THREADS,
            "LANES": 1,
            "SHARED_BYTES": _shared_bytes(heads),
            "WHOLE_BLOCKS": heads.keys % 4 == 0,  # Each query's draws then start one of Philox's blocks.
            "LONG_DRAW": heads.count * heads.queries * heads.keys > 2**33,
            "QUERY_MASKS": any(mask.row for mask in heads.masks),
        }
        return [kernels.specialised("flash_attention.cu", constants)]

    def own_launches(self, problem: Problem, context: Context, candidate: Candidate, at: Addresses) -> Iterator[Launch]:
        kernels, heads = self.kernels(problem), Heads.of(problem)
        (source,), job = self.own_sources(kernels, candidate), kernels.job(at)
        blocks = {"query_gradients" if heads.is_backward else "attend": heads.count * ceil_div(heads.queries, SIDE)}
        if heads.is_backward:
            blocks["key_gradients"] = heads.count // heads.group * ceil_div(heads.keys, SIDE)
        for name, count in blocks.items():
            yield self.runner.launcher(source, name, (count, 1), THREADS, job, shared_bytes=_shared_bytes(heads))
