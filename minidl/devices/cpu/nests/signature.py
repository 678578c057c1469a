"""A nest's signature: all that its kernel's code depends on. llvm/sizes.py explains the term."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from minidl.codegen.contraction_nests import contraction_nest
from minidl.codegen.index import ZERO, Atom, Counter, Digit, Index, Term
from minidl.codegen.limits import MOST_ELEMENTS
from minidl.codegen.nest import Nest, by_patches, nest_of, reductions_among
from minidl.codegen.scalars import INNER_COUNTER, Access
from minidl.devices.cpu.isa import LINE, UNCACHED_BYTES
from minidl.devices.cpu.llvm.sizes import SMALL, Size, Sizes
from minidl.devices.cpu.nests.schedule import Loops
from minidl.devices.cpu.nests.unrolling import cheapest_body
from minidl.ir.dtypes import DType
from minidl.ir.expr import Expr
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec

STREAMED_BYTES = 2**20  # A larger tensor is not in a core's own cache.
WIDEST_VECTOR = 16


class Quotient(NamedTuple):
    """`base // divisor % modulus`, rounded towards zero."""

    base: Offset
    divisor: Size
    modulus: Size | None
    is_signed: bool  # Whether `base` can be negative.


class Offset(NamedTuple):
    """An Index as a kernel computes it: a constant plus multiples of quotients, and of counters by their names."""

    terms: tuple[tuple[str | Quotient, Size], ...]
    constant: Size
    counters: frozenset[str]
    in_bytes: bool = False  # Whether it is that of packed bits, and the first lane's is the first of a byte.
    backwards: bool = False  # Whether the outermost loop moves it down.

    def step(self, counter: str) -> Size | None:
        """Return how far one step of a counter moves it, or None if that varies."""
        if any(isinstance(atom, Quotient) and counter in atom.base.counters for atom, _ in self.terms):
            return None
        return next((factor for atom, factor in self.terms if atom == counter), 0)


class Operand(NamedTuple):
    """What a kernel knows of a tensor that it reads or writes."""

    dtype: DType
    bits: bool = False
    is_streamed: bool = False  # Whether it may be worth prefetching.
    is_short: bool = False  # Whether a load has a condition, and there may be no whole vector to read in its place.
    is_large: bool = False  # Whether it is a result that is best stored past the cache.
    is_interleaved: bool = False  # Whether it is a result of which a point has a run of neighbouring elements.


_operand = functools.cache(Operand)  # There are few, and looking one up is quicker than making it.


class Action(NamedTuple):
    """A nest's Result, with its one offset in its outputs."""

    kind: str
    outputs: tuple[int, ...]
    value: Expr
    offset: Offset
    stage: int
    totals: tuple[Expr, ...]


# Nested counters, outermost first. Each has the divisor that is its size, but the first has no use for one.
Counters = tuple[tuple[str, Size], ...]


class Signature(NamedTuple):
    """The "index" and "load" nodes of its expressions have Offsets. The package explains groups, rows and columns."""

    inputs: tuple[Operand, ...]
    outputs: tuple[Operand, ...]
    actions: tuple[Action, ...]
    reductions: tuple[tuple[Action, ...], ...]  # Each has several terms at a point that is a patch of cells.
    groups: Counters
    rows: Counters
    lane: str  # The counter of the columns.
    width: int | None  # The number of columns, if it is in the code.
    columns_reduced: bool
    staged: bool


