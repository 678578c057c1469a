import json
from pathlib import Path

import huggingface_hub
import numpy as np
import pytest
import skimage
from safetensors.numpy import load_file, save_file

import minidl as md
from minidl.support.errors import ArgumentError, FileError
from minidl.training.preparations import fine_tuning
from tests.support.hub import use_weights

PHOTOGRAPHS = [Path(skimage.__file__).parent / "data" / name for name in ("chelsea.png", "coffee.png")]


@pytest.mark.parametrize("name", ["resnet18", "resnet50"])
@pytest.mark.exhaustive
def test_the_logits_are_pytorchs_and_name_the_cat_and_the_coffee(name, device, monkeypatch):
    path = use_weights(name, monkeypatch)
    model = getattr(md.models, name)(pretrained=f"timm/{name}.a1_in1k").to_device(device).eval()
    mean, std = np.float32(model.input_statistics)[:, :, None, None]
    images = (np.stack([md.data.read_image(photograph, 224) for photograph in PHOTOGRAPHS]) - mean) / std
    logits = md.compile(model)(images).numpy()
    assert logits.argmax(1).tolist() == [285, 967]
    torch = pytest.importorskip("torch")
    twin = pytest.importorskip("benchmarks.torch_models").MODELS[name](3, 1000).eval()
    twin.load_state_dict({key: torch.from_numpy(array) for key, array in load_file(path).items()})
    np.testing.assert_allclose(logits, twin(torch.from_numpy(images)).detach(), rtol=0, atol=1e-3)


@pytest.fixture(scope="module")
def weights():
    (model := md.models.resnet18(4)).setup((3, 32, 32))
    return model.state_dict() | {"bn1.num_batches_tracked": np.array(7)}


def test_a_file_gives_the_body_and_another_number_of_classes_a_fresh_head(tmp_path, weights):
    save_file(weights, path := tmp_path / "model.safetensors")
    same, other = md.models.resnet18(4, pretrained=str(path)), md.models.resnet18(3, pretrained=tmp_path)
    np.testing.assert_array_equal(same.fc.weight.numpy(), weights["fc.weight"])
    np.testing.assert_array_equal(other.layer4[1].conv2.weight.numpy(), weights["layer4.1.conv2.weight"])
    assert other.fc.weight.shape == (3, 512)
    assert other.fc.weight.numpy().std() > 0.01


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"layer1.0.conv3.weight": np.zeros(1, "f4")}, "another network.*Surplus: layer1.0.conv3.weight"),
        ({"conv1.weight": np.zeros((64, 3, 3, 3), "f4")}, r"another network.*conv1.weight has shape \(64, 3, 7, 7\)"),
        ({"bn1.bias": np.full(64, np.nan, "f4")}, "bn1.bias holds NaN"),
        (None, "damaged"),
    ],
)
def test_a_mismatched_or_damaged_file_is_refused(tmp_path, weights, change, message):
    save_file(weights | (change or {}), path := tmp_path / "weights.safetensors")
    if change is None:
        path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(FileError, match=message):
        md.models.resnet18(4, pretrained=path)


def test_a_source_that_cannot_be_had_is_refused(monkeypatch):
    def unreachable(*name):
        raise ConnectionError("no route")

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", unreachable)
    with pytest.raises(FileError, match=r"timm/resnet18.a1_in1k from the Hugging Face hub \(no route\)"):
        md.models.resnet18(pretrained="timm/resnet18.a1_in1k")
    with pytest.raises(FileError, match="does not exist"):
        md.models.resnet18(pretrained="weights/gone.safetensors")
    with pytest.raises(ArgumentError, match="pretrained is a name such as"):
        md.models.resnet18(pretrained=True)


def test_a_config_gives_the_statistics_and_tells_variants_with_equal_shapes_apart(tmp_path, weights):
    save_file(weights, tmp_path / "model.safetensors")
    config = {"architecture": "resnet18", "pretrained_cfg": {"mean": [0.5] * 3, "std": [0.25] * 3, "crop_pct": 0.9}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    assert md.models.resnet18(4, pretrained=tmp_path).input_statistics == ((0.5,) * 3, (0.25,) * 3)
    for change in ({"architecture": "resnetblur18"}, {"model_args": {"act_layer": "silu"}}):
        (tmp_path / "config.json").write_text(json.dumps(config | change))
        with pytest.raises(FileError, match=r"another network: resnet.*, not resnet18"):
            md.models.resnet18(4, pretrained=tmp_path)


@pytest.mark.parametrize(
    ("name", "head", "inner", "shape"),
    [
        ("convnext_tiny", "head.fc", "stages.3.blocks.2.mlp.fc1.weight", (3072, 768)),
        ("densenet121", "classifier", "features.denseblock4.denselayer16.conv1.weight", (128, 992, 1, 1)),
        ("efficientnet_b0", "classifier", "blocks.5.3.se.conv_reduce.weight", (48, 1152, 1, 1)),
    ],
)
@pytest.mark.exhaustive
def test_the_newer_networks_load_timms_names_and_are_fine_tuned_by_their_head(tmp_path, name, head, inner, shape):
    (model := getattr(md.models, name)(4)).setup((3, 32, 32))
    save_file(weights := model.state_dict(), path := tmp_path / "model.safetensors")
    loaded = getattr(md.models, name)(3, pretrained=path)
    assert weights[inner].shape == shape
    np.testing.assert_array_equal(dict(loaded.named_parameters())[inner].numpy(), weights[inner])
    assert fine_tuning.applies_to(loaded)
    fine_tuning.choose_what_trains(loaded, head_only=True)
    trained = {name: len(x.numpy()) for name, x in loaded.named_parameters() if x.trainable}
    assert trained == {f"{head}.weight": 3, f"{head}.bias": 3}
