"""The ops that the compiler makes out of others: a fused kernel, and the forms that are built on one."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

from minidl.core.device import Buffer
from minidl.core.elementwise import Elementwise
from minidl.core.reductions import Moments, Reduce
from minidl.ir.operation import Operation, Problem
from minidl.ir.spec import Spec
from minidl.support.forks import cached_property

REDUCTIONS = (Reduce, Moments)


class Member(NamedTuple):
    """A node of a subgraph. Values are numbered through the subgraph's inputs and then each member's outputs."""

    op: Operation
    inputs: tuple[int, ...]


@dataclass(frozen=True)
class Fused(Operation):
    """A subgraph that runs as one loop. It is also this op's shape rule, and what its kernel is tested against.

    All its reductions take values of the loop's shape, along the same axes. An output has an element for each point
    of the loop, or for each result of a reduction. Members may read those results: see stages.py.
    """

    family = "fused"
    takes_views = True
    members: tuple[Member, ...]
    outputs: tuple[int, ...]
    packed: frozenset[int] = frozenset()  # The outputs that are masks stored as bits.

    @classmethod
    def of(cls, problem: Problem) -> Fused:
        """Return a problem's op if it is fused, or else a subgraph with that op alone."""
        if isinstance(problem.op, Fused):
            return problem.op
        count = len(problem.inputs)
        outputs = tuple(range(count, count + len(problem.outputs)))
        return cls((Member(problem.op, tuple(range(count))),), outputs)

    @property
    def name(self) -> str:
        names = list(dict.fromkeys(m.op.name for m in self.members if m.op.name not in ("Fill", "Reshape", "copy")))
        return "+".join([*names[:6], "…"] if names[6:] else names) or "copy"

    def __hash__(self) -> int:
        return self._hash

    @cached_property
    def _hash(self) -> int:
        return hash((self.members, self.outputs))

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        specs = specs_within(self, inputs)
        return tuple(specs[n]._replace(bits=True) if n in self.packed else specs[n] for n in self.outputs)

    def reads_in_step(self, position: int, *inputs: Spec) -> bool:
        return position in _read_in_step(self, inputs)


@functools.lru_cache(maxsize=1024)
def _read_in_step(op: Fused, inputs: tuple[Spec, ...]) -> frozenset[int]:
    """Return the positions of the inputs that reach the outputs only through members that read them in step."""
    if is_staged(Problem(op, inputs)):
        return frozenset()  # A later stage may read an input again after an earlier one has written an output.
    specs = specs_within(op, inputs)
    behind = [{position} for position in range(len(inputs))]  # For each value, the inputs that it is computed from,
    out_of_step = [set[int]() for _ in inputs]  # and those of them that it reads at other offsets.
    for member, results in numbered(op, inputs):
        operands, used, elsewhere = [specs[n] for n in member.inputs], set[int](), set[int]()
        for slot, number in enumerate(member.inputs):
            used |= behind[number]
            elsewhere |= out_of_step[number] if member.op.reads_in_step(slot, *operands) else behind[number]
        behind += [used] * len(results)
        out_of_step += [elsewhere] * len(results)
    return frozenset(range(len(inputs))).difference(*(out_of_step[number] for number in op.outputs))


@functools.lru_cache(maxsize=1024)
def _inferred(op: Fused, inputs: tuple[Spec, ...]) -> tuple[list[Spec], list[tuple[Member, range]]]:
    specs, members = [spec._replace(bits=False) if spec.bits else spec for spec in inputs], []
    for member in op.members:
        outputs = Problem(member.op, tuple([specs[number] for number in member.inputs])).outputs
        members.append((member, range(len(specs), len(specs) + len(outputs))))
        specs += outputs
    return specs, members


def specs_within(op: Fused, inputs: tuple[Spec, ...]) -> list[Spec]:
    """Return the spec of every value of the subgraph."""
    return _inferred(op, inputs)[0]


def numbered(op: Fused, inputs: tuple[Spec, ...]) -> list[tuple[Member, range]]:
    """Return each member with the numbers of its outputs."""
    return _inferred(op, inputs)[1]


def reduced_values(op: Fused, inputs: tuple[Spec, ...]) -> set[int]:
    """Return the numbers of the results of the subgraph's reductions."""
    return {n for member, outputs in numbered(op, inputs) if isinstance(member.op, REDUCTIONS) for n in outputs}


@functools.lru_cache(maxsize=1024)
def is_staged(problem: Problem) -> bool:
    """Return whether the problem is a fused op in which a member reads the result of a reduction."""
    if not isinstance(problem.op, Fused):
        return False
    totals = reduced_values(problem.op, problem.inputs)
    return any(not totals.isdisjoint(member.inputs) for member in problem.op.members)


