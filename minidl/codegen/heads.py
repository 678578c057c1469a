"""Attention, forward or backward, as its fused solvers see it: a stack of heads, and where each operand lies."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from minidl.core.backprop import Backward
from minidl.core.device import Buffer
from minidl.ir.dtypes import DType, widened
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape, Spec, broadcast
from minidl.ops.attention import Attention
from minidl.support.sizes import aligned

GRADIENTS = ("dq", "dk", "dv")


def attention_of(problem: Problem) -> Attention | None:
    """Return the attention that a problem computes or differentiates, if there is one."""
    op = problem.op.forward if isinstance(problem.op, Backward) else problem.op
    return op if isinstance(op, Attention) else None


def fusing_refusal(problem: Problem) -> str | None:
    """Return why this attention cannot do without its matrices of scores, or None if it has `Heads`."""
    op, (query, key, value) = attention_of(problem), problem.inputs[:3]
    assert op is not None
    if op.gives_weights:
        return "the weights themselves are asked for"
    if isinstance(problem.op, Backward) and (any(problem.op.has_grad[1:]) or any(problem.op.needs_grad[3:])):
        return "a mask or the log-sum-exps have a gradient"
    if not query.dtype == key.dtype == value.dtype:
        return "the queries, keys and values differ in type"
    if key.shape[:-2] != value.shape[:-2] or query.shape[:-2] != broadcast(query.shape[:-2], key.shape[:-2]):
        return "the queries are broadcast, or the keys otherwise than the values"
    return None


class Operand(NamedTuple):
    """A stack of matrices. Strides count elements, and are 0 along an axis that is broadcast."""

    dtype: DType
    offset: int
    stack: tuple[int, ...]
    row: int
    column: int


@dataclass(frozen=True, eq=False)
class Heads:
    """The operands are q, k, v, y and lse, and in backward also dy, dq, dk and dv.

    Heads that share their keys and values are a group. The axes of `stack` are ordered so that they are neighbours.
    """

    op: Attention
    is_backward: bool
    is_selected: bool  # Whether some queries may have no gradient, and must then reach no other.
    stack: Shape  # At least one axis.
    group: int  # The number of heads in a group.
    queries: int
    keys: int
    width: int
    value_width: int
    operands: dict[str, Operand]
    masks: tuple[Operand, ...]
    draws: Operand  # Each score's position in dropout's draw.
    unwanted: dict[str, int]  # The bytes of each gradient that nobody needs, and that goes to the workspace.

    @staticmethod
    @functools.lru_cache(maxsize=1024)
    def of(problem: Problem) -> Heads:
        op, (query, key, value) = attention_of(problem), problem.inputs[:3]
        assert op is not None
        rank, specs, unwanted = len(query.shape), dict(zip("qkv", problem.inputs, strict=False)), dict[str, int]()
        if isinstance(problem.op, Backward):
            *inputs, specs["y"], specs["lse"], specs["dy"] = problem.inputs
            results = iter(problem.outputs)
            for name, x, needed in zip(GRADIENTS, inputs, problem.op.needs_grad, strict=False):
                specs[name] = next(results) if needed else x.in_order(x.order)
                unwanted |= {} if needed else {name: aligned(specs[name].nbytes)}
        else:
            inputs, (specs["y"], specs["lse"]) = list(problem.inputs), problem.outputs
        key_shape = (1,) * (rank - len(key.shape)) + key.shape
        axes = [axis for axis in range(rank - 2) if query.shape[axis] > 1]
        axes.sort(key=lambda axis: key_shape[axis] == 1)

        def operand(spec: Spec) -> Operand:
            strides = spec.broadcast_strides(rank)
            return Operand(spec.dtype, spec.offset, tuple(strides[axis] for axis in axes) or (0,), *strides[-2:])

        return Heads(
            op,
            isinstance(problem.op, Backward),
            isinstance(problem.op, Backward) and problem.op.selected,
            tuple(query.shape[axis] for axis in axes) or (1,),
            math.prod(query.shape[axis] for axis in axes if key_shape[axis] == 1),
            *(query.shape[-2], key.shape[-2], query.shape[-1], value.shape[-1]),
            operands={name: operand(spec) for name, spec in specs.items()},
            masks=tuple(map(operand, op.masks(inputs))),
            draws=operand(Spec((*query.shape[:-1], key.shape[-2]), query.dtype)),
            unwanted=unwanted,
        )

    @property
    def count(self) -> int:
        return math.prod(self.stack)

    @property
    def dtype(self) -> DType:
        return self.operands["q"].dtype

    @property
    def is_masked(self) -> bool:
        return self.op.is_causal or bool(self.masks)

    @property
    def is_only_causal(self) -> bool:
        """Whether every query meets the first key, the last query meets every key, and all of them count."""
        return self.op.is_causal and not (self.masks or self.is_selected) and self.keys <= self.queries

    def is_aligned(self, elements: int) -> bool:
        """Whether the rows of all the matrices start at multiples of so many elements, and are as long."""
        steps = [step for name, x in self.operands.items() if name != "lse" for step in (*x.stack, x.row)]
        return all(step >= 0 and step % elements == 0 for step in (self.width, self.value_width, *steps))

    @property
    def score_bytes(self) -> int:
        """The size of all the scores, of which the decomposition stores several."""
        return self.count * self.queries * self.keys * widened(self.dtype).itemsize

    @property
    def unwanted_bytes(self) -> int:
        return sum(self.unwanted.values())

    def addresses(self, inputs: Sequence[Buffer], outputs: Sequence[Buffer], workspace: Buffer) -> Addresses:
        """Return where each operand starts. The unwanted gradients take the start of the workspace."""
        found = dict(zip("qkv", (buffer.address for buffer in inputs), strict=False))
        free = workspace.address
        if self.is_backward:
            *inputs, y, lse, dy = inputs
            found["dy"], results = dy.address, iter(outputs)
            for name in GRADIENTS:
                found[name] = free if name in self.unwanted else next(results).address
                free += self.unwanted.get(name, 0)
        else:
            y, lse = outputs
        masks = zip(self.op.masks(inputs), self.masks, strict=True)
        return Addresses(
            found | {"y": y.address, "lse": lse.address},
            [buffer.address + mask.offset * mask.dtype.itemsize for buffer, mask in masks],
            [buffer.address for buffer in inputs[-2:]] if self.op.dropout_p else [0, 0],
            free,
        )


class Addresses(NamedTuple):
    operands: dict[str, int]
    masks: list[int]
    draw: list[int]  # Those of dropout's seed and of the number of its draw.
    free: int  # That of the rest of the workspace.
