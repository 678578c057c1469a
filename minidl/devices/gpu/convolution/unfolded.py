"""The exact gradient of a large filter with few outputs, as one matrix product.

The output's gradient is unfolded: each cell of the input gets the values that its taps reached. Without tensor cores a
library's product runs nearer to the GPU's peak than its convolutions do.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from minidl.core.device import Buffer, Launch, in_order
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Unslice
from minidl.devices.gpu.convolution.non_finite import repair, repair_source
from minidl.devices.gpu.kernel_cache import Runner
from minidl.devices.gpu.nests.solver import Generated
from minidl.devices.gpu.solver import KernelSolver, size_refusal
from minidl.ir.layout import row_major
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvBackwardFilter
from minidl.ops.products import Matmul
from minidl.support.sizes import aligned
from minidl.tuning.solver import Binding, Candidate, Context, Solver

FEWEST_TAPS = 10  # Winograd's algorithm serves 3×3.
INNER_CANDIDATES = 4


class _Steps(NamedTuple):
    padding: Problem
    unfolding: Problem
    product: Problem

    @property
    def starts(self) -> tuple[int, int]:
        """Where the unfolded gradient and the product's own part lie in the workspace, after the padded gradient."""
        first = aligned(self.padding.outputs[0].nbytes)
        return first, first + aligned(self.unfolding.outputs[0].nbytes)


def _steps(problem: Problem) -> _Steps:
    op, (x, dy) = problem
    assert isinstance(op, ConvBackwardFilter)
    (batch, channels, *size), (outputs, _, *kernel), geometry = x.shape, op.filter_shape, op.geometry
    reaches = [(taps - 1) * gap for taps, gap in zip(kernel, geometry.dilation, strict=True)]
    axes = zip(reaches, geometry.before, dy.shape[2:], strict=True)
    ranges = (range(batch), range(outputs), *(range(reach - pad, reach - pad + n) for reach, pad, n in axes))
    padding = Problem(Unslice(ranges, (batch, outputs, *map(sum, zip(size, reaches, strict=True)))), (dy,))
    by_sample, by_channel, *by_cell = padding.outputs[0].strides
    by_tap = [-step * gap for step, gap in zip(by_cell, geometry.dilation, strict=True)]
    shape, last = (batch, *size, outputs, *kernel), sum(map(math.prod, zip(reaches, by_cell, strict=True)))
    windows = Spec.strided(shape, x.dtype, (by_sample, *by_cell, by_channel, *by_tap), last)
    unfolding = Problem(Elementwise.copying(x.dtype, x.dtype, row_major(len(shape))), (windows,))
    cells = x.size // channels
    factors = Spec((cells, windows.size // cells), x.dtype).transposed((1, 0)), Spec((cells, channels), x.dtype)
    return _Steps(padding, unfolding, Problem(Matmul(), factors))


class Unfolded(KernelSolver):
    """Has the solver `products` multiply. It comes after the library's convolutions, so only a search chooses it."""

    ops = (ConvBackwardFilter,)
    sliceable = False

    def __init__(self, runner: Runner, products: Solver) -> None:
        super().__init__(runner)
        self.products, self.generated = products, Generated(runner)

    def suits(self, problem: Problem, context: Context) -> bool:
        op, (x, _) = problem
        assert isinstance(op, ConvBackwardFilter)
        (outputs, channels, *kernel), (stride, padding, dilation, groups) = op.filter_shape, op.geometry
        is_plain = groups == max(stride) == 1 and outputs < channels and math.prod(kernel) >= FEWEST_TAPS
        axes = zip(padding, kernel, dilation, strict=True)
        is_padded_within_reach = all(max(pads) <= (taps - 1) * gap for pads, taps, gap in axes)
        return is_plain and is_padded_within_reach and x.size > 0 and context.is_exact(x.dtype)

    def refusal(self, problem: Problem, context: Context) -> str | None:
        return size_refusal(problem) or size_refusal(_steps(problem).unfolding)

    def candidates(self, problem: Problem, context: Context) -> Iterator[Candidate]:
        steps = _steps(problem)
        for inner in itertools.islice(self.products.candidates(steps.product, context), INNER_CANDIDATES):
            yield Candidate(f"unfolded, {inner.algorithm}", steps.starts[1] + inner.workspace_bytes, inner)

    def _bindings(self, steps: _Steps, context: Context, candidate: Candidate) -> list[Binding]:
        assert isinstance(candidate.configuration, Candidate)
        copies = [
            Binding(self.generated, next(self.generated.candidates(each, context)), context) for each in steps[:2]
        ]
        return [*copies, Binding(self.products, candidate.configuration, context)]

    def sources(self, problem: Problem, context: Context, candidate: Candidate) -> list[str]:
        steps = _steps(problem)
        pairs = zip(steps, self._bindings(steps, context, candidate), strict=True)
        return [repair_source(problem), *(source for step, binding in pairs for source in binding.sources(step))]

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        steps, (x, dy) = _steps(problem), inputs
        edges = itertools.pairwise((0, *steps.starts, candidate.workspace_bytes))
        padded, unfolded, rest = (workspace.part(start, end - start) for start, end in edges)
        pad, unfold, multiply = self._bindings(steps, context, candidate)
        launches = [
            pad.bind(steps.padding, [dy], [padded], rest),
            unfold.bind(steps.unfolding, [padded], [unfolded], rest),
            multiply.bind(steps.product, [unfolded, x], outputs, rest),
        ]
        # An infinite input also meets the padding's zeros, at taps whose windows never held it.
        return in_order([*launches, repair(self.runner, problem, inputs, outputs[0])])
