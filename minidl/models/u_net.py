"""A U-Net, which gives each pixel a class (Ronneberger, Fischer and Brox, 2015)."""

from collections.abc import Sequence

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.layers import BatchNorm, Convolution, Layer, ReLU, Sequential, TransposedConvolution
from minidl.models.backbone import HeConvolution
from minidl.support.arguments import integer, sizes


def _block(width: int) -> Sequential:
    return Sequential(HeConvolution(width, 3), BatchNorm(), ReLU(), HeConvolution(width, 3), BatchNorm(), ReLU())


class UNet(Layer):
    def __init__(self, classes: int, widths: Sequence[int]) -> None:
        super().__init__()
        self.down = [_block(width) for width in widths]
        self.enlarge = [TransposedConvolution(width, 2, stride=2) for width in widths[-2::-1]]
        self.up = [_block(width) for width in widths[-2::-1]]
        self.head = Convolution(classes, 1)

    def forward(self, x: Tensor) -> Tensor:
        (*_, height, width), multiple = x.shape, 2 ** len(self.up)
        if padded := height % multiple or width % multiple:  # Each halving must be exact, or the two paths differ.
            x = ops.pad(x, ((0, 0), (0, 0), (0, -height % multiple), (0, -width % multiple)))
        skipped = []
        for block in self.down[:-1]:
            skipped.append(block(x))
            x = ops.max_pool2d(skipped[-1], 2)
        x = self.down[-1](x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(ops.concatenate([skipped.pop(), enlarge(x)], axis=1))
        logits: Tensor = self.head(x)
        return logits[:, :, :height, :width] if padded else logits


def unet(classes: int = 2, widths: Sequence[int] = (16, 32, 64, 128)) -> UNet:
    """A U-Net, from images of any size to logits (batch, classes, height, width).

    `widths` are the channels at each scale, and each scale is half of the one before.
    """
    return UNet(integer("classes", classes), sizes("widths", widths, 1))
