"""What the deep networks have in common."""

import math
from collections.abc import Sequence

import numpy as np

from minidl.core.tensor import Variable
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.layers import Convolution
from minidl.layers.init import Initialiser


def he_normal(shape: Shape, generator: np.random.Generator) -> Array:
    """A filter of variance 2 / fan-out, which keeps the size of gradients through a ReLU."""
    return generator.standard_normal(shape, np.float32) * math.sqrt(2 / (shape[0] * math.prod(shape[2:])))


class HeConvolution(Convolution):
    """A convolution for a batch norm to follow: without a bias, padded by half its kernel, and started as He's."""

    def __init__(self, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1) -> None:
        super().__init__(out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)

    def parameter(self, shape: int | Sequence[int], initialiser: Initialiser, *, trainable: bool = True) -> Variable:
        return super().parameter(shape, he_normal, trainable=trainable)
