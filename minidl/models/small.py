"""A small convolutional network for images of a few dozen pixels."""

from minidl.layers import BatchNorm, CudnnConvolution, Dense, Flatten, MaxPooling, ReLU, Sequential
from minidl.support.arguments import integer


def small_cnn(classes: int = 10) -> Sequential:
    """Twice a 3×3 convolution, batch norm, ReLU and 2×2 max pooling, with 32 and 64 channels; then a dense layer."""
    return Sequential(
        *(CudnnConvolution(32, 3, padding=1, bias=False), BatchNorm(), ReLU(), MaxPooling(2)),
        *(CudnnConvolution(64, 3, padding=1, bias=False), BatchNorm(), ReLU(), MaxPooling(2)),
        *(Flatten(), Dense(integer("classes", classes))),
    )
