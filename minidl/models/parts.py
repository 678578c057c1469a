"""What the deep networks have in common."""

import math
import operator
from collections.abc import Sequence

import numpy as np

from minidl.core.tensor import Variable
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.layers import Convolution, Layer
from minidl.layers.init import Initialiser, standard_normal


class Backbone(Layer):
    """A network for images that can take published weights."""

    head_path = "fc"  # This child makes the logits, and starts afresh for another number of classes.
    smallest_side = 1  # Its strides leave nothing of a smaller image.
    # With pretrained weights, each channel's mean and deviation: it then takes (image - mean) / std, images in [0, 1].
    input_statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None


def head_of(model: Layer) -> Layer | None:
    """Return the layer that makes a model's logits: the one at its `head_path`, or else its `fc`."""
    try:
        head = operator.attrgetter(getattr(model, "head_path", "fc"))(model)
    except AttributeError:
        return None
    return head if isinstance(head, Layer) else None


def he_normal(shape: Shape, generator: np.random.Generator) -> Array:
    """A filter of variance 2 / fan-out, which keeps the size of gradients through a ReLU."""
    values = standard_normal(shape, generator)
    values *= math.sqrt(2 / (shape[0] * math.prod(shape[2:])))
    return values


class HeConvolution(Convolution):
    """A convolution for a batch norm to follow: without a bias, padded by half its kernel, and started as He's."""

    def __init__(self, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1) -> None:
        super().__init__(out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)

    def parameter(self, shape: int | Sequence[int], initialiser: Initialiser, *, trainable: bool = True) -> Variable:
        return super().parameter(shape, he_normal, trainable=trainable)
