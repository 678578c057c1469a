"""The `miopen` engine: convolutions as the solutions of MIOpen's immediate mode."""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.core.device import Buffer, Launch, in_order
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Unslice
from minidl.devices.gpu.nests.solver import Generated
from minidl.devices.gpu.solver import size_refusal
from minidl.devices.hip.miopen_calls import DATA_TYPES, Described, Library
from minidl.ir import expr
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvBackwardData, ConvBackwardFilter, ConvForward, Convolve
from minidl.support.sizes import aligned
from minidl.tuning.planar import planar
from minidl.tuning.solver import LARGE_OPERATIONS, Binding, Candidate, Context, Solver

LIVE_PROBLEMS = 512  # Further problems keep their descriptors only while a launch uses them.
# By miopenConvAlgorithm_t. FFT (2) and Winograd (3) are left out, as they spread an infinity beyond its own windows.
KINDS = {0: "gemm", 1: "direct", 5: "implicit gemm"}
NAIVE_SOLUTIONS = (85, 86, 87)  # The ids of ConvDirectNaiveConvFwd, Bwd and Wrw.


class _Form(NamedTuple):
    """A convolution as MIOpen can take it. Unequal padding is done to a copy of the images, in the workspace."""

    inner: Problem
    copy: Problem | None = None  # It pads the images or, for their gradient, crops that.
    padded_bytes: int = 0


@functools.lru_cache(maxsize=1024)
def _form(problem: Problem) -> _Form:
    op, inputs = planar(problem)
    assert isinstance(op, Convolve)
    (x, w, y), dtype, geometry = op.shapes(*inputs), inputs[0].dtype, op.geometry
    equal = geometry._replace(padding=tuple((before, before) for before in geometry.before))
    shape, ranges = list(x), list(map(range, x))
    if equal.output_size(x[2:], w[2:]) != y[2:]:
        equal = geometry._replace(padding=tuple((min(pads),) * 2 for pads in geometry.padding))
        for axis, pads in enumerate(geometry.padding, 2):
            before, after = (each - min(pads) for each in pads)
            shape[axis], ranges[axis] = before + x[axis] + after, range(before, before + x[axis])
    images, padded = Spec.channels_last(x, dtype), Spec.channels_last(tuple(shape), dtype)
    inner = ConvForward(equal).in_direction(op.direction, padded, Spec.channels_last(w, dtype))
    if padded == images:
        return _Form(inner)
    if isinstance(op, ConvBackwardData):
        first = sum(each.start * stride for each, stride in zip(ranges, padded.strides, strict=True))
        copy = Problem(Elementwise(expr.arg(0, dtype), dtype), (Spec.strided(x, dtype, padded.strides, first),))
    else:  # With the channels as the last axis, both are row-major whatever their sizes.
        ordered = (0, *range(2, len(x)), 1)
        padding = Unslice(tuple(ranges[axis] for axis in ordered), tuple(shape[axis] for axis in ordered))
        copy = Problem(padding, (Spec(tuple(x[axis] for axis in ordered), dtype),))
    return _Form(inner, copy, aligned(padded.nbytes))


class Miopen(Solver):
    """A configuration is the id of a solution."""

    engine = "miopen"
    ops = (ConvForward, ConvBackwardData, ConvBackwardFilter)
    needs_proof = True

    def __init__(self, library: Library, generated: Generated) -> None:
        self._generated = generated
        self._described = functools.lru_cache(LIVE_PROBLEMS)(functools.partial(Described, library))

    def refusal(self, problem: Problem, context: Context) -> str | None:
        if problem.inputs[0].dtype not in DATA_TYPES:
            return f"it has no convolution in {problem.inputs[0].dtype}"
        return size_refusal(problem) or size_refusal(_form(problem).inner)

    def _offers(self, problem: Problem, solution: int) -> bool:
        return solution not in NAIVE_SOLUTIONS or problem.operations < LARGE_OPERATIONS

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        inner, _, padded_bytes = _form(problem)
        for solution in self._described(inner, context.deterministic).solutions:
            if solution.kind in KINDS and self._offers(problem, solution.id):
                kind = "naive" if solution.id in NAIVE_SOLUTIONS else KINDS[solution.kind]
                yield Candidate(f"{kind} {solution.id}", padded_bytes + solution.workspace_bytes, solution.id)

    def why_no_candidate(self, problem: Problem, context: Context) -> str:
        return "it has no fast solution for this problem, channels-last and under these settings"

    def _copying(self, copy: Problem, context: Context) -> Binding:
        return Binding(self._generated, next(self._generated.candidates(copy, context)), context)

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        copy = _form(problem).copy
        return [] if copy is None else self._copying(copy, context).sources(copy)

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        assert isinstance(candidate.configuration, int)
        (inner, copy, padded_bytes), solution = _form(problem), candidate.configuration
        padded, rest = (
            workspace.part(0, padded_bytes),
            workspace.part(padded_bytes, candidate.workspace_bytes - padded_bytes),
        )

        def convolution(first: Buffer, second: Buffer, result: Buffer) -> Launch:
            described, addresses = self._described(inner, context.deterministic), [first.address, second.address]
            return described.launch(solution, addresses, result.address, rest.address, rest.nbytes)

        if copy is None:
            return convolution(*inputs, *outputs)
        copying, nothing = self._copying(copy, context), workspace.part(0, 0)
        if isinstance(problem.op, ConvBackwardData):
            return in_order([convolution(inputs[0], inputs[1], padded), copying.bind(copy, [padded], outputs, nothing)])
        return in_order([copying.bind(copy, inputs[:1], [padded], nothing), convolution(padded, inputs[1], outputs[0])])


class NaiveMiopen(Miopen):
    """The solutions that take any problem and no workspace. On a large problem they are far slower than the others."""

    last_resort, sliceable = True, False

    def suits(self, problem: Problem, context: Context) -> bool:
        return problem.operations >= LARGE_OPERATIONS

    def _offers(self, problem: Problem, solution: int) -> bool:
        return solution in NAIVE_SOLUTIONS
