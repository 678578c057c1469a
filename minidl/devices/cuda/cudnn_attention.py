"""cuDNN's fused attention, forward and backward, with its results mended where a masked value has reached them."""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from minidl.codegen.heads import GRADIENTS, Addresses, Heads, Operand, attention_of, fusing_refusal
from minidl.core.device import Launch
from minidl.devices.cuda.cudnn_plans import LIVE_PROBLEMS, Name, Planner, Plans, data_type
from minidl.devices.gpu.attention.kernels import AttentionKernels, Bias
from minidl.devices.gpu.attention.solver import AttentionSolver
from minidl.devices.gpu.solver import size_refusal
from minidl.ir.dtypes import BOOL, FLOAT32, HALVES
from minidl.ir.layout import dense_strides, row_major
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape
from minidl.support.sizes import aligned, ceil_div
from minidl.tuning.solver import Candidate, Context, plain

VECTOR = 8  # cuDNN takes widths and strides in multiples of this many elements.
FIRST_PYTHON_ENGINE = 20_000  # The frontend's own engines need a compiler and libraries that minidl does not load.
_OF_KEYS = ("k", "v", "dk", "dv")

Layouts = dict[str, tuple[list[int], list[int]]]


def _merged(sizes: Shape, strides: Sequence[int], spare: int) -> tuple[int, int] | None:
    """Return the size and the stride of one axis that can stand for several. One of size 1 has the spare stride."""
    moving = [(size, stride) for size, stride in zip(sizes, strides, strict=True) if size > 1]
    count, step = 1, moving[-1][1] if moving else spare
    for size, stride in reversed(moving):
        if stride != count * step:
            return None
        count *= size
    return count, step


def _layout(heads: Heads, name: str, x: Operand, split: int) -> tuple[list[int], list[int]] | None:
    """Return an operand's sizes and strides as (batch, heads, length, width), if it has such strides."""
    stack, rows = heads.stack, heads.keys if name in _OF_KEYS else heads.queries
    if name in _OF_KEYS:
        stack = tuple(1 if math.prod(stack[axis:]) <= heads.group else size for axis, size in enumerate(stack))
    width = 1 if name == "lse" else heads.width if name in ("q", "k", "dq", "dk") else heads.value_width
    row = x.row if rows > 1 else width
    inner = _merged(stack[split:], x.stack[split:], rows * row)
    outer = inner and _merged(stack[:split], x.stack[:split], max(rows * row, math.prod(inner)))
    if not (inner and outer):
        return None
    sizes, strides = [outer[0], inner[0], rows, width], [outer[1], inner[1], row, 1]
    if name == "lse":
        return (sizes, strides) if tuple(strides) == dense_strides(tuple(sizes), row_major(4)) else None
    return (sizes, strides) if all(stride > 0 and stride % VECTOR == 0 for stride in strides[:3]) else None


@functools.lru_cache(maxsize=LIVE_PROBLEMS)
def _four_axes(heads: Heads) -> tuple[int, Layouts] | None:
    """Return how many axes of the stack make the batch, and each operand's layout. A group stays among the heads."""
    splits = [split for split in range(len(heads.stack) + 1) if math.prod(heads.stack[split:]) >= heads.group]
    for split in sorted(splits, key=lambda split: abs(split - 1)):
        layouts = {name: found for name, x in heads.operands.items() if (found := _layout(heads, name, x, split))}
        if len(layouts) == len(heads.operands):
            return split, layouts
    return None


def _bias(heads: Heads) -> Bias | None:
    """Return the one additive mask that cuDNN takes. It has 32 bits, unless the operands' type holds it exactly.

    It has a row for each query even if all are the same, since cuDNN 9.19 gives wrong gradients for a single row.
    """
    if not (heads.masks and (found := _four_axes(heads))):
        return None
    stack: list[int] = []
    for axes in (slice(found[0]), slice(found[0], None)):
        varies = any(any(mask.stack[axes]) for mask in heads.masks)
        stack += [size if varies else 1 for size in heads.stack[axes]]
    is_exact = [mask.dtype for mask in heads.masks if mask.dtype != BOOL] in ([], [heads.dtype])
    return Bias(heads.dtype if is_exact else FLOAT32, tuple(stack), ceil_div(heads.keys, VECTOR) * VECTOR)


