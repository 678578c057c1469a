"""MobileNetV2, with torchvision's names for its parameters."""

from minidl.core.tensor import Tensor
from minidl.layers import BatchNorm, Dense, Dropout, GlobalAveragePooling, Layer, ReLU6, Sequential
from minidl.models.backbone import HeConvolution
from minidl.support.arguments import integer

# Expansion, channels, blocks, and the stride of the first block.
_STAGES = ((1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1))


def _activated(channels: int, kernel_size: int, stride: int = 1, groups: int = 1) -> Sequential:
    return Sequential(HeConvolution(channels, kernel_size, stride, groups), BatchNorm(), ReLU6())


class InvertedResidual(Layer):
    def __init__(self, in_channels: int, out_channels: int, stride: int, expansion: int) -> None:
        super().__init__()
        wide = in_channels * expansion
        widen = [_activated(wide, 1)] if expansion > 1 else []
        depthwise = _activated(wide, 3, stride, groups=wide)
        self.conv = Sequential(*widen, depthwise, HeConvolution(out_channels, 1), BatchNorm())
        self.residual = (in_channels, stride) == (out_channels, 1)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv(x)
        return x + y if self.residual else y


class MobileNetV2(Layer):
    def __init__(self, classes: int) -> None:
        super().__init__()
        blocks, channels = [], 32
        for expansion, width, count, stride in _STAGES:
            for number in range(count):
                blocks.append(InvertedResidual(channels, width, 1 if number else stride, expansion))
                channels = width
        self.features = Sequential(_activated(32, 3, 2), *blocks, _activated(1280, 1))
        self.pool = GlobalAveragePooling()
        self.classifier = Sequential(Dropout(0.2), Dense(integer("classes", classes)))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.pool(self.features(x)))
        return logits


def mobilenet_v2(classes: int = 1000) -> MobileNetV2:
    """MobileNetV2 at full width, for images of about 224 pixels."""
    return MobileNetV2(classes)
