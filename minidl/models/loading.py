"""Loading a published transformer by its config."""

import os
import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from minidl.ir.dtypes import INT64, Array
from minidl.layers import Dense, Layer
from minidl.models.config import Options
from minidl.models.encoders import VisionTransformer
from minidl.models.families import ARCHITECTURES, Architecture
from minidl.models.hub import CONFIG, AbsentFileError, Source, read_json, read_weights
from minidl.models.language import LanguageModel
from minidl.support.errors import ArgumentError, FileError, MinidlError

PREPROCESSING = "preprocessor_config.json"
_OLD_NAMES = {".gamma": ".weight", ".beta": ".bias"}


def load(name: str | os.PathLike[str]) -> Layer:
    """A pretrained transformer in eval mode and float32, from its name on the Hugging Face hub or from a folder.

    GPT-2 and the Llama family give a `LanguageModel`. BERT takes `(tokens, mask=None, token_types=None)`, and ViT takes
    images, normalised by its `input_statistics`. Both give the logits of their head or, with none, their last states.
    An architecture, an option or a weight that minidl does not know is an error.
    """
    if not isinstance(name, str | os.PathLike):
        raise ArgumentError(f"load takes a name such as 'openai-community/gpt2', or a folder, but got {name!r:.80}.")
    model, architecture = _described(read_json(name, CONFIG), f"the {CONFIG} of {name}")
    weights = read_weights(name)
    try:
        model.load_state_dict(_renamed(weights, architecture, isinstance(model, LanguageModel) and model.head is None))
        # Each layer took its input's width from its weights, so this checks that they fit each other.
        if isinstance(model, VisionTransformer):
            model.setup(model.input_shape)
        else:
            model.setup((1,), dtype=INT64)
    except MinidlError as error:
        raise FileError(f"the weights of {name} do not fit its {CONFIG}: {error}") from None
    if isinstance(model, VisionTransformer):
        model.input_statistics = _input_statistics(name, model)
    return model.eval()


def _described(config: Mapping[str, Any], file: str) -> tuple[Layer, Architecture]:
    """Return the unbuilt model that a config describes, and its architecture."""
    options = Options(config, file)
    names = options.get("architectures", list[str])
    if len(names) != 1 or names[0] not in ARCHITECTURES:
        raise options.unsupported("architectures", f"It has {', '.join(ARCHITECTURES)}.")
    options.require(add_cross_attention=False, is_encoder_decoder=False, tie_encoder_decoder=False, pruned_heads={})
    options.require(is_decoder=False)
    architecture = ARCHITECTURES[names[0]]
    try:
        model = architecture.model(options)
    except ArgumentError as error:
        raise FileError(f"{file} describes no model: {error}") from None
    options.refuse_the_rest()
    if isinstance(model, VisionTransformer):
        model._config = {name: config[name] for name in config if name not in ("id2label", "label2id")}
    return model, architecture


def _renamed(weights: Mapping[str, Array], architecture: Architecture, tied: bool) -> dict[str, Array]:
    """Return the published arrays under our names. A tied one may be stored under each of its own."""
    starts = {re.escape(theirs).replace(r"\#", r"(?P<block>\d+)"): ours for theirs, ours in architecture.names.items()}
    patterns = {re.compile(rf"{start}(?P<end>\.\w+)?"): ours for start, ours in starts.items()}
    renamed: dict[str, Array] = {}
    for published, x in weights.items():
        matches = (pattern.fullmatch(published.removeprefix(architecture.prefix)) for pattern in patterns)
        if (match := next(filter(None, matches), None)) is None:
            raise FileError(f"they include {published}, which this architecture does not have.")
        if (start := patterns[match.re]) is None:
            continue
        name = start.replace("#", match.groupdict().get("block", "")) + _OLD_NAMES.get(end := match["end"] or "", end)
        name = "token_embedding" if tied and name == "head.weight" else name
        for each, array in architecture.arrays(name, x).items():
            if each in renamed and not np.array_equal(renamed[each], array):
                raise FileError(f"{published} is tied to another weight, but their values differ.")
            renamed[each] = array
    return renamed


def _input_statistics(source: Source, model: VisionTransformer) -> tuple[tuple[float, ...], tuple[float, ...]] | None:
    """Return each channel's mean and deviation, if the model says how its images were prepared."""
    try:
        options = Options(read_json(source, PREPROCESSING), f"the {PREPROCESSING} of {source}")
    except AbsentFileError:
        return None
    options.require(do_rescale=True, rescale_factor=1 / 255, do_convert_rgb=True, data_format="channels_first")
    # How a picture was brought to the model's size has no bearing on the statistics.
    options.asked |= {"do_resize", "size", "resample", "default_to_square", "do_center_crop", "crop_size"}
    channels, statistics = model.input_shape[0], []
    for name, neutral in (("image_mean", 0.0), ("image_std", 1.0)):
        values = np.ravel(options.get(name, float | list[float], 0.5))
        if len(values) not in (1, channels):
            raise options.unsupported(name, f"The model has {channels} channels.")
        normalises = options.get("do_normalize", bool, True)
        statistics.append(tuple(np.broadcast_to(values if normalises else neutral, channels).tolist()))
    options.refuse_the_rest()
    return statistics[0], statistics[1]


def is_transformer(source: Source) -> bool:
    """Return whether a source has the config of a transformer. The configs of timm's networks list no architectures."""
    try:
        return "architectures" in read_json(source, CONFIG)
    except FileError:
        return False


def pretrained_vit(source: Source, classes: int) -> Layer:
    """Return a published ViT, ready to be fine-tuned. A head for another number of classes starts afresh."""
    model = load(source)
    if not isinstance(model, VisionTransformer):
        raise ArgumentError(f"{source} is no model of images. Give a ViT, such as google/vit-base-patch16-224.")
    if model.input_statistics is None:
        raise FileError(f"{source} has no {PREPROCESSING}, which says how its images are prepared. Add it.")
    return _with_head(model, classes).train()


def vit_like(config: Mapping[str, Any], classes: int) -> Layer:
    """Return an untrained ViT, for the weights of a run that kept this config."""
    model, _ = _described(config, "this run's config")
    if not isinstance(model, VisionTransformer):
        raise FileError("this run is damaged: its config describes no ViT.")
    return _with_head(model, classes)


def _with_head(model: VisionTransformer, classes: int) -> Layer:
    if model.fc is None or model.fc.out_features != classes:
        model.fc = Dense(classes)
    return model
