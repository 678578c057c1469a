"""A Nest: the loops of one kernel, and what it computes at each point."""

import functools
import itertools
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import NamedTuple

from minidl.codegen.elements import element
from minidl.codegen.fused import REDUCTIONS, Fused, is_staged, numbered, specs_within
from minidl.codegen.index import ZERO, At, Index, counters_of, ravel, simplified, substituted, unravel
from minidl.codegen.scalars import TRUE, as_stored, both, load
from minidl.codegen.stages import Staging, row_of, staging_of
from minidl.core.reductions import Moments
from minidl.ir.dtypes import widened
from minidl.ir.expr import Expr, walk
from minidl.ir.operation import Problem
from minidl.ir.spec import Shape, Spec
from minidl.ops.pooling import PoolBackward

ELEMENT_OPS = tuple(op for op in element.registry if op is not object)


class Result(NamedTuple):
    """One thing that a kernel does with a value.

    | `kind`                         | What happens to `value`                                          |
    |--------------------------------|------------------------------------------------------------------|
    | "store"                        | It is written at each point                                      |
    | "sum", "max", "min", "moments" | It is reduced along the row                                      |
    | "row"                          | It is written once for each row, and is the same all along a row |

    Without stages a reduction writes its own `outputs`. With stages it has none: its results are the expressions
    `totals`, which later stages read, and a "row" result writes any that is wanted.
    """

    kind: str
    outputs: tuple[int, ...]  # Moments have two: the mean and the variance.
    value: Expr
    at: At = ()  # The element of the outputs that is written.
    stage: int = 0  # `value` reads only the totals of the stages before this one.
    totals: tuple[Expr, ...] = ()

    def offset_in(self, outputs: Sequence[Spec]) -> Index:
        """Return where in its outputs it is written, given the specs of all the kernel's."""
        return simplified(ravel(self.at, outputs[self.outputs[0]].strides))


def reductions_among(results: Iterable[Result]) -> list[list[Result]]:
    """Return, for each reduction, the results that add to it. A nest by patches has one for each cell."""
    terms: dict[Hashable, list[Result]] = {}
    for result in results:
        if result.kind not in ("store", "row"):
            terms.setdefault((result.outputs, result.at, result.totals), []).append(result)
    return list(terms.values())


class Nest(NamedTuple):
    """A loop over every point of `shape`, and a function from a point to what is done there.

    A row is the points that differ only along the `reduced` axes. A staged nest passes over each row once for each
    stage, so one task or block must have the whole row. Its last stage may hold "row" results alone, and need no pass.
    """

    shape: Shape
    order: tuple[int, ...]  # The outermost axis comes first.
    reduced: tuple[int, ...] | None  # None if nothing is reduced.
    body: Callable[[At], list[Result]]
    staged: bool = False


class _Subgraph:
    """The elements of a fused op's values, as expressions over loads from its inputs."""

    def __init__(self, problem: Problem) -> None:
        self.inputs, self.fused = problem.inputs, Fused.of(problem)
        self.specs, self.members = specs_within(self.fused, self.inputs), numbered(self.fused, self.inputs)
        self.makers = {number: (member, outputs) for member, outputs in self.members for number in outputs}

    def total(self, number: int) -> Expr:
        """Return the expression that stands for a reduction's result in later stages."""
        return Expr("total", (), widened(self.specs[number].dtype), number)

    def term(self, number: int, at: At, value: Callable[..., Expr]) -> tuple[str, Expr]:
        """Return the kind of the reduction that makes a value, and its term at a point."""
        (op, inputs), _ = self.makers[number]
        assert isinstance(op, REDUCTIONS)
        term = value(inputs[0], at).cast(widened(self.specs[number].dtype))
        return op.kind, term

    def one_stage(self, at: At) -> list[Result]:
        """Return the body of a nest in which nothing reads a reduction."""
        value, results = _Reader(self, {}).value, []
        for slot, number in enumerate(self.fused.outputs):
            (op, _), outputs = self.makers[number]
            if not isinstance(op, REDUCTIONS):
                results.append(Result("store", (slot,), value(number, at), at))
            elif number == outputs[0]:
                kind, term = self.term(number, at, value)
                results.append(Result(kind, tuple(range(slot, slot + len(outputs))), term, row_of(at, op.axes)))
        return results

    def in_stages(self, staging: Staging[int], at: At) -> list[Result]:
        """Return the body of a staged nest, in the order of its stages."""
        points = staging.points
        if at != counters_of(staging.shape):
            counters = {f"i{axis}": index for axis, index in enumerate(at)}
            moved = {point: tuple(substituted(each, counters) for each in point) for point in set(points.values())}
            points = {number: moved[point] for number, point in points.items()}
        value, results = _Reader(self, {number: points[number] for number in staging.stages}).value, []
        for member, outputs in self.members:
            if isinstance(member.op, REDUCTIONS):
                kind, term = self.term(outputs[0], at, value)
                results.append(Result(kind, (), term, (), staging.stages[outputs[0]] - 1, (*map(self.total, outputs),)))
        for slot, number in enumerate(self.fused.outputs):
            kind = "store" if self.specs[number].size == math.prod(staging.shape) else "row"
            point = points[number]
            results.append(Result(kind, (slot,), value(number, point), point, staging.stages.get(number, 0)))
        return sorted(results, key=lambda result: result.stage)


