"""The two of cuDNN's engines that minidl has to know by number.

No behaviour note or numerical note sets either apart from the rest, and cuDNN does not promise its numbers.
tests/devices/cuda/test_cudnn.py fails if an engine with one of them stops behaving as is said here.
"""

from minidl.ir.operation import Problem
from minidl.ops.convolution import ConvBackwardFilter

_NAIVE_ENGINE = 0
_COARSE_ENGINE = 17


def is_naive(engine: int) -> bool:
    """Whether this is the one that needs no workspace for any convolution, and can take a thousand times as long."""
    return engine == _NAIVE_ENGINE


def is_coarse(engine: int, problem: Problem) -> bool:
    """Whether this is the one whose gradient of a filter beyond 3×3 can be 1% off in float32."""
    op = problem.op
    return engine == _COARSE_ENGINE and isinstance(op, ConvBackwardFilter) and max(op.filter_shape[2:]) > 3
