"""What the networks for images have in common: their head, their first weights, and loading timm's."""

import math
import operator
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from minidl.core.tensor import Variable
from minidl.ir.dtypes import Array
from minidl.ir.spec import Shape
from minidl.layers import Convolution, Layer
from minidl.layers.init import Initialiser, normal_in_blocks
from minidl.models.hub import CONFIG, AbsentFileError, Source, finite_arrays, is_on_hub, read_json, read_weights
from minidl.support.errors import ArgumentError, FileError, MinidlError

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and deviation of red, green and blue
_Model = TypeVar("_Model", bound="Backbone")


class Backbone(Layer):
    """A network for images that can take published weights."""

    head_path = "fc"  # This child makes the logits, and starts afresh for another number of classes.
    smallest_side = 1  # Its strides leave nothing of a smaller image.
    # With pretrained weights, each channel's mean and deviation: it then takes (image - mean) / std, images in [0, 1].
    input_statistics: tuple[tuple[float, ...], tuple[float, ...]] | None = None


def head_of(model: Layer) -> Layer | None:
    """Return the layer that makes a model's logits: the one at its `head_path`, or else its `fc`."""
    try:
        head = operator.attrgetter(getattr(model, "head_path", "fc"))(model)
    except AttributeError:
        return None
    return head if isinstance(head, Layer) else None


def he_normal(shape: Shape, generator: np.random.Generator) -> Array:
    """A filter of variance 2 / fan-out, which keeps the size of gradients through a ReLU."""
    return normal_in_blocks(shape, generator, math.sqrt(2 / (shape[0] * math.prod(shape[2:]))))


class HeConvolution(Convolution):
    """A convolution for a batch norm to follow: without a bias, padded by half its kernel, and started as He's."""

    def __init__(self, out_channels: int, kernel_size: int, stride: int = 1, groups: int = 1) -> None:
        super().__init__(out_channels, kernel_size, stride, kernel_size // 2, groups=groups, bias=False)

    def parameter(self, shape: int | Sequence[int], initialiser: Initialiser, *, trainable: bool = True) -> Variable:
        return super().parameter(shape, he_normal, trainable=trainable)


class _Inputs(msgspec.Struct):
    mean: tuple[float, float, float] = IMAGENET[0]
    std: tuple[float, float, float] = IMAGENET[1]


class TimmConfig(msgspec.Struct):
    """What minidl reads of the config that timm publishes beside its weights."""

    architecture: str | None = None
    pretrained_cfg: _Inputs = msgspec.field(default_factory=_Inputs)
    model_args: dict[str, Any] = {}


def timm_config(source: Source) -> TimmConfig:
    """Return a source's config. Weights without one are taken to be for ImageNet's statistics."""
    try:
        return msgspec.convert(read_json(source, CONFIG), TimmConfig)
    except AbsentFileError:
        return TimmConfig()
    except msgspec.ValidationError as error:
        raise FileError(f"the {CONFIG} of {source} is not one of timm's for RGB images: {error}.") from None


def with_weights(model: _Model, architecture: str, source: Source | None) -> _Model:
    """Return the model with timm's weights, if there is a source. Its head keeps its own if theirs do not fit it."""
    if source is None:
        return model
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"pretrained is a name such as 'timm/resnet18.a1_in1k', or a file, but got {source!r:.80}.")
    weights = read_weights(source) if is_on_hub(source) or os.path.isdir(source) else finite_arrays(Path(source))
    # Some variants have the same weights but other padding or activations, so only the config tells them apart.
    config = timm_config(source)
    if config.architecture not in (None, architecture) or config.model_args:
        variant = f"{config.architecture} with {config.model_args}" if config.model_args else config.architecture
        raise FileError(f"{os.fspath(source)} holds the weights of another network: {variant}, not {architecture}.")
    model.setup((3, 224, 224))  # so that every saved shape is checked against the architecture's
    head = model.head_path
    fresh = {name: x.numpy() for name, x in model._named_variables() if name.startswith(f"{head}.")}
    saved = weights.get(f"{head}.weight")
    if saved is None or saved.shape[:1] != fresh[f"{head}.weight"].shape[:1]:
        weights |= fresh
    try:
        model.load_state_dict(weights)
    except MinidlError as error:
        raise FileError(f"{os.fspath(source)} holds the weights of another network: {error}") from None
    model.input_statistics = config.pretrained_cfg.mean, config.pretrained_cfg.std
    return model
