"""EfficientNet, with timm's names for its parameters."""

import os

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.layers import BatchNorm, Convolution, Dense, GlobalAveragePooling, Layer, Sequential
from minidl.models.backbone import Backbone, HeConvolution, with_weights
from minidl.support.arguments import integer

EXPANSION = 6
# The stages after the first: channels, blocks, the depthwise kernel's size, and the stride of the first block.
_STAGES = ((24, 2, 3, 2), (40, 2, 5, 2), (80, 3, 3, 2), (112, 3, 5, 1), (192, 4, 5, 2), (320, 1, 3, 1))


class SqueezeExcite(Layer):
    """Scales each channel by a gate, which is computed from the means of all channels."""

    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.conv_reduce, self.conv_expand = Convolution(hidden, 1), Convolution(channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        means = x.mean((2, 3), keepdims=True).astype(x.dtype)
        return x * ops.sigmoid(self.conv_expand(ops.silu(self.conv_reduce(means))))


class Separable(Layer):
    """The first block, which does not widen its input."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.conv_dw, self.bn1 = HeConvolution(in_channels, 3, groups=in_channels), BatchNorm()
        self.se = SqueezeExcite(in_channels, in_channels // 4)
        self.conv_pw, self.bn2 = HeConvolution(out_channels, 1), BatchNorm()

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.bn2(self.conv_pw(self.se(ops.silu(self.bn1(self.conv_dw(x))))))
        return y


class InvertedResidual(Layer):
    def __init__(self, in_channels: int, out_channels: int, kernel_size: int, stride: int) -> None:
        super().__init__()
        wide = in_channels * EXPANSION
        self.conv_pw, self.bn1 = HeConvolution(wide, 1), BatchNorm()
        self.conv_dw, self.bn2 = HeConvolution(wide, kernel_size, stride, groups=wide), BatchNorm()
        self.se = SqueezeExcite(wide, in_channels // 4)
        self.conv_pwl, self.bn3 = HeConvolution(out_channels, 1), BatchNorm()
        self.residual = (in_channels, stride) == (out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        wide = ops.silu(self.bn1(self.conv_pw(x)))
        wide = self.se(ops.silu(self.bn2(self.conv_dw(wide))))
        y: Tensor = self.bn3(self.conv_pwl(wide))
        return x + y if self.residual else y


class EfficientNet(Backbone):
    head_path = "classifier"

    def __init__(self, classes: int) -> None:
        super().__init__()
        self.conv_stem, self.bn1 = HeConvolution(32, 3, 2), BatchNorm()
        stages, channels = [Sequential(Separable(32, 16))], 16
        for width, count, kernel_size, stride in _STAGES:
            first, channels = InvertedResidual(channels, width, kernel_size, stride), width
            stages.append(Sequential(first, *(InvertedResidual(width, width, kernel_size, 1) for _ in range(1, count))))
        self.blocks = Sequential(*stages)
        self.conv_head, self.bn2 = HeConvolution(1280, 1), BatchNorm()
        self.global_pool, self.classifier = GlobalAveragePooling(), Dense(integer("classes", classes))

    def forward(self, x: Tensor) -> Tensor:
        x = self.blocks(ops.silu(self.bn1(self.conv_stem(x))))
        logits: Tensor = self.classifier(self.global_pool(ops.silu(self.bn2(self.conv_head(x)))))
        return logits


def efficientnet_b0(classes: int = 1000, *, pretrained: str | os.PathLike[str] | None = None) -> EfficientNet:
    """EfficientNet-B0, for about 224 pixels. `pretrained` is as for `resnet18`: "timm/efficientnet_b0.ra_in1k"."""
    return with_weights(EfficientNet(classes), "efficientnet_b0", pretrained)
