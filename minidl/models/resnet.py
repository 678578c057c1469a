"""Residual networks, with timm's names for their parameters."""

import os
from collections.abc import Sequence

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.layers import BatchNorm, Dense, GlobalAveragePooling, Layer, MaxPooling, Sequential
from minidl.models.backbone import Backbone, HeConvolution, with_weights
from minidl.support.arguments import integer


def _projection(in_channels: int, out_channels: int, stride: int) -> Sequential | None:
    if (in_channels, stride) == (out_channels, 1):
        return None
    return Sequential(HeConvolution(out_channels, 1, stride), BatchNorm())


class BasicBlock(Layer):
    expansion = 1

    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = HeConvolution(width, 3, stride), BatchNorm()
        self.conv2, self.bn2 = HeConvolution(width, 3), BatchNorm()
        self.downsample = _projection(in_channels, width, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = ops.relu(self.bn1(self.conv1(x)))
        y = self.bn2(self.conv2(y))
        return ops.relu(y + (x if self.downsample is None else self.downsample(x)))


class Bottleneck(Layer):
    """The stride is the 3×3 convolution's, which makes a ResNet "v1.5"."""

    expansion = 4

    def __init__(self, in_channels: int, width: int, stride: int) -> None:
        super().__init__()
        self.conv1, self.bn1 = HeConvolution(width, 1), BatchNorm()
        self.conv2, self.bn2 = HeConvolution(width, 3, stride), BatchNorm()
        self.conv3, self.bn3 = HeConvolution(width * self.expansion, 1), BatchNorm()
        self.downsample = _projection(in_channels, width * self.expansion, stride)

    def forward(self, x: Tensor) -> Tensor:
        y = ops.relu(self.bn1(self.conv1(x)))
        y = ops.relu(self.bn2(self.conv2(y)))
        y = self.bn3(self.conv3(y))
        return ops.relu(y + (x if self.downsample is None else self.downsample(x)))


class ResNet(Backbone):
    def __init__(
        self, block: type[BasicBlock | Bottleneck], depths: Sequence[int], classes: int, small_images: bool = False
    ) -> None:
        super().__init__()
        self.conv1, self.bn1 = HeConvolution(64, 3) if small_images else HeConvolution(64, 7, 2), BatchNorm()
        self.maxpool = None if small_images else MaxPooling(3, 2, padding=1)
        stages, channels = [], 64
        for depth, width, stride in zip(depths, (64, 128, 256, 512), (1, 2, 2, 2), strict=True):
            first, channels = block(channels, width, stride), width * block.expansion
            stages.append(Sequential(first, *(block(channels, width, 1) for _ in range(depth - 1))))
        self.layer1, self.layer2, self.layer3, self.layer4 = stages
        self.global_pool = GlobalAveragePooling()
        self.fc = Dense(integer("classes", classes))

    def forward(self, x: Tensor) -> Tensor:
        x = ops.relu(self.bn1(self.conv1(x)))
        for layer in (self.maxpool, self.layer1, self.layer2, self.layer3, self.layer4, self.global_pool, self.fc):
            x = x if layer is None else layer(x)
        return x


def resnet18(classes: int = 1000, *, pretrained: str | os.PathLike[str] | None = None) -> ResNet:
    """ResNet-18, for images of about 224 pixels.

    `pretrained` is a model on the Hugging Face hub, such as "timm/resnet18.a1_in1k", or a safetensors file with timm's
    names. If that was trained for another number of classes, the head starts afresh.
    """
    return with_weights(ResNet(BasicBlock, (2, 2, 2, 2), classes), "resnet18", pretrained)


def resnet18_32px(classes: int = 10) -> ResNet:
    """ResNet-18 with a 3×3 stem and no pool after it, for images of about 32 pixels."""
    return ResNet(BasicBlock, (2, 2, 2, 2), classes, small_images=True)


def resnet50(classes: int = 1000, *, pretrained: str | os.PathLike[str] | None = None) -> ResNet:
    """ResNet-50 v1.5, for images of about 224 pixels. `pretrained` is as for `resnet18`: "timm/resnet50.a1_in1k"."""
    return with_weights(ResNet(Bottleneck, (3, 4, 6, 3), classes), "resnet50", pretrained)
