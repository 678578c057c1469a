"""ConvNeXt, with timm's names for its parameters."""

import os
from collections.abc import Sequence

from minidl import ops
from minidl.core.tensor import Tensor, Variable
from minidl.ir.spec import Shape
from minidl.layers import Convolution, Dense, GlobalAveragePooling, Layer, LayerNorm, Sequential, init
from minidl.layers.init import Initialiser
from minidl.models.backbone import Backbone, with_weights
from minidl.support.arguments import integer

EPS = 1e-6
FIRST_GAIN = 1e-6  # Each block starts as nearly the identity.


class _SmallWeights(Layer):
    """A layer whose weight starts with a deviation of 0.02, and whose bias starts at zero."""

    def parameter(self, shape: int | Sequence[int], initialiser: Initialiser, *, trainable: bool = True) -> Variable:
        is_bias = isinstance(shape, int) or len(shape) == 1
        return super().parameter(shape, init.zeros if is_bias else init.normal(std=0.02), trainable=trainable)


class SmallConvolution(Convolution, _SmallWeights):
    pass


class SmallDense(Dense, _SmallWeights):
    pass


class ChannelNorm(LayerNorm):
    """A layer norm over the channels of each pixel of (batch, channels, height, width)."""

    def __init__(self, channels: int) -> None:
        super().__init__(channels, EPS)

    def forward(self, x: Tensor) -> Tensor:
        return super().forward(x.transpose(0, 2, 3, 1)).transpose(0, 3, 1, 2)


class Block(Layer):
    """A 7×7 depthwise convolution and then an MLP on each pixel, scaled by `gamma` and added to the input."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv_dw = SmallConvolution(channels, 7, padding=3, groups=channels)
        self.norm = LayerNorm(eps=EPS)
        self.mlp = {"fc1": SmallDense(4 * channels), "fc2": SmallDense(channels)}

    def build(self, input_shape: Shape) -> None:
        self.gamma = self.parameter(self.conv_dw.out_channels, init.constant(FIRST_GAIN))

    def _shapes_for(self, saved: object) -> tuple[Shape, ...]:
        return ((),)

    def forward(self, x: Tensor) -> Tensor:
        pixels = self.norm(self.conv_dw(x).transpose(0, 2, 3, 1))
        pixels = self.mlp["fc2"](ops.gelu(self.mlp["fc1"](pixels)))
        y: Tensor = x + (pixels * self.gamma).astype(x.dtype).transpose(0, 3, 1, 2)
        return y


class Stage(Layer):
    def __init__(self, in_channels: int, channels: int, depth: int) -> None:
        super().__init__()
        halves = in_channels != channels
        self.downsample = Sequential(ChannelNorm(in_channels), SmallConvolution(channels, 2, 2)) if halves else None
        self.blocks = Sequential(*(Block(channels) for _ in range(depth)))

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.blocks(x if self.downsample is None else self.downsample(x))
        return y


class Head(Layer):
    def __init__(self, classes: int) -> None:
        super().__init__()
        self.global_pool, self.norm = GlobalAveragePooling(), LayerNorm(eps=EPS)
        self.fc = SmallDense(integer("classes", classes))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.fc(self.norm(self.global_pool(x)))
        return logits


class ConvNeXt(Backbone):
    head_path, smallest_side = "head.fc", 32

    def __init__(self, widths: Sequence[int], depths: Sequence[int], classes: int) -> None:
        super().__init__()
        self.stem = Sequential(SmallConvolution(widths[0], 4, 4), ChannelNorm(widths[0]))
        self.stages = Sequential(*map(Stage, (widths[0], *widths), widths, depths))
        self.head = Head(classes)

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.head(self.stages(self.stem(x)))
        return logits


def convnext_tiny(classes: int = 1000, *, pretrained: str | os.PathLike[str] | None = None) -> ConvNeXt:
    """ConvNeXt-T, for images of about 224 pixels. `pretrained` is as for `resnet18`: "timm/convnext_tiny.fb_in1k"."""
    return with_weights(ConvNeXt((96, 192, 384, 768), (3, 3, 9, 3), classes), "convnext_tiny", pretrained)
