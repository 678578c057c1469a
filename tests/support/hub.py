"""timm's weights for the tests that need them: MINIDL_TEST_RESNET18 and MINIDL_TEST_RESNET50 name copies to use."""

import functools
import os

import huggingface_hub.errors
import pytest

_download = huggingface_hub.hf_hub_download


@functools.cache
def _file(model):
    try:
        return os.environ.get(f"MINIDL_TEST_{model.upper()}") or _download(f"timm/{model}.a1_in1k", "model.safetensors")
    except Exception:
        return None


def use_weights(model, monkeypatch):
    """Make the model's name on the hub lead to its file, or skip the test. Gives that file."""
    if (path := _file(model)) is None:
        pytest.skip(f"needs the Hugging Face hub, or MINIDL_TEST_{model.upper()}")

    def download(name, file):
        if (name, file) != (f"timm/{model}.a1_in1k", "model.safetensors"):
            raise huggingface_hub.errors.EntryNotFoundError(file)
        return path

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    return path