class _Offsets:
    """Turns a nest's indices into Offsets. Equal terms share their arguments, and so their instructions."""

    def __init__(self, loops: Loops, inputs: Sequence[Spec], sizes: Sizes) -> None:
        self.sizes, self.inputs, self.lane = sizes, inputs, loops.columns.name
        # Another counter runs over each axis that has been joined to its neighbour.
        names = (counter.name for counter in (*loops.groups, *loops.rows, loops.columns))
        self.running = {*names, INNER_COUNTER}
        self._terms: dict[Term, tuple[str | Quotient, Size]] = {}
        self._digits: dict[Digit, Quotient] = {}
        self._offsets: dict[tuple[tuple[Term, ...], bool], Offset] = {}

    def of(self, index: Index, bits: bool = False) -> Offset:
        if index.constant:  # Each constant is an argument of its own.
            return self._new_offset(index, bits)
        if (known := self._offsets.get((index.terms, bits))) is None:
            known = self._offsets[index.terms, bits] = self._new_offset(index, bits)
        return known

    def _new_offset(self, index: Index, bits: bool) -> Offset:
        terms = [term for term in index.terms if isinstance(term[0], Digit) or term[0].name in self.running]
        others = (factor for atom, factor in terms if atom[0] != self.lane)
        return Offset(
            tuple([self._terms.get(term) or self._new_term(*term) for term in terms]),
            self.sizes.step(index.constant, 0),
            index.counters & self.running,
            bits and not any(number % 8 for number in (index.constant, *others)),
            bool(index.terms) and index.terms[0][1] < 0,
        )

    def _new_term(self, atom: Atom, factor: int) -> tuple[str | Quotient, Size]:
        if isinstance(atom, Counter):
            term = atom.name, self.sizes.step(factor, SMALL if atom.name == self.lane else 1)
            return self._terms.setdefault((atom, factor), term)
        if atom not in self._digits:
            divisor, modulus = self.sizes.divisor(atom.divisor), atom.modulus and self.sizes.divisor(atom.modulus)
            self._digits[atom] = Quotient(self.of(atom.base), divisor, modulus, atom.base.low < 0)
        return self._terms.setdefault((atom, factor), (self._digits[atom], self.sizes.step(factor)))

    def value_of(self, node: Expr) -> Any:
        """Return a node's `value`, with an Offset for any Index."""
        if node.op == "load":
            slot, offset, dtype = node.value
            return Access(slot, self.of(offset, self.inputs[slot].bits), dtype)  # type: ignore[arg-type]
        if node.op == "gather":
            return node.value._replace(offset=ZERO)
        return self.of(node.value) if node.op == "index" else node.value


def _nest(problem: Problem) -> Nest:
    # The nest sees masks as plain bools, and a Point knows which of them are packed.
    unpacked = Problem(problem.op, tuple([x._replace(bits=False) if x.bits else x for x in problem.inputs]))
    nest = contraction_nest(problem) if problem.op.contraction else nest_of(unpacked)
    return by_patches(nest, problem) if len(nest.shape) > 2 and nest.shape[1] > 1 and nest.order[-1] == 1 else nest


def _counters(counters: Sequence[Counter], sizes: Sizes) -> Counters:
    is_countable = math.prod(size for _, size in counters) <= MOST_ELEMENTS  # A fused value can have more points.
    inner = ((name, sizes.divisor(size) if is_countable else size) for name, size in counters[1:])
    return ((counters[0].name, 0), *inner) if counters else ()


def signature_of(problem: Problem, sizes: Sizes, lanes: int) -> tuple[Signature, Loops]:
    """Return the signature of a problem that a nest can hold, and its loops."""
    nest, outputs = _nest(problem), problem.outputs
    results, written, nodes, loops = body = cheapest_body(nest, problem, lanes, sizes.fixed)

    offsets, actions = _Offsets(loops, problem.inputs, sizes), {}
    values = sizes.expressions(nodes, offsets.value_of)
    for result, index in zip(results, written, strict=True):
        kind, slots, value, _, stage, totals = result
        offset = offsets.of(index, bool(slots) and outputs[slots[0]].bits)
        actions[id(result)] = Action(kind, slots, values[value], offset, stage, totals)

    def operand(spec: Spec, is_short: bool, is_large: bool = False, is_interleaved: bool = False) -> Operand:
        is_streamed = not sizes.fixed or spec.nbytes > STREAMED_BYTES
        return _operand(spec.dtype, spec.bits, is_streamed, is_short, is_large, is_interleaved)

    def is_large(spec: Spec) -> bool:
        has_whole_lines = loops.columns.size * spec.dtype.itemsize % LINE == 0 or loops.columns.size == spec.size
        return spec.nbytes > UNCACHED_BYTES and spec.is_dense and has_whole_lines

    def output(slot: int, spec: Spec) -> Operand:
        is_interleaved = len(results) > len(outputs) and body.is_interleaved(slot)
        return operand(spec, False, sizes.fixed and is_large(spec), is_interleaved)

    conditional, width = {node.value.slot for node in nodes if node.op == "load" and node.args}, loops.columns.size
    is_narrow = width <= (SMALL if loops.groups or loops.rows else 1)
    signature = Signature(
        tuple([operand(x, slot in conditional and x.span < WIDEST_VECTOR) for slot, x in enumerate(problem.inputs)]),
        tuple(output(slot, spec) for slot, spec in enumerate(outputs)),
        tuple(actions.values()),
        tuple([tuple([actions[id(term)] for term in terms]) for terms in reductions_among(results)]),
        _counters(loops.groups, sizes),
        _counters(loops.rows, sizes),
        loops.columns.name,
        width if sizes.fixed or is_narrow else None,
        loops.columns_reduced,
        nest.staged,
    )
    return signature, loops
