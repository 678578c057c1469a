"""From the name of a model to a Layer: one of minidl's, a class in a Python file, or an ONNX file."""

import inspect
import os
import runpy
import sys
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

from minidl import models
from minidl.layers import Dense, Flatten, Layer, ReLU, Sequential
from minidl.models.loading import pretrained_vit, vit_like
from minidl.support.errors import ArgumentError, FileError, MinidlError
from minidl.training.networks.signal_cnn import SignalNetwork
from minidl.training.networks.tabular import TableNetwork

PRETRAINED = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "convnext_tiny": "timm/convnext_tiny.fb_in1k",
    "densenet121": "timm/densenet121.ra_in1k",
    "efficientnet_b0": "timm/efficientnet_b0.ra_in1k",
}
VIT = "vit"  # Its sizes come from the config of its pretrained weights.
IN_PYTHON = "a Layer made in Python"


def _dense(classes: int) -> Sequential:
    return Sequential(Flatten(), Dense(128), ReLU(), Dense(128), ReLU(), Dense(classes))


_MAKERS: dict[str, Callable[..., Layer]] = {name: getattr(models, name) for name in models.NETWORKS}
_MAKERS |= {"dense": _dense, "signal_cnn": SignalNetwork, "tabular": TableNetwork}
NAMES = tuple(_MAKERS)


def name_of(model: Any) -> str | None:
    """Return the name that a run records, by which the model can be found again from any folder."""
    if model is None or isinstance(model, Layer):
        return None if model is None else IN_PYTHON
    name = os.fspath(model) if isinstance(model, str | os.PathLike) else ""
    if name in NAMES:
        return name
    if name.lower().endswith(".onnx") or name.rpartition(":")[0].endswith(".py"):
        return os.path.abspath(name)
    if hasattr(model, "shape"):
        raise ArgumentError("the second argument is the model, but got an array. Give labels as fit((inputs, labels)).")
    raise ArgumentError(f"a model is one of {', '.join(NAMES)}, file.py:Class or file.onnx, but got {model!r:.80}.")


def make(
    recorded: str, given: Any, classes: int, pretrained: str | bool = False, config: dict[str, Any] | None = None
) -> Layer:
    """Return the model that the user has `given` or, failing that, the `recorded` one, unless that would run code."""
    name = name_of(given) or recorded
    if name == VIT:
        return pretrained_vit(str(pretrained), classes) if pretrained else vit_like(config or {}, classes)
    if pretrained:
        if name not in PRETRAINED:
            raise ArgumentError(f"pretrained weights are for {', '.join(PRETRAINED)}, but the model is {name}.")
        return _MAKERS[name](classes, pretrained=PRETRAINED[name] if pretrained is True else pretrained)
    if isinstance(given, Layer):
        return given
    if name in NAMES:
        return _MAKERS[name](classes)
    if name.lower().endswith(".onnx"):
        from minidl.onnx import load

        return load(name)
    if given is None:
        raise ArgumentError(
            f"this run's model is {name!r}, and opening a run never runs code that you did not name. "
            "Name it with --model file.py:Class or, in Python, pass model=."
        )
    file, _, maker = name.rpartition(":")
    return _from_code(file, maker, classes)


def _from_code(file: str, name: str, classes: int) -> Layer:
    """Return the model that a class or function in a user's file makes."""
    if not Path(file).is_file():
        raise FileError(f"there is no file {file}. Give the model as file.py:Class.")
    sys.path.append(str(Path(file).parent))  # The file may import the modules beside it.
    try:
        if not callable(maker := runpy.run_path(file).get(name)):
            raise ArgumentError(f"{file} has no class or function called {name!r}. Give the model as file.py:Class.")
        parameters = inspect.signature(maker).parameters.values()
        named = [p.name for p in parameters if p.name.endswith("classes")]
        required = [p.name for p in parameters if p.default is p.empty and p.kind is p.POSITIONAL_OR_KEYWORD]
        model = maker(**dict.fromkeys((named or required)[:1], classes))
    except MinidlError:
        raise
    except Exception as error:
        lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
        place = f"{file}, line {lines[-1]}," if lines else file
        raise FileError(f"{place} raised {type(error).__name__}: {error}. Correct the model's code.") from error
    finally:
        sys.path.remove(str(Path(file).parent))
    if not isinstance(model, Layer):
        raise ArgumentError(f"{name} in {file} should give a minidl Layer, but gave {type(model).__name__}.")
    return model
