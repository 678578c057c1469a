"""Ready-made networks, written with ordinary layers."""

from minidl.models.convnext import convnext_tiny
from minidl.models.densenet import densenet121
from minidl.models.efficientnet import efficientnet_b0
from minidl.models.language import LanguageModel
from minidl.models.loading import load
from minidl.models.mobilenet import mobilenet_v2
from minidl.models.resnet import resnet18, resnet18_32px, resnet50
from minidl.models.small import small_cnn
from minidl.models.u_net import unet

__all__ = [
    "LanguageModel",
    "convnext_tiny",
    "densenet121",
    "efficientnet_b0",
    "load",
    "mobilenet_v2",
    "resnet18",
    "resnet18_32px",
    "resnet50",
    "small_cnn",
    "unet",
]

# The networks for images, which are each made from a number of classes, and which the command line knows by name.
NETWORKS = tuple(name for name in __all__ if name not in ("LanguageModel", "load"))
