"""The default network for signals along one axis."""

from minidl.core.tensor import Tensor
from minidl.layers import AdaptiveAveragePooling, BatchNorm, Convolution1D, Dense, Flatten, Layer, ReLU, Sequential

WIDTHS = (32, 64, 64)
STRETCHES = 4  # The signal is averaged over this many stretches, so that it still matters when something happens.


class SignalNetwork(Layer):
    """Three convolutions that each halve the length, and a dense layer. The longer axis of a sample is its time."""

    def __init__(self, outputs: int) -> None:
        super().__init__()
        stages = [(Convolution1D(width, 7, 2, 3, bias=False), BatchNorm(), ReLU()) for width in WIDTHS]
        self.body = Sequential(*(layer for stage in stages for layer in stage))
        self.head = Sequential(AdaptiveAveragePooling(STRETCHES), Flatten(), Dense(outputs))

    def forward(self, x: Tensor) -> Tensor:
        if x.ndim == 3 and x.shape[1] > x.shape[2]:
            x = x.transpose(0, 2, 1)
        outputs: Tensor = self.head(self.body(x))
        return outputs
