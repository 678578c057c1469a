"""A network of a user's own, made of what no ready-made model has.

It has SiLU, squeeze-and-excite gates, concatenations, and 40 and 72 channels, and is run on images of odd size.
"""

from minidl import ops
from minidl.layers import BatchNorm, Convolution, Dense, GlobalAveragePooling, Layer, Sequential


class Unit(Layer):
    def __init__(self, width, kernel_size, stride=1):
        super().__init__()
        self.conv = Convolution(width, kernel_size, stride, kernel_size // 2, bias=False)
        self.norm = BatchNorm()

    def forward(self, x):
        return ops.silu(self.norm(self.conv(x)))


class GatedBlock(Layer):
    def __init__(self, width):
        super().__init__()
        self.branch = Unit(width, 3)
        self.squeeze, self.excite = Dense(width // 4), Dense(width)
        self.merge = Unit(width, 1)

    def forward(self, x):
        y = self.branch(x)
        gate = ops.sigmoid(self.excite(ops.silu(self.squeeze(y.mean((2, 3))))))
        return self.merge(ops.concatenate([x, y * gate[:, :, None, None]], axis=1))


def custom(classes):
    stages = [layer for width in (40, 72, 72) for layer in (Unit(width, 3, 2), GatedBlock(width))]
    return Sequential(*stages, GlobalAveragePooling(), Dense(classes))
