"""An elementwise epilogue, applied to each vector of a tile as a fast kernel stores it."""

from __future__ import annotations

import itertools
from typing import NamedTuple

from minidl.codegen.contraction import Contraction, Formula
from minidl.codegen.limits import counts_in_32_bits
from minidl.devices.cpu.llvm.builder import Builder, Pointer
from minidl.devices.cpu.llvm.primitives import from_memory, stored_as, to_memory
from minidl.devices.cpu.llvm.sizes import Size, Sizes
from minidl.devices.cpu.llvm.values import Value
from minidl.devices.cpu.nests.emit import Point
from minidl.ir import expr
from minidl.ir.dtypes import DType
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec


class Axis(NamedTuple):
    """An axis of the result, other than the vectors', along which an operand changes."""

    result_stride: Size
    size: Size
    stride: Size


class Operand(NamedTuple):
    """One of a Contraction's inputs after the first two."""

    dtype: DType
    offset: Size
    step: int  # This is its stride along a vector.
    axes: tuple[Axis, ...] | None  # None if its elements have the offsets of the result's.

    @classmethod
    def of(cls, spec: Spec, result: Spec, vector_axis: int, sizes: Sizes) -> Operand:
        strides, axes = spec.broadcast_strides(len(result.shape)), None
        if strides != result.broadcast_strides(len(result.shape)):
            axes = tuple(
                Axis(sizes.divisor(result.strides[axis]), sizes.divisor(result.shape[axis]), sizes.open(stride))
                for axis, stride in enumerate(strides)
                if stride and axis != vector_axis
            )
        return cls(spec.dtype, sizes.step(spec.offset, 0), strides[vector_axis], axes)


class Epilogue(NamedTuple):
    """The formulas of a Contraction's outputs, and what they read, as part of a kernel's signature."""

    formulas: tuple[Formula, ...]
    dtype: DType  # That of the core's result.
    operands: tuple[Operand, ...]

    @classmethod
    def of(cls, problem: Problem, axis: int, sizes: Sizes | None = None) -> Epilogue | None:
        """Return a problem's epilogue, if it has one. A vector runs along `axis` of the result."""
        if not isinstance(problem.op, Contraction):
            return None
        if sizes is None or not counts_in_32_bits(problem):
            sizes = Sizes(True, 0)
        formulas, result = problem.op.epilogue, problem.core.outputs[0]
        values = sizes.expressions(expr.walk([formula.value for formula in formulas]))
        return cls(
            tuple(formula._replace(value=values[formula.value]) for formula in formulas),
            result.dtype,
            tuple(Operand.of(spec, result, axis, sizes) for spec in problem.inputs[2:]),
        )

    @property
    def is_long(self) -> bool:
        """Whether it has a function such as `exp`, which takes tens of instructions."""
        return any(node.op in expr.TRANSCENDENTALS for node in expr.walk(formula.value for formula in self.formulas))

    def fits_tiles(self) -> bool:
        """Whether it has no reduction, and each operand gives a vector either neighbours or one value."""
        steps = {operand.step for operand in self.operands}
        return steps <= {0, 1} and not any(formula.reduction for formula in self.formulas)


class Vector(NamedTuple):
    """A vector of the core's result, and where it belongs."""

    value: Value
    position: Value  # The first lane's index along the axis that vectors run along.
    offset: Value  # The first lane's offset in the result.
    mask: Value | int | None


class EpilogueEmitter:
    """Writes an epilogue's code. A kernel's arguments from `first_slot` on are its operands, then its side outputs."""

    def __init__(self, b: Builder, epilogue: Epilogue, first_slot: int, is_large: Value | bool = False) -> None:
        self.is_large = is_large
        self.b, self.epilogue, operands = b, epilogue, epilogue.operands
        dtypes = [operand.dtype for operand in operands] + [formula.dtype for formula in epilogue.formulas[1:]]
        pointers = [b.pointer(slot, stored_as(dtype)) for slot, dtype in enumerate(dtypes, first_slot)]
        self.operands = [start + b.size(operand.offset) for start, operand in zip(pointers, operands, strict=False)]
        self.side_outputs = pointers[len(operands) :]
        top, nodes = Point(b, [], {}, ""), expr.walk(formula.value for formula in epilogue.formulas)
        self.given = {node: top.value(node) for node in nodes if node.op == "given"}

    @property
    def streams(self) -> list[Pointer]:
        """The operands that are as large as the result, and so are worth prefetching with it."""
        pairs = zip(self.operands, self.epilogue.operands, strict=True)
        return [start for start, operand in pairs if operand.axes is None]

    def apply(self, *vectors: Vector) -> list[Value]:
        """Store these vectors of each side output, and return those of the first output.

        Their instructions alternate, since the processor cannot look far enough ahead to overlap long formulas.
        """
        formulas, points = self.epilogue.formulas, [self._point(vector) for vector in vectors]
        for node, point in itertools.product(expr.walk(formula.value for formula in formulas), points):
            point.value(node)
        for start, formula in zip(self.side_outputs, formulas[1:], strict=True):
            for point, vector in zip(points, vectors, strict=True):
                value = to_memory(point.vector(formula.value), formula.dtype)
                self.b.store_result(start + vector.offset, value, vector.mask, self.is_large)
        return [point.vector(formulas[0].value) for point in points]

    def _point(self, vector: Vector) -> Point:
        """Return the point at which the formulas' arguments have a vector's values."""
        point, dtype = Point(self.b, [], {}, ""), self.epilogue.dtype
        point.lanes, point.values = vector.value.type.lanes, dict(self.given)
        point.values[expr.arg(0, dtype)] = from_memory(to_memory(vector.value, dtype), dtype)
        for number, (start, operand) in enumerate(zip(self.operands, self.epilogue.operands, strict=True), 2):
            raw = self._load(start, operand, vector)
            point.values[expr.arg(number, operand.dtype)] = from_memory(raw, operand.dtype)
        return point

    def _load(self, start: Pointer, operand: Operand, vector: Vector) -> Value:
        b, (value, position, offset, mask) = self.b, vector
        if operand.axes is None:
            return b.load(start + offset, value.type.lanes, mask)
        for result_stride, size, stride in operand.axes:
            start += b.remainder(b.divided(offset, result_stride), size) * b.size(stride)
        return b.load(start + position, value.type.lanes, mask) if operand.step else b.load(start)
