"""Giving a ResNet the weights that timm publishes, from the Hugging Face hub or from a file."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from minidl.core import tensor_file
from minidl.ir.dtypes import FLOATS
from minidl.support.errors import ArgumentError, FileError, MinidlError

if TYPE_CHECKING:
    from minidl.models.resnet import ResNet

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and deviation of red, green and blue
WEIGHTS = "model.safetensors"


def with_weights(model: ResNet, source: str | os.PathLike[str] | None) -> ResNet:
    if source is None:
        return model
    path = _located(source)
    weights = {name: x for name, x in tensor_file.read(path).arrays.items() if not name.endswith("num_batches_tracked")}
    for name in (name for name, x in weights.items() if x.dtype in FLOATS and not np.isfinite(x).all()):
        raise FileError(f"{path} is damaged: {name} holds NaN or infinity. Copy or download it again.")
    model.setup((3, 224, 224))  # so that every saved shape is checked against the architecture's
    if "fc.weight" not in weights or weights["fc.weight"].shape[:1] != model.fc.weight.shape[:1]:
        weights |= {f"fc.{name}": fresh for name, fresh in model.fc.state_dict().items()}
    try:
        model.load_state_dict(weights)
    except MinidlError as error:
        raise FileError(f"{os.fspath(source)} holds the weights of another network: {error}") from None
    model.input_statistics = IMAGENET
    return model


def _located(source: object) -> Path:
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(f"pretrained is a name such as 'timm/resnet18.a1_in1k', or a file, but got {source!r:.80}.")
    on_hub = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)", source)
    if os.path.exists(source) or not on_hub:
        return Path(source, WEIGHTS) if os.path.isdir(source) else Path(source)
    from huggingface_hub import hf_hub_download

    try:
        return Path(hf_hub_download(str(source), WEIGHTS))
    except Exception as error:  # the hub's client, and the HTTP library under it, raise many kinds
        reason = str(error).strip().partition("\n")[0]
        raise FileError(
            f"cannot get {WEIGHTS} of {source} from the Hugging Face hub ({reason}). Check the name and the "
            "connection, or give the path of a copy."
        ) from error