class AttentionPlans(Plans):
    """Its tensors are in the order of `Heads.operands`, and the bias is last."""

    def ranking(self, problem: Problem, context: Context) -> list[Name]:
        return self.ask_heuristics()  # That is nothing beside compiling the plan.

    def describe(self, problem: Problem, context: Context) -> list[Any]:
        graph, heads = self.graph, Heads.of(problem)
        found = _four_axes(heads)
        assert found is not None
        (split, layouts), results = found, GRADIENTS if heads.is_backward else ("y", "lse")
        types = {name: data_type(x.dtype) for name, x in heads.operands.items()}
        tensors = {name: graph.tensor(*layouts[name], types[name]) for name in layouts if name not in results}
        options = {"attn_scale": heads.op.scale, "use_causal_mask": heads.op.is_causal}
        if bias := _bias(heads):
            sizes = (math.prod(bias.stack[:split]), math.prod(bias.stack[split:]), heads.queries)
            strides = dense_strides((*sizes, bias.row), row_major(4))
            options["bias"] = graph.tensor([*sizes, heads.keys], list(strides), data_type(bias.dtype))
        if heads.is_backward:
            inputs = [tensors[name] for name in ("q", "k", "v", "y", "dy", "lse")]
            outputs = graph.sdpa_backward(*inputs, use_deterministic_algorithm=context.deterministic, **options)
        else:
            outputs = graph.sdpa(*(tensors[name] for name in "qkv"), generate_stats=True, **options)
        for name, output in zip(results, outputs, strict=True):
            output.set_output(True).set_dim(layouts[name][0]).set_stride(layouts[name][1]).set_data_type(types[name])
            tensors[name] = output
        return [tensors[name] for name in heads.operands] + ([options["bias"]] if bias else [])


class CudnnAttention(AttentionSolver):
    """Its part of the workspace comes after the mending's."""

    engine = "cudnn"

    def __init__(self, planner: Planner) -> None:
        super().__init__(planner.kernels)
        self._planner = planner
        self._cached_plans = functools.lru_cache(LIVE_PROBLEMS)(functools.partial(AttentionPlans, planner.handle))

    def _plans(self, problem: Problem, context: Context) -> Plans:
        self._planner.gpu.activate()
        return self._cached_plans(problem, context, False)

    def bias(self, heads: Heads) -> Bias | None:
        return _bias(heads)

    def suits(self, problem: Problem, context: Context) -> bool:
        return attention_of(problem) is not None

    def refusal(self, problem: Problem, context: Context) -> str | None:
        if reason := fusing_refusal(problem) or size_refusal(problem):
            return reason
        heads = Heads.of(problem)
        if heads.dtype not in HALVES:
            return "its attention is for 16-bit operands"
        if heads.op.dropout_p:
            return "its dropout draws other numbers than minidl's"
        if heads.width % VECTOR or heads.value_width % VECTOR or heads.op.scale <= 0:
            return f"it needs a positive scale, and widths that are multiples of {VECTOR}"
        if _four_axes(heads) is None:
            return "the heads do not lie as (batch, heads, length, width) with aligned rows"
        bias = _bias(heads)
        is_too_large = bias is not None and math.prod(bias.stack) * heads.queries * bias.row >= 2**31
        return "its mask would have 2³¹ elements or more" if is_too_large else None

    def _candidate(self, problem: Problem, plans: Plans, name: Any) -> Candidate | None:
        found = plans.candidate(name) if name[0] < FIRST_PYTHON_ENGINE else None
        return found and found._replace(workspace_bytes=aligned(self.mending_bytes(problem)) + found.workspace_bytes)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        plans = self._plans(problem, context)
        built = filter(None, (self._candidate(problem, plans, name) for name in plans.names))
        if first := next(built, None):
            yield first
            yield from built
        else:
            self._planner.require_working(context)

    def why_no_candidate(self, problem: Problem, context: Context) -> str:
        return f"it declines this problem: {self._plans(problem, context).declined}"

    def restore(self, problem: Problem, context: Context, algorithm: str, configuration: Any) -> Candidate | None:
        plans = self._plans(problem, context)
        named = (name for name in plans.names if plain(name) == configuration)
        return next((self._candidate(problem, plans, name) for name in named), None)

    def own_sources(self, kernels: AttentionKernels, candidate: Candidate) -> list[str]:
        return []

    def own_launches(self, problem: Problem, context: Context, candidate: Candidate, at: Addresses) -> Iterator[Launch]:
        kernels = self.kernels(problem)
        addresses = [at.operands[name] for name in kernels.heads.operands]
        if kernels.bias:
            addresses.append(kernels.bias_address(at))
            yield from kernels.launches(self.runner, at, ["join_masks"])
        scratch = at.free - kernels.heads.unwanted_bytes + aligned(self.mending_bytes(problem))
        yield self._plans(problem, context).launch(candidate.configuration, addresses, scratch)
