"""A product of dense matrices as a 1×1 convolution, whose pixels are the rows."""

import dataclasses
from collections.abc import Sequence

from minidl.codegen.contraction import Contraction
from minidl.codegen.matrices import Gemm
from minidl.core.device import Buffer, Launch
from minidl.devices.cpu.products.tiled import reads_large_operand_once
from minidl.devices.cpu.solver import Delegating
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvForward, Geometry
from minidl.ops.products import Matmul
from minidl.tuning.solver import Candidate, Context

LARGE_PRODUCT = 2**29  # Operations. From here on, packing an operand once for all tasks gains a sixth or more.


def _direction(gemm: Gemm) -> str | None:
    """Return the direction of the 1×1 convolution that is this product, if its matrices lie as one's operands do."""
    rows, inner, columns = gemm.rows, gemm.inner, gemm.columns
    directions = {
        ((inner, 1), (1, inner)): "forward",
        ((inner, 1), (columns, 1)): "backward_data",
        ((1, rows), (columns, 1)): "backward_filter",
    }
    return None if gemm.stack or min(rows, inner, columns) == 1 else directions.get((gemm.a, gemm.b))


class MatrixProducts(Delegating):
    """Unlike in `tiled`, all threads share one packed operand, and a long inner axis is split among them."""

    ops = (Matmul, Contraction)

    def suits(self, problem: Problem, context: Context) -> bool:
        if not isinstance(problem.core.op, Matmul) or not _direction(gemm := Gemm.of(problem.core)):
            return False
        if not context.fixed_sizes and problem.operations < LARGE_PRODUCT:
            return False
        if (gemm.swapped and isinstance(problem.op, Contraction)) or reads_large_operand_once(gemm):
            return False
        related = self.related(problem)
        # A convolution's channels are in its kernel's code. With open sizes, odd ones may well be lengths.
        has_round_channels = all(spec.shape[1] % 8 == 0 for spec in (*related.core.inputs, *related.core.outputs))
        return (context.fixed_sizes or has_round_channels) and self.inner.suits(related, context)

    def related(self, problem: Problem) -> Problem:
        core, forward = problem.core, ConvForward(Geometry())
        gemm, direction = Gemm.of(core), _direction(Gemm.of(core))
        pixels, channels, outputs = {
            "forward": (gemm.rows, gemm.inner, gemm.columns),
            "backward_data": (gemm.rows, gemm.columns, gemm.inner),
            "backward_filter": (gemm.inner, gemm.columns, gemm.rows),
        }[str(direction)]
        specs = tuple(Spec.channels_last((count, channels, 1, 1), core.inputs[0].dtype) for count in (pixels, outputs))
        convolution = forward.in_direction(direction, *specs)
        if not isinstance(problem.op, Contraction):
            return convolution
        others = (_as_pixels(spec, core.outputs[0]) for spec in problem.inputs[2:])
        return Problem(dataclasses.replace(problem.op, core=convolution.op), (*convolution.inputs, *others))

    def bind(
        self,
        problem: Problem,
        context: Context,
        candidate: Candidate,
        inputs: Sequence[Buffer],
        outputs: Sequence[Buffer],
        workspace: Buffer,
    ) -> Launch:
        related = self.related(problem)
        exchanged = Gemm.of(problem.core).swapped != (related.op.direction == "backward_filter")
        operands = [inputs[exchanged], inputs[not exchanged], *inputs[2:]]
        return self.inner.bind(related, context, candidate, operands, outputs, workspace)


def _as_pixels(operand: Spec, result: Spec) -> Spec:
    """Return an operand of a product's epilogue as one of a 1×1 convolution's."""
    shape, strides = (1, 1, *operand.shape)[-2:], operand.broadcast_strides(len(result.shape))[-2:]
    return Spec.strided((*shape, 1, 1), operand.dtype, (*strides, 1, 1), operand.offset)
