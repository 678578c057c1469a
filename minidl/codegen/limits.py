"""Whether a problem is small enough for kernels whose indices are int32."""

import math

from minidl.codegen.fused import Batch, Fused, specs_within
from minidl.codegen.index import Digit, Index, counters_of
from minidl.codegen.nest import nest_of
from minidl.ir.expr import walk
from minidl.ir.operation import Problem

MOST_ELEMENTS = 2**31 - 1


def counts_in_32_bits(problem: Problem, terms_too: bool = False) -> bool:
    """Return whether every index fits, and with `terms_too` the number of terms in a reduction.

    A value inside a fused op is never stored. It may have more elements than a tensor, if no one index runs over them.
    """
    if isinstance(problem.op, Batch):
        return all(counts_in_32_bits(part, terms_too) for part in problem.op.parts)
    if any(max(spec.size, spec.span) > MOST_ELEMENTS for spec in {*problem.inputs, *problem.outputs}):
        return False
    within = {x.shape for x in specs_within(problem.op, problem.inputs)} if isinstance(problem.op, Fused) else ()
    if max(map(math.prod, within), default=0) <= MOST_ELEMENTS:
        return True
    if any(size > MOST_ELEMENTS for shape in within for size in shape):
        return False
    nest = nest_of(problem)
    if terms_too and math.prod(nest.shape[axis] for axis in nest.reduced or ()) > MOST_ELEMENTS:
        return False
    results = nest.body(counters_of(nest.shape))
    nodes = list(walk(result.value for result in results))
    numbers_fit = all(_fits(node.value) for node in nodes if node.op == "index")
    return numbers_fit and all(_digits_fit(node.value.offset) for node in nodes if node.op == "load")


def _fits(index: Index) -> bool:
    return max(-index.low, index.high) <= MOST_ELEMENTS and _digits_fit(index)


def _digits_fit(index: Index) -> bool:
    """Return whether all that is divided fits. A sum or a product may wrap around on the way, and still be right."""
    digits = [atom for atom, _ in index.terms if isinstance(atom, Digit)]
    return all(_fits(each.base) and max(each.divisor, each.modulus or 0) <= MOST_ELEMENTS for each in digits)
