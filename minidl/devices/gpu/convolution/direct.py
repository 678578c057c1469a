"""The convolutions on which a plain nest beats cuDNN, on an H200 by up to 25 times."""

import math

from minidl.devices.gpu.nests.solver import SMALL_PRODUCT, Generated
from minidl.ir.operation import Problem
from minidl.ops.convolution import ConvBackwardFilter, Convolve
from minidl.tuning.planar import planar
from minidl.tuning.solver import Context

WIDEST_GROUP = 4  # Its inputs and its outputs.
LARGEST_FILTER = 2**14  # Elements. cuDNN's time hardly grows with them until they fill the GPU.


class DirectConvolutions(Generated):
    """Goes before cuDNN for tiny groups, as a depth multiplier makes, and for the exact gradient of a small 3-D filter.

    For that gradient, cuDNN does not share the pixels among blocks.
    """

    ops = (Convolve,)
    last_resort = False

    def suits(self, problem: Problem, context: Context) -> bool:
        op, inputs = planar(problem)
        assert isinstance(op, Convolve)
        if problem.operations <= 2 * SMALL_PRODUCT:
            return False
        w, groups, is_exact = op.shapes(*inputs)[1], op.geometry.groups, context.is_exact(inputs[0].dtype)
        group = w[1], w[0] // groups
        if groups > 1 and max(group) <= WIDEST_GROUP:
            return is_exact or min(group) == 1  # On tensor cores, cuDNN is level or faster for the others.
        is_small_gradient = isinstance(op, ConvBackwardFilter) and math.prod(w) <= LARGEST_FILTER
        return is_small_gradient and is_exact and op.geometry.rank == 3
