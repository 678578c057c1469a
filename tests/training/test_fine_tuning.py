import numpy as np
import pytest

import minidl as md
from minidl import training
from minidl.training import run_folder
from minidl.training.checkpointer import Checkpointer
from minidl.training.preparations import Images, image_defaults
from minidl.training.recipe import Recipe
from tests.data.files import write_pictures

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def fit(data, *model, out="run", **options):
    return training.fit(data, *model, **{"out": out, "device": "reference", "verbose": False} | options)


class Pretrained(md.layers.Layer):
    input_statistics = (0.5,) * 3, (0.25,) * 3

    def __init__(self):
        super().__init__()
        md.seed(0)
        self.conv, self.norm, self.fc = md.layers.Convolution(4, 3), md.layers.BatchNorm(), md.layers.Dense(3)
        self.setup((3, 8, 12))

    def forward(self, x):
        return self.fc(md.ops.relu(self.norm(self.conv(x))).reshape(len(x), -1))


def changes(folder, model, **options):
    before = model.state_dict()
    after = fit(folder, model, image_size=(8, 12), **options).model.state_dict()
    return {name: np.abs(after[name] - before[name]).max() for name in before}


def test_fine_tuning_trains_the_head_first_and_then_the_body_gently(tmp_path):
    folder = write_pictures(tmp_path / "pictures")
    first = changes(folder, Pretrained(), epochs=2, head_epochs=2, out="first")
    assert [name for name, change in first.items() if change] == ["fc.weight", "fc.bias"]
    both = changes(folder, Pretrained(), epochs=4)
    assert run_folder.read_settings(tmp_path / "run").recipe.head_epochs == 2
    assert 0 < both["conv.weight"] < both["fc.weight"] / 20
    assert both["norm.running_mean"] == both["norm.running_var"] == 0


def test_the_memory_limit_that_the_first_step_names_does_for_the_body_too(tmp_path):
    folder, options = write_pictures(tmp_path / "pictures"), {"epochs": 2, "head_epochs": 1, "deterministic": True}
    with pytest.raises(MemoryError) as caught:
        changes(folder, Pretrained(), memory_limit=0, out="refused", **options)
    limited = changes(folder, Pretrained(), memory_limit=caught.value.least_limit, out="limited", **options)
    assert limited == changes(folder, Pretrained(), **options)


def test_what_a_user_has_frozen_stays_frozen(tmp_path):
    (model := Pretrained()).conv.freeze()
    assert changes(write_pictures(tmp_path / "pictures"), model, epochs=3)["conv.weight"] == 0


@pytest.mark.parametrize("steps", [2, 6], ids=["in the head's epochs", "in the body's"])
@pytest.mark.thorough
def test_fine_tuning_resumes_to_the_same_bits(tmp_path, monkeypatch, steps):
    def stop(checkpointer, after_step=Checkpointer.after_step):
        after_step(checkpointer)
        if int(checkpointer.trainer.progress.steps) + 4 * (checkpointer.trainer.progress.epoch - 1) == steps:
            raise RuntimeError

    folder = write_pictures(tmp_path / "pictures")
    options = {"image_size": (8, 12), "epochs": 2, "deterministic": True, "augment": True, "save_every": 0}
    unbroken = fit(folder, Pretrained(), out="unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        patch.setattr(Checkpointer, "after_step", stop)
        fit(folder, Pretrained(), **options)
    np.testing.assert_equal(fit(folder, Pretrained(), resume=True).model.state_dict(), unbroken.model.state_dict())


@pytest.mark.parametrize("asked", [None, "fp32"])
def test_a_gpu_trains_on_images_in_bf16_unless_told_otherwise(tmp_path, device, asked, capsys):
    fit(write_pictures(tmp_path / "pictures", count=9), "dense", epochs=1, device=device, precision=asked, verbose=True)
    on_gpu = str(device).startswith("cuda") and "bf16" in md.device(device).precisions
    assert f", {'bf16' if on_gpu and not asked else 'fp32'}, " in capsys.readouterr().out


@pytest.mark.parametrize(("asked", "resumed_in"), [(None, "fp32"), ("bf16", "bf16")])
def test_a_resumed_run_keeps_only_a_precision_that_was_asked_for(tmp_path, monkeypatch, capsys, asked, resumed_in):
    folder = write_pictures(tmp_path / "pictures", count=9)
    with monkeypatch.context() as patch:
        patch.setattr(Images, "usual_precision", lambda *_: "bf16")  # This stands for a GPU.
        fit(folder, "dense", epochs=1, precision=asked)
    fit(folder, resume=True, epochs=2, verbose=True)
    assert f", {resumed_in}, " in capsys.readouterr().out


def test_a_new_convnext_gets_adam_and_images_that_are_large_enough():
    samples = md.data.dataset.Samples(np.zeros((8, 1, 28, 40), np.uint8), np.arange(8) % 2)
    model, recipe = md.models.convnext_tiny(2), Recipe(model="convnext_tiny")
    assert image_defaults.size_for(samples, recipe, model) == (32, 40)
    assert image_defaults.needs_adam(model)
    assert image_defaults.with_defaults(recipe, samples, model, (1, 32, 40)).lr == image_defaults.CONVNEXT_LR


def test_timms_config_names_the_model(tmp_path):
    samples = md.data.dataset.Samples(np.zeros((8, 3, 32, 32), np.uint8), np.arange(8) % 2)
    (tmp_path / "config.json").write_text('{"architecture": "densenet121"}')
    assert image_defaults.model_for(samples, Recipe(pretrained=str(tmp_path))) == "densenet121"
    (tmp_path / "config.json").write_text('{"architecture": "vgg16"}')
    with pytest.raises(md.MinidlError, match=r"is a vgg16\. Choose one of resnet18"):
        image_defaults.model_for(samples, Recipe(pretrained=str(tmp_path)))
