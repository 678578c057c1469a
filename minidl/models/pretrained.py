"""Reading the files of a published model, from the Hugging Face hub or from a folder."""

from __future__ import annotations

import os
import re
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from minidl.core import tensor_file
from minidl.ir.dtypes import FLOATS, Array
from minidl.models.parts import Backbone
from minidl.support.errors import ArgumentError, FileError, MinidlError

IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)  # the mean and deviation of red, green and blue
CONFIG, WEIGHTS = "config.json", "model.safetensors"
INDEX = "model.safetensors.index.json"

Source = str | os.PathLike[str]
_Model = TypeVar("_Model", bound=Backbone)


class AbsentFileError(FileError):
    """A model has no file of this name."""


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


def finite_arrays(path: Path) -> dict[str, Array]:
    """Return the arrays of a safetensors file, or raise if one holds NaN or infinity."""
    arrays = dict(tensor_file.read(path).arrays)
    for name, x in arrays.items():
        if x.dtype in FLOATS and not np.isfinite(x).all():
            raise FileError(f"{path} is damaged: {name} holds NaN or infinity. Copy or download it again.")
    return arrays


def is_on_hub(source: Source) -> bool:
    is_name = isinstance(source, str) and re.fullmatch(r"\w[\w.-]*/[\w.-]+(?<!\.safetensors)", source)
    return bool(is_name) and not os.path.exists(source)


def located(source: Source, file: str) -> Path:
    """Return the path of a model's file, which lies in a folder or is downloaded from the hub."""
    if not is_on_hub(source):
        if not Path(source, file).is_file():
            raise AbsentFileError(f"there is no {Path(source, file)}. Give a model's folder, or its name on the hub.")
        return Path(source, file)
    from huggingface_hub import hf_hub_download
    from huggingface_hub.errors import EntryNotFoundError

    try:
        return Path(hf_hub_download(str(source), file))
    except Exception as error:  # The hub's client, and the HTTP library under it, raise many kinds.
        reason = str(error).strip().partition("\n")[0]
        raise (AbsentFileError if isinstance(error, EntryNotFoundError) else FileError)(
            f"cannot get {file} of {source} from the Hugging Face hub ({reason}). Check the name and the "
            "connection, or give the path of a copy."
        ) from error


def read_json(source: Source, file: str) -> dict[str, Any]:
    """Return the object in one of a model's JSON files."""
    path = located(source, file)
    try:
        return msgspec.json.decode(path.read_bytes(), type=dict[str, Any])
    except (OSError, ValueError) as error:
        raise FileError(f"cannot read {path}: {error}. Copy or download it again.") from None


def read_weights(source: Source) -> dict[str, Array]:
    """Return a model's arrays, from its one file or from the shards that its index lists."""
    try:
        return finite_arrays(located(source, WEIGHTS))
    except AbsentFileError as absent:
        try:
            shards = read_json(source, INDEX).get("weight_map")
        except FileError:
            raise FileError(f"{absent} Weights are read only from safetensors files, never from pickles.") from None
    if not isinstance(shards, dict) or not all(isinstance(x, str) and x == Path(x).name for x in shards.values()):
        raise FileError(f"the {INDEX} of {source} is damaged: its weight_map should name files that lie beside it.")
    arrays: dict[str, Array] = {}
    for shard in sorted(set(shards.values())):
        part = finite_arrays(located(source, shard))
        if strays := [name for name in part if shards.get(name) != shard]:
            raise FileError(f"{shard} of {source} holds {strays[0]}, but its index does not say so. Copy them again.")
        arrays |= part
    return arrays
