"""A Nest: the loops of one kernel, and what it computes at each point."""

import functools
import math
from collections.abc import Callable, Hashable
from typing import NamedTuple

from minidl.codegen.elements import Elements, element
from minidl.codegen.fused import Fused, Member, specs_within
from minidl.codegen.index import ZERO, At, Index, ravel, unravel
from minidl.codegen.scalars import TRUE, as_stored, both, load
from minidl.core.reductions import Moments, Reduce
from minidl.ir.dtypes import widened
from minidl.ir.expr import Expr, walk
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape, Spec
from minidl.ops.pooling import PoolBackward

REDUCTIONS = (Reduce, Moments)
ELEMENT_OPS = tuple(op for op in element.registry if op is not object)


class Result(NamedTuple):
    """A "store" of `value` at a point, or its "sum", "max", "min" or "moments" along the reduced axes.

    An output lies in memory in the nest's order: over all axes for a store, and over the kept ones for a reduction.
    """

    kind: str
    outputs: tuple[int, ...]  # two for moments, else one
    value: Expr
    at: At = ()  # of a store


class Nest(NamedTuple):
    shape: Shape
    order: tuple[int, ...]  # outermost axis first
    reduced: tuple[int, ...] | None  # None if nothing is reduced
    body: Callable[[At], list[Result]]


def nest_of(problem: Problem) -> Nest:
    """The nest of a fused op, or of any one op that could be part of one."""
    fused, count = Fused.of(problem), len(problem.inputs)
    specs = specs_within(fused, problem.inputs)
    makers: dict[int, tuple[Member, int]] = {}  # each value's member, and the number of that member's first output
    for member in fused.members:
        first, made = count + len(makers), member.op.infer(*(specs[n] for n in member.inputs))
        makers.update({first + n: (member, first) for n in range(len(made))})

    def body(at: At) -> list[Result]:
        known: dict[tuple[int, At, Expr], Elements] = {}

        def value(number: int, at: At, valid: Expr) -> Expr:
            if number < count:
                spec = problem.inputs[number]
                return load(number, spec, ravel(at, spec.strides), valid)
            member, first = makers[number]
            if (first, at, valid) not in known:

                def read(position: int, at: At, valid: Expr = TRUE, outer: Expr = valid) -> Expr:
                    return value(member.inputs[position], at, both(outer, valid))

                elements = element(member.op, at, read, [specs[n] for n in member.inputs])
                known[first, at, valid] = tuple(as_stored(e, specs[first + n].dtype) for n, e in enumerate(elements))
            return known[first, at, valid][number - first]

        results = []
        for slot, number in enumerate(fused.outputs):
            (op, inputs), first = makers[number]
            if not isinstance(op, REDUCTIONS):
                results.append(Result("store", (slot,), value(number, at, TRUE), at))
            elif number == first:
                term = value(inputs[0], at, TRUE).cast(widened(specs[number].dtype))
                kind, slots = (op.kind, (slot,)) if isinstance(op, Reduce) else ("moments", (slot, slot + 1))
                results.append(Result(kind, slots, term))
        return results

    roots = [makers[number][0] for number in fused.outputs]
    for op, inputs in roots:
        if isinstance(op, REDUCTIONS):
            domain = Spec(specs[inputs[0]].shape, specs[inputs[0]].dtype)
            return Nest(domain.shape, domain.order, op.axes, body)
    return Nest(specs[fused.outputs[0]].shape, specs[fused.outputs[0]].order, None, body)


def by_patches(nest: Nest, problem: Problem) -> Nest:
    """Where pooling's gradient is taken, a nest whose every point is a patch of stride × stride cells.

    Each cell's place in its windows is then known in advance, and the windows' gradients are loaded once for them all.
    A reduction appears once for each cell.
    """
    ops = [member.op for member in Fused.of(problem).members]
    strides = [op.window.stride for op in ops if isinstance(op, PoolBackward) and op.input_shape == nest.shape]
    if not strides or any(isinstance(op, Moments) for op in ops) or not {2, 3} <= set(nest.reduced or (2, 3)):
        return nest
    down, across = (
        stride if stride == 2 and size % 2 == 0 else 1 for stride, size in zip(strides[0], nest.shape[2:], strict=True)
    )

    def body(at: At) -> list[Result]:
        cells = [
            (*at[:2], at[2] * down + row, at[3] * across + column) for row in range(down) for column in range(across)
        ]
        return [result for cell in cells for result in nest.body(cell)]

    return nest._replace(shape=(*nest.shape[:2], nest.shape[2] // down, nest.shape[3] // across), body=body)


@functools.lru_cache(maxsize=1024)
def flat_signature(problem: Problem) -> Hashable:
    """Equal for problems that do the same to each element, whatever their shapes; None if positions matter."""
    nest = nest_of(problem)
    size = math.prod(nest.shape)
    if nest.reduced is not None or any(spec.bits for spec in (*problem.inputs, *problem.outputs)):
        return None
    position = Index.counting("i", 2**31) if size > 1 else ZERO
    at = unravel(position, nest.shape, nest.order)
    values = tuple(result.value for result in nest.body(tuple(at[axis] for axis in range(len(at)))))
    for part in walk(values):
        if part.op in ("index", "loop", "gather") or (part.op == "load" and part.value.offset not in (ZERO, position)):
            return None
    return values, tuple(spec.dtype for spec in (*problem.inputs, *problem.outputs)), math.gcd(size, 8)
