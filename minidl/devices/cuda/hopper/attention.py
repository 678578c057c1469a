"""The gradients of attention over short sequences, such as an image's patches, by attention.cu."""

import functools
import struct
from collections.abc import Iterator, Sequence

from minidl.codegen.heads import GRADIENTS, Heads, Operand, attention_of, fusing_refusal
from minidl.core.backprop import Backward
from minidl.core.device import Buffer, Launch, in_order
from minidl.devices.cuda.hopper import frames
from minidl.devices.cuda.hopper.frames import LANES, SIDE
from minidl.devices.gpu.attention import AttentionKernels
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.solver import size_refusal
from minidl.ir.dtypes import HALVES, DType
from minidl.ir.operation import Problem
from minidl.tuning.solver import Candidate, Context, Solver

THREADS, SHARED_BYTES, MOST_KEYS = 256, 227 * 2**10, 256
_FETCHED, _ADDRESSED = ("q", "k", "v", "y", "dy"), ("lse", *GRADIENTS)


@functools.cache
def _source(dtype: DType, is_causal: bool) -> str:
    sections = {"from_shared": frames.instruction(dtype, SIDE), "from_registers": frames.instruction(dtype, SIDE, True)}
    return frames.source("attention.cu", dtype, {"SHARED_BYTES": SHARED_BYTES, "CAUSAL": is_causal}, sections)


def _strides(x: Operand) -> tuple[int, int, int]:
    """Return the strides of two axes of heads, and of the rows. An axis that is missing may have any."""
    outer, inner = (x.row, *(stride or x.row for stride in x.stack))[-2:]
    return outer, inner, x.row


def _job(heads: Heads, addresses: list[int]) -> bytes:
    (outer, inner), at, job = (1, *heads.stack)[-2:], dict(zip((*_FETCHED, *_ADDRESSED), addresses, strict=True)), b""
    for name in _FETCHED:
        rows = heads.keys if name in ("k", "v") else heads.queries
        job += frames.tensor_map(at[name], (SIDE, rows, inner, outer), _strides(heads.operands[name])[::-1])
    for name in _ADDRESSED:
        job += struct.pack("4q", at[name], *_strides(heads.operands[name]))
    return job + struct.pack("4If", heads.count, inner, heads.queries, heads.keys, heads.op.scale)


class ShortAttention(Solver):
    """Takes attention's backward where a head fits in a block. cuDNN would sum `dq` in global memory, in 32 bits."""

    engine = "cuda"
    ops = (Backward,)
    writes_strided = True

    def __init__(self, runner: Runner) -> None:
        self.runner = runner

    def suits(self, problem: Problem, context: Context) -> bool:
        target = self.runner.target
        if target.architecture != frames.ARCHITECTURE or attention_of(problem) is None or fusing_refusal(problem):
            return False
        heads = Heads.of(problem)
        is_plain = not (heads.masks or heads.op.dropout_p) and heads.group == 1 and len(heads.stack) <= 2
        fits = heads.dtype in HALVES and heads.width == heads.value_width == SIDE and 1 < heads.keys <= MOST_KEYS
        strides = [step for name, x in heads.operands.items() if name != "lse" for step in (*x.stack, x.row)]
        is_aligned = all(step > 0 and step % LANES == 0 for step in strides)
        return is_plain and fits and is_aligned and 2 * heads.count >= target.multiprocessors

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem)

    def _mending(self, problem: Problem) -> AttentionKernels | None:
        """Return the kernels that put right what a NaN that should not count has spoilt, if any value may not count."""
        assert isinstance(problem.op, Backward)
        heads = Heads.of(problem)
        return (
            AttentionKernels(heads, self.runner.target, mends=True) if heads.is_masked or problem.op.selected else None
        )

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        mending = self._mending(problem)
        yield Candidate("whole heads", mending.workspace_bytes if mending else Heads.of(problem).unwanted_bytes)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        heads, mending = Heads.of(problem), self._mending(problem)
        return [_source(heads.dtype, heads.op.is_causal), *([mending.source] if mending else [])]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        heads, mending = Heads.of(problem), self._mending(problem)
        at, grid = (
            heads.addresses(inputs, outputs, workspace),
            (min(heads.count, self.runner.target.multiprocessors), 1),
        )
        kernel = _source(heads.dtype, heads.op.is_causal), "gradients", grid, THREADS
        launcher = functools.partial(self.runner.launcher, *kernel, shared_bytes=SHARED_BYTES)
        addresses = [at.operands[name] for name in (*_FETCHED, *_ADDRESSED)]
        launch = frames.with_tensor_maps(launcher, functools.partial(_job, heads), addresses)
        return in_order([launch, *mending.launches(self.runner, at)]) if mending else launch
