"""What the deep networks have in common."""

import math
from collections.abc import Sequence

import numpy as np

from minidl.core.spec import Array, Shape
from minidl.core.tensor import Variable
from minidl.layers import Convolution
from minidl.layers.init import Initialiser


def _he_filter(shape: Shape, generator: np.random.Generator) -> Array:
    """A filter of variance 2 / fan-out, which keeps the size of gradients through a ReLU.

    It is uniform, as normal values take three times as long to draw: half a second for ResNet-50.
    """
    bound, values = math.sqrt(6 / (shape[0] * math.prod(shape[2:]))), generator.random(shape, np.float32)
    values *= 2 * bound
    values -= bound
    return values


class HeConvolution(Convolution):
    """A convolution for a batch norm to follow: without a bias, padded by half its kernel, and started as He's."""

    def __init__(self, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1) -> None:
        super().__init__(out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)

    def parameter(self, shape: int | Sequence[int], initialiser: Initialiser, *, trainable: bool = True) -> Variable:
        return super().parameter(shape, _he_filter, trainable=trainable)
