"""DenseNet-121 in ordinary layers. No two of its 58 inner layers have one shape, so it is a test of start-up time."""

from minidl import layers, ops

GROWTH = 32  # The channels that each layer adds.


def _norm_and_convolution(channels, kernel):
    convolution = layers.Convolution(channels, kernel, padding=kernel // 2, bias=False)
    return [layers.BatchNorm(), layers.ReLU(), convolution]


class DenseBlock(layers.Layer):
    """Layers that each see the block's input and the output of every layer before them."""

    def __init__(self, depth):
        super().__init__()
        self.stages = [
            layers.Sequential(*_norm_and_convolution(4 * GROWTH, 1), *_norm_and_convolution(GROWTH, 3))
            for _ in range(depth)
        ]

    def forward(self, x):
        features = [x]
        for stage in self.stages:
            features.append(stage(ops.concatenate(features, 1)))
        return ops.concatenate(features, 1)


def densenet121(classes=1000, depths=(6, 12, 24, 16)):
    channels = 2 * GROWTH
    stem = layers.Convolution(channels, 7, stride=2, padding=3, bias=False)
    found = [stem, layers.BatchNorm(), layers.ReLU(), layers.MaxPooling(3, 2, 1)]
    for number, depth in enumerate(depths, 1):
        found.append(DenseBlock(depth))
        channels = (channels + depth * GROWTH) // 2
        if number < len(depths):
            found += [*_norm_and_convolution(channels, 1), layers.AveragePooling(2)]
    head = [layers.BatchNorm(), layers.ReLU(), layers.GlobalAveragePooling(), layers.Flatten(), layers.Dense(classes)]
    return layers.Sequential(*found, *head)
