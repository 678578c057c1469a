"""Micro-batching: a convolution run on slices of the batch, one after another, in one smaller workspace."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from minidl.codegen.contraction import Contraction, standard_epilogue
from minidl.core.device import Buffer, Device, Launch, in_order
from minidl.core.elementwise import Elementwise
from minidl.ir import expr
from minidl.ir.dtypes import widened
from minidl.ir.operation import Choice, Problem
from minidl.ir.scope import Scope
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, Convolve
from minidl.support.sizes import aligned, ceil_div
from minidl.tuning.solver import Candidate, Context, Solver, matching

SAVING = 0.75  # Slices are offered only if they need at most this share of the last workspace offered.
FRUITLESS_HALVINGS = 3  # After this many, the workspace is taken not to depend on the batch.
INNER_CANDIDATES = 3  # This many are offered for each size of slice.
LEAST_WORKSPACE = 256  # Fewer bytes than this are a library's own bookkeeping.


def batched(problem: Problem) -> list[bool]:
    """Return which of the inputs, and then the output, hold samples: all but the filter and a bias."""
    core, form, count = problem.core.op, standard_epilogue(problem), len(problem.inputs)
    assert isinstance(core, Convolve) and form is not None
    _, weights, _ = core.roles(range(count), count)
    return [position not in (weights, 2 if form.bias else None) for position in range(count + 1)]


def is_sliceable(problem: Problem) -> bool:
    """Whether a problem is a convolution, with at most a standard epilogue on a result that holds samples."""
    if isinstance(problem.op, Contraction):
        return problem.op.direction in ("forward", "backward_data") and standard_epilogue(problem) is not None
    return problem.op.direction is not None


def with_batch(problem: Problem, batch: int) -> Problem:
    """Return the same convolution for another number of samples."""
    op = problem.core.op
    if isinstance(op, ConvBackwardData):
        op = dataclasses.replace(op, input_shape=(batch, *op.input_shape[1:]))
    if isinstance(problem.op, Contraction):
        op = dataclasses.replace(problem.op, core=op)
    specs = zip(problem.inputs, batched(problem), strict=False)
    return Problem(
        op, tuple(Spec.channels_last((batch, *s.shape[1:]), s.dtype) if samples else s for s, samples in specs)
    )


def _batch(problem: Problem) -> int:
    return problem.inputs[0].shape[0]


def _total_bytes(problem: Problem) -> int:
    """Return the room for the running sum of a filter's gradient, which is never kept in 16 bits."""
    if not isinstance(problem.op, ConvBackwardFilter):
        return 0
    (result,) = problem.outputs
    return aligned(result.size * widened(result.dtype).itemsize)


class Sliced(Solver):
    """Runs another solver on slices. A configuration is their size, their candidate, and that of a shorter last one."""

    def __init__(self, inner: Solver, device: Device) -> None:
        self.inner, self.device = inner, device
        self.engine, self.ops, self.last_resort = inner.engine, inner.ops, inner.last_resort
        self.takes_placeholders, self.needs_proof = inner.takes_placeholders, inner.needs_proof

    @property
    def name(self) -> str:
        return f"{self.inner.name} in slices"

    def may_lose_nan(self, problem: Problem) -> bool:
        return self.inner.may_lose_nan(problem)

    def _sizes(self, problem: Problem) -> list[int]:
        """Return half the batch, a quarter and so on, rounded up so that every slice starts on an aligned address."""
        batch, specs = _batch(problem), zip((*problem.inputs, *problem.outputs), batched(problem), strict=True)
        sample_bytes = [spec.nbytes // batch for spec, samples in specs if samples]
        step = self.device.alignment // math.gcd(self.device.alignment, *sample_bytes)
        sizes = {ceil_div(batch, step << halvings) * step for halvings in range(1, batch.bit_length() + 1)}
        return sorted((size for size in sizes if size < batch), reverse=True)

    def _inner(self, problem: Problem, context: Context, batch: int) -> Iterator[Candidate]:
        part = with_batch(problem, batch)
        if self.inner.suits(part, context) and self.inner.refusal(part, context) is None:
            yield from self.inner.candidates(part, context)

    def _offers(self, problem: Problem, context: Context, size: int) -> Iterator[Candidate]:
        left = _batch(problem) % size
        for main in itertools.islice(self._inner(problem, context, size), INNER_CANDIDATES):
            lasts = self._inner(problem, context, left) if left else ()
            last = next((each for each in lasts if each.workspace_bytes <= main.workspace_bytes), None)
            if last or not left:
                name = f"{main.algorithm}, in slices of {size}"
                yield Candidate(name, _total_bytes(problem) + main.workspace_bytes, (size, main, last))

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        bar, fruitless = next(self.inner.candidates(problem, context), Candidate("")).workspace_bytes, 0
        for size in self._sizes(problem):
            if SAVING * bar - _total_bytes(problem) < LEAST_WORKSPACE or fruitless == FRUITLESS_HALVINGS:
                return
            offers = [each for each in self._offers(problem, context, size) if each.workspace_bytes <= SAVING * bar]
            yield from offers
            bar, fruitless = (offers[0].workspace_bytes, 0) if offers else (bar, fruitless + 1)

    def restore(self, problem: Problem, context: Context, algorithm: str, configuration: Any) -> Candidate | None:
        sizes = [size for size in self._sizes(problem) if algorithm.endswith(f" {size}")]
        return matching(self._offers(problem, context, sizes[0]), algorithm, configuration) if sizes else None

    def _slices(self, problem: Problem, candidate: Candidate) -> Iterator[tuple[int, Problem, Candidate]]:
        assert isinstance(candidate.configuration, tuple)
        (size, main, last), batch = candidate.configuration, _batch(problem)
        for start in range(0, batch, size):
            yield start, with_batch(problem, min(size, batch - start)), main if start + size <= batch else last

    def _sums(self, problem: Problem) -> list[Choice]:
        """Return the steps that start the running sum, add to it, and add the last term while rounding it."""
        if not isinstance(problem.op, ConvBackwardFilter):
            return []
        term = Spec((problem.outputs[0].size,), problem.outputs[0].dtype)
        total = term._replace(dtype=widened(term.dtype))
        a, b = expr.arg(0, total.dtype), expr.arg(1, total.dtype)
        steps = [(a, total, (term,)), (a + b, total, (term, total)), (a + b, term, (term, total))]
        return [self.device.choose(Problem(Elementwise(f, to.dtype), specs), Scope()) for f, to, specs in steps]

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        kinds = {(part, inner) for _, part, inner in self._slices(problem, candidate)}
        return [source for part, inner in kinds for source in self.inner.sources(part, context, inner)]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        batch, sums, total = _batch(problem), self._sums(problem), workspace.part(0, _total_bytes(problem))
        self.device.prepare(sums)
        operands = list(zip((*inputs, *outputs), (*problem.inputs, *problem.outputs), batched(problem), strict=True))
        launches = []
        for start, part, inner in self._slices(problem, candidate):
            *reads, write = (
                buffer.part(spec.nbytes // batch * start, spec.nbytes // batch * _batch(part)) if samples else buffer
                for buffer, spec, samples in operands
            )
            own = workspace.part(total.nbytes, inner.workspace_bytes)
            launches.append(self.inner.bind(part, context, inner, reads, [write], own))
            if sums:  # Each slice's gradient passes through the output.
                step = 0 if not start else 1 if start + _batch(part) < batch else 2
                terms, target = [write, total][: 1 + bool(step)], write if step == 2 else total
                launches.append(self.device.bind(sums[step], terms, [target], own.part(0, 0)))
        return in_order(launches)