@dataclass(frozen=True)
class Joined(Operation):
    """A concatenation that launches nothing, as each input has been written into its buffer, `starts` bytes in."""

    family = "shape"
    takes_views = True
    spec: Spec
    starts: tuple[int, ...]

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return (self.spec,)

    def is_view(self, *inputs: Spec) -> bool:
        return True


@dataclass(frozen=True)
class Batch(Operation):
    """Independent problems that do the same to each element of tensors of different sizes, in one launch."""

    family = "fused"
    takes_views = True
    parts: tuple[Problem, ...]

    @property
    def name(self) -> str:
        return f"{len(self.parts)} × {self.parts[0].op.name}"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return tuple(spec for part in self.parts for spec in part.outputs)


def parts_of(problem: Problem) -> Sequence[Problem]:
    """Return the parts of a batch, or any other problem alone."""
    return problem.op.parts if isinstance(problem.op, Batch) else (problem,)


def parts_with_buffers(
    problem: Problem, inputs: Sequence[Buffer], outputs: Sequence[Buffer]
) -> Iterator[tuple[Problem, Sequence[Buffer], Sequence[Buffer]]]:
    """Yield each part of a problem with its own inputs and outputs."""
    parts = parts_of(problem)
    reads, writes = len(inputs) // len(parts), len(outputs) // len(parts)
    for n, part in enumerate(parts):
        yield part, inputs[n * reads : (n + 1) * reads], outputs[n * writes : (n + 1) * writes]


@dataclass(frozen=True)
class ColumnSums(Operation):
    """The outputs of a staged subgraph, with each of the last few replaced by its sum over all the rows.

    The gradient of a norm's weight is such a sum.
    """

    family = "fused"
    takes_views = True
    by_rows: Fused
    sums: tuple[Reduce, ...]

    @property
    def name(self) -> str:
        return f"{self.by_rows.name} and column sums"

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        outputs, count = self.by_rows.infer(*inputs), len(self.sums)
        totals = (total.infer(terms)[0] for total, terms in zip(self.sums, outputs[-count:], strict=True))
        return (*outputs[:-count], *totals)


@dataclass(frozen=True)
class ProductNest(Operation):
    """A fused op in which the inputs at `slots` are the results of `cores`, each a product or a convolution.

    A core's first operand stands in the place of its result, and the second operands are the last inputs. Unlike a
    Contraction it is made after fusion, so it has all that a fused kernel can: masks as bits, views, and many outputs.
    """

    family = "fused"
    takes_views = True
    nest: Fused
    slots: tuple[int, ...] = ()
    cores: tuple[Operation, ...] = ()
    stores_last: bool = False  # Whether the last output is the last core's result.

    @property
    def name(self) -> str:
        return "+".join([*(core.name for core in self.cores), self.nest.name])

    def products(self, *inputs: Spec) -> list[Problem]:
        seconds = inputs[len(inputs) - len(self.cores) :]
        return [Problem(core, (inputs[n], b)) for core, n, b in zip(self.cores, self.slots, seconds, strict=True)]

    def nest_problem(self, *inputs: Spec) -> Problem:
        """Return the fused op on the products' results."""
        results = {slot: each.outputs[0] for slot, each in zip(self.slots, self.products(*inputs), strict=True)}
        return Problem(self.nest, tuple(results.get(slot, spec) for slot, spec in enumerate(inputs)))

    def infer(self, *inputs: Spec) -> tuple[Spec, ...]:
        return self.nest_problem(*inputs).outputs

    def core_problem(self, *inputs: Spec) -> Problem:
        return self.products(*inputs)[0]

    def operations(self, *inputs: Spec) -> int:
        return sum(product.operations for product in self.products(*inputs))

    def computing(self, slot: int, core: Operation, inputs: tuple[Spec, ...], stored: bool) -> ProductNest:
        """Return this op with one more of its `inputs` made by a core. If that is `stored`, it is a last output."""
        _, specs = self.nest_problem(*inputs)

        def moved(numbers: tuple[int, ...]) -> tuple[int, ...]:
            return tuple(number + (number >= len(inputs)) for number in numbers)

        members, outputs = [Member(op, moved(own)) for op, own in self.nest.members], moved(self.nest.outputs)
        if stored:
            members.append(Member(Elementwise.copying(specs[slot].dtype, specs[slot].dtype), (slot,)))
            outputs += (len(specs_within(self.nest, specs)) + 1,)
        nest = replace(self.nest, members=(*members,), outputs=outputs, packed=frozenset(moved((*self.nest.packed,))))
        return ProductNest(nest, (*self.slots, slot), (*self.cores, core), stored)
