"""Ready-made networks, written with ordinary layers."""

from collections.abc import Callable

from minidl.layers import Layer
from minidl.models.mobilenet import mobilenet_v2
from minidl.models.resnet import resnet18, resnet18_32px, resnet50
from minidl.models.small import small_cnn

__all__ = ["mobilenet_v2", "resnet18", "resnet18_32px", "resnet50", "small_cnn"]

BY_NAME: dict[str, Callable[..., Layer]] = {
    make.__name__: make for make in (small_cnn, resnet18_32px, resnet18, resnet50, mobilenet_v2)
}