class _Reader:
    """Reads a subgraph's values. A `pinned` one is known at one place only, which is all that its users ask for."""

    def __init__(self, subgraph: _Subgraph, pinned: Mapping[int, At]) -> None:
        self.subgraph, self.pinned, self.known = subgraph, pinned, dict[tuple[int, At, Expr], list[Expr]]()

    def value(self, number: int, at: At, valid: Expr = TRUE) -> Expr:
        """Return the element at a place of the value with this number."""
        subgraph = self.subgraph
        if number < len(subgraph.inputs):
            spec = subgraph.inputs[number]
            return load(number, spec, ravel(at, spec.strides), valid)
        ((op, inputs), outputs), specs = subgraph.makers[number], subgraph.specs
        if isinstance(op, REDUCTIONS):
            return as_stored(subgraph.total(number), specs[number].dtype)
        at = self.pinned.get(number, at)
        if (known := self.known.get(key := (outputs[0], at, valid))) is not None:
            return known[number - outputs[0]]

        def read(position: int, at: At, valid: Expr = TRUE, outer: Expr = valid) -> Expr:
            return self.value(inputs[position], at, outer if valid is TRUE else both(outer, valid))

        elements = zip(element(op, at, read, [specs[n] for n in inputs]), outputs, strict=True)
        known = self.known[key] = [as_stored(each, specs[n].dtype) for each, n in elements]
        return known[number - outputs[0]]


def nest_of(problem: Problem) -> Nest:
    """Return the nest of a fused op, or of any one op that could be part of one."""
    subgraph = _Subgraph(problem)
    domain, reduced = subgraph.specs[subgraph.fused.outputs[0]], None
    for (op, inputs), _ in subgraph.members:
        if isinstance(op, REDUCTIONS):
            domain, reduced = subgraph.specs[inputs[0]], op.axes
    if not is_staged(problem):
        return Nest(domain.shape, domain.order, reduced, subgraph.one_stage)
    staging = staging_of(problem)
    assert staging is not None, "fusion makes only subgraphs that can run row by row"
    return Nest(domain.shape, domain.order, reduced, functools.partial(subgraph.in_stages, staging), staged=True)


def by_patches(nest: Nest, problem: Problem) -> Nest:
    """Return, where pooling's gradient is taken, a nest whose every point is a patch of cells, one stride each way.

    Each cell's place in its windows is then known in advance, and the windows' gradients are loaded once for them all.
    A reduction appears once for each cell.
    """
    ops = [member.op for member in Fused.of(problem).members]
    strides = [op.window.stride for op in ops if isinstance(op, PoolBackward) and op.input_shape == nest.shape]
    spatial = range(2, len(nest.shape))
    keeps_cells = nest.reduced is not None and not set(spatial) <= set(nest.reduced)
    if not strides or nest.staged or keeps_cells or any(isinstance(op, Moments) for op in ops):
        return nest
    sizes = nest.shape[2:]
    patch = [2 if stride == 2 and size % 2 == 0 else 1 for stride, size in zip(strides[0], sizes, strict=True)]

    def body(at: At) -> list[Result]:
        results = []
        for offsets in itertools.product(*map(range, patch)):
            cell = (index * side + offset for index, side, offset in zip(at[2:], patch, offsets, strict=True))
            results += nest.body((*at[:2], *cell))
        return results

    patches = (size // side for size, side in zip(sizes, patch, strict=True))
    return nest._replace(shape=(*nest.shape[:2], *patches), body=body)


@functools.lru_cache(maxsize=1024)
def flat_signature(problem: Problem) -> Hashable:
    """Return a key that problems share if they do the same to each element, or None if positions matter."""
    nest = nest_of(problem)
    size = math.prod(nest.shape)
    if nest.reduced is not None or any(spec.bits for spec in (*problem.inputs, *problem.outputs)):
        return None
    position = Index.counting("i", 2**31) if size > 1 else ZERO
    at = unravel(position, nest.shape, nest.order)
    if any(spec.strides != problem.outputs[0].strides or not spec.is_dense for spec in problem.outputs):
        return None
    values = tuple(result.value for result in nest.body(tuple(at[axis] for axis in range(len(at)))))
    for part in walk(values):
        if part.op in ("index", "loop", "gather") or (part.op == "load" and part.value.offset not in (ZERO, position)):
            return None
    return values, tuple(spec.dtype for spec in (*problem.inputs, *problem.outputs)), math.gcd(size, 8)
