"""DenseNet, with timm's names for its parameters."""

import os
from collections.abc import Sequence

from minidl import ops
from minidl.core.tensor import Tensor
from minidl.layers import AveragePooling, BatchNorm, Dense, GlobalAveragePooling, Layer, MaxPooling, ReLU
from minidl.models.backbone import Backbone, HeConvolution, with_weights
from minidl.support.arguments import integer

GROWTH = 32  # Each layer of a block adds this many channels.


class Chain(Layer):
    """Layers that are applied in order, each under its keyword's name."""

    def __init__(self, **layers: Layer) -> None:
        super().__init__()
        self._names = tuple(layers)
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, x: Tensor) -> Tensor:
        for name in self._names:
            x = getattr(self, name)(x)
        return x


class DenseLayer(Layer):
    def __init__(self) -> None:
        super().__init__()
        self.norm1, self.conv1 = BatchNorm(), HeConvolution(4 * GROWTH, 1)
        self.norm2, self.conv2 = BatchNorm(), HeConvolution(GROWTH, 3)

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.conv2(ops.relu(self.norm2(self.conv1(ops.relu(self.norm1(x))))))
        return y


class DenseBlock(Chain):
    """Layers that each see the block's input and the output of every layer before them."""

    def __init__(self, depth: int) -> None:
        super().__init__(**{f"denselayer{number + 1}": DenseLayer() for number in range(depth)})

    def forward(self, x: Tensor) -> Tensor:
        features = [x]
        for name in self._names:
            features.append(getattr(self, name)(ops.concatenate(features, 1)))
        return ops.concatenate(features, 1)


def _transition(channels: int) -> Chain:
    return Chain(norm=BatchNorm(), relu=ReLU(), conv=HeConvolution(channels, 1), pool=AveragePooling(2))


class DenseNet(Backbone):
    head_path, smallest_side = "classifier", 32

    def __init__(self, depths: Sequence[int], classes: int) -> None:
        super().__init__()
        channels = 2 * GROWTH
        features: dict[str, Layer] = {"conv0": HeConvolution(channels, 7, 2), "norm0": BatchNorm(), "relu0": ReLU()}
        features["pool0"] = MaxPooling(3, 2, padding=1)
        for number, depth in enumerate(depths, 1):
            features[f"denseblock{number}"] = DenseBlock(depth)
            channels = (channels + depth * GROWTH) // 2
            if number < len(depths):
                features[f"transition{number}"] = _transition(channels)
        self.features = Chain(**features, norm5=BatchNorm(), relu5=ReLU())
        self.global_pool, self.classifier = GlobalAveragePooling(), Dense(integer("classes", classes))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.global_pool(self.features(x)))
        return logits


def densenet121(classes: int = 1000, *, pretrained: str | os.PathLike[str] | None = None) -> DenseNet:
    """DenseNet-121, for images of about 224 pixels. `pretrained` is as for `resnet18`: "timm/densenet121.ra_in1k"."""
    return with_weights(DenseNet((6, 12, 24, 16), classes), "densenet121", pretrained)
