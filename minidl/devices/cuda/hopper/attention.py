"""The gradients of attention over short sequences, such as an image's patches, by attention.cu."""

import functools
import struct
from collections.abc import Iterator

from minidl.codegen.heads import GRADIENTS, Addresses, Heads, Operand, attention_of, fusing_refusal
from minidl.core.backprop import Backward
from minidl.core.device import Launch
from minidl.devices.cuda.hopper import frames
from minidl.devices.cuda.hopper.frames import LANES, SIDE
from minidl.devices.gpu.attention.kernels import AttentionKernels
from minidl.devices.gpu.attention.solver import AttentionSolver
from minidl.ir.dtypes import BOOL, HALVES, DType
from minidl.ir.operation import Problem
from minidl.tuning.solver import Candidate, Context

THREADS, SHARED_BYTES, MOST_KEYS = 256, 227 * 2**10, 256
_FETCHED, _ADDRESSED = ("q", "k", "v", "y", "dy"), ("lse", *GRADIENTS)


@functools.cache
def _source(dtype: DType, is_causal: bool, is_masked: bool) -> str:
    sections = {"from_shared": frames.instruction(dtype, SIDE), "from_registers": frames.instruction(dtype, SIDE, True)}
    constants = {"SHARED_BYTES": SHARED_BYTES, "CAUSAL": is_causal, "MASKED": is_masked}
    return frames.source("attention.cu", dtype, constants, sections)


def _strides(x: Operand) -> tuple[int, int, int]:
    """Return the strides of two axes of heads, and of the rows. An axis that is missing may have any."""
    outer, inner = (x.row, *(stride or x.row for stride in x.stack))[-2:]
    return outer, inner, x.row


def _job(heads: Heads, addresses: list[int]) -> bytes:
    """Return the kernel's argument. The mask's address, if there is a mask, is the last."""
    (outer, inner), at, job = (1, *heads.stack)[-2:], dict(zip((*_FETCHED, *_ADDRESSED), addresses, strict=False)), b""
    for name in _FETCHED:
        rows = heads.keys if name in ("k", "v") else heads.queries
        job += frames.tensor_map(at[name], (SIDE, rows, inner, outer), _strides(heads.operands[name])[::-1])
    for name in _ADDRESSED:
        job += struct.pack("4q", at[name], *_strides(heads.operands[name]))
    mask = heads.masks[0] if heads.masks else Operand(BOOL, 0, (0,), 0, 0)
    job += struct.pack("4q", addresses[-1], *(0, *mask.stack)[-2:], mask.column)
    return job + struct.pack("4If", heads.count, inner, heads.queries, heads.keys, heads.op.scale)


class ShortAttention(AttentionSolver):
    """Takes attention's backward where a head fits in a block. cuDNN would sum `dq` in global memory, in 32 bits."""

    ops = (Backward,)

    def suits(self, problem: Problem, context: Context) -> bool:
        target = self.target
        if target.architecture != frames.ARCHITECTURE or attention_of(problem) is None or fusing_refusal(problem):
            return False
        heads = Heads.of(problem)
        masks_only_keys = [(mask.dtype, mask.row) for mask in heads.masks] in ([], [(BOOL, 0)])
        is_plain = masks_only_keys and not heads.op.dropout_p and heads.group == 1 and len(heads.stack) <= 2
        fits = heads.dtype in HALVES and heads.width == heads.value_width == SIDE and 1 < heads.keys <= MOST_KEYS
        is_broadcast = any(0 in (*x.stack, x.row) for x in heads.operands.values())  # Tensor maps have no such axes.
        is_dense = heads.is_aligned(LANES) and not is_broadcast
        return is_plain and fits and is_dense and 2 * heads.count >= target.multiprocessors

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        yield Candidate("whole heads", self.mending_bytes(problem))

    def own_sources(self, kernels: AttentionKernels, candidate: Candidate) -> list[str]:
        return [_source(kernels.heads.dtype, kernels.heads.op.is_causal, bool(kernels.heads.masks))]

    def own_launches(self, problem: Problem, context: Context, candidate: Candidate, at: Addresses) -> Iterator[Launch]:
        heads = Heads.of(problem)
        (source,) = self.own_sources(self.kernels(problem), candidate)
        grid = min(heads.count, self.target.multiprocessors), 1
        launcher = functools.partial(
            self.runner.launcher, source, "gradients", grid, THREADS, shared_bytes=SHARED_BYTES
        )
        addresses = [at.operands[name] for name in (*_FETCHED, *_ADDRESSED)] + at.masks
        yield frames.with_tensor_maps(launcher, functools.partial(_job, heads), addresses)
