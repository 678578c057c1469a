"""Giving a network the weights that timm publishes, from the Hugging Face hub or from a file."""

from __future__ import annotations

import os
import re
from pathlib import Path

import numpy as np

from minidl.core import tensor_file
from minidl.ir.dtypes import FLOATS
from minidl.layers import Layer
from minidl.support.errors import ArgumentError, FileError, MinidlError

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and deviation of red, green and blue
WEIGHTS = "model.safetensors"


def load_weights(model: Layer, source: str | os.PathLike[str], head: str) -> None:
    """Load published weights. The child named `head` keeps its own if theirs are for another number of classes."""
    path = _located(source)
    weights = {name: x for name, x in tensor_file.read(path).arrays.items() if not name.endswith("num_batches_tracked")}
    for name in (name for name, x in weights.items() if x.dtype in FLOATS and not np.isfinite(x).all()):
        raise FileError(f"{path} is damaged: {name} holds NaN or infinity. Copy or download it again.")
    model.setup((3, 224, 224))  # so that every saved shape is checked against the architecture's
    fresh = {f"{head}.{name}": x for name, x in getattr(model, head).state_dict().items()}
    saved = weights.get(f"{head}.weight")
    if saved is None or saved.shape[:1] != fresh[f"{head}.weight"].shape[:1]:
        weights |= fresh
    try:
        model.load_state_dict(weights)
    except MinidlError as error:
        raise FileError(f"{os.fspath(source)} holds the weights of another network: {error}") from None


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
