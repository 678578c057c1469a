"""An elementwise epilogue, applied to each vector of a tile as a fast kernel stores it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from minidl.codegen.contraction import Contraction, Formula
from minidl.devices.cpu.builder import Builder, Pointer, Value
from minidl.devices.cpu.emit import Point
from minidl.devices.cpu.primitives import from_memory, stored_as, to_memory
from minidl.ir import expr
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec


class Epilogue(NamedTuple):
    """The formulas of a Contraction's outputs, and what they read. A vector runs along `axis` of the result."""

    formulas: tuple[Formula, ...]
    result: Spec
    operands: tuple[Spec, ...]  # These are the Contraction's inputs after the first two.
    axis: int

    @classmethod
    def of(cls, problem: Problem, axis: int) -> Epilogue | None:
        if not isinstance(problem.op, Contraction):
            return None
        return cls(problem.op.epilogue, problem.core.outputs[0], problem.inputs[2:], axis)

    def fits_tiles(self) -> bool:
        """Whether it has no reduction, and each operand gives a vector either neighbours or one value."""
        steps = {operand.broadcast_strides(len(self.result.shape))[self.axis] for operand in self.operands}
        return steps <= {0, 1} and not any(formula.reduction for formula in self.formulas)

    def in_step(self, operand: Spec) -> bool:
        """Whether an operand's elements have the offsets of the result's."""
        rank = len(self.result.shape)
        return operand.broadcast_strides(rank) == self.result.broadcast_strides(rank)


class EpilogueEmitter:
    """Writes an epilogue's code. A kernel's arguments from `first_slot` on are its operands, then its side outputs."""

    def __init__(self, b: Builder, epilogue: Epilogue, first_slot: int) -> None:
        self.b, self.epilogue = b, epilogue
        dtypes = [spec.dtype for spec in epilogue.operands] + [formula.dtype for formula in epilogue.formulas[1:]]
        pointers = [b.pointer(slot, stored_as(dtype)) for slot, dtype in enumerate(dtypes, first_slot)]
        self.operands = [start + spec.offset for start, spec in zip(pointers, epilogue.operands, strict=False)]
        self.side_outputs = pointers[len(epilogue.operands) :]

    @property
    def streams(self) -> list[Pointer]:
        """The operands that are as large as the result, and so are worth prefetching with it."""
        pairs = zip(self.operands, self.epilogue.operands, strict=True)
        return [start for start, spec in pairs if self.epilogue.in_step(spec)]

    def apply(self, total: Value, position: Value, offset: Value, mask: Value | int | None) -> Value:
        """Store a vector of each side output, and return that of the first output.

        `total` is the core's result from `offset` on, and `position` is its first lane's index along the vector's axis.
        """
        b, epilogue, lanes = self.b, self.epilogue, total.type.lanes
        point, dtype = Point(b, [], {}, ""), epilogue.result.dtype
        point.lanes = lanes
        point.values[expr.arg(0, dtype)] = from_memory(to_memory(total, dtype), dtype)
        for number, (start, spec) in enumerate(zip(self.operands, epilogue.operands, strict=True), 2):
            raw = self._load(start, spec, position, offset, lanes, mask)
            point.values[expr.arg(number, spec.dtype)] = from_memory(raw, spec.dtype)
        first, *others = (point.vector(formula.value) for formula in epilogue.formulas)
        for start, formula, value in zip(self.side_outputs, epilogue.formulas[1:], others, strict=True):
            b.store(start + offset, to_memory(value, formula.dtype), mask)
        return first

    def _load(
        self, start: Pointer, spec: Spec, position: Value, offset: Value, lanes: int, mask: Value | int | None
    ) -> Value:
        b, (_, result, _, vector_axis) = self.b, self.epilogue
        if self.epilogue.in_step(spec):
            return b.load(start + offset, lanes, mask)
        strides: Sequence[int] = spec.broadcast_strides(len(result.shape))
        for axis, stride in enumerate(strides):
            if stride and axis != vector_axis:
                start += b.binary("urem", b.binary("udiv", offset, result.strides[axis]), result.shape[axis]) * stride
        return b.load(start + position, lanes, mask) if strides[vector_axis] else b.load(start)
