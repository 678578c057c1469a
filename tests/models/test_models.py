import numpy as np
import pytest

import minidl as md
from benchmarks import workloads
from minidl import models
from tests.support.tiers import exhaustive_but


@pytest.mark.parametrize(
    ("name", "classes", "count"),
    [
        ("resnet18", 1000, 11_689_512),
        ("resnet18_32px", 10, 11_173_962),
        ("resnet50", 1000, 25_557_032),
        ("mobilenet_v2", 1000, 3_504_872),
        pytest.param("convnext_tiny", 1000, 28_589_128, marks=pytest.mark.thorough),
        pytest.param("densenet121", 1000, 7_978_856, marks=pytest.mark.thorough),
        pytest.param("efficientnet_b0", 1000, 5_288_548, marks=pytest.mark.thorough),
    ],
)
def test_a_model_has_the_published_number_of_parameters(name, classes, count):
    model = getattr(models, name)()
    assert model.setup((3, 224, 224)) == (classes,)
    assert sum(parameter.size for parameter in model.parameters()) == count


@pytest.mark.parametrize("name", models.NETWORKS)
@pytest.mark.thorough
def test_every_model_takes_a_number_of_classes(name):
    assert getattr(models, name)(classes=7).setup((1, 32, 34)) == ((7, 32, 34) if name == "unet" else (7,))
    with pytest.raises(md.MinidlError, match="classes must be"):
        getattr(models, name)(classes=0)


def test_a_resnet_has_timms_names_and_hes_first_weights():
    model = models.resnet50()
    model.setup((3, 32, 32))
    state = model.state_dict()
    assert {"conv1.weight", "bn1.running_var", "layer1.0.downsample.1.bias", "layer4.2.conv3.weight"} <= set(state)
    assert state["layer1.0.downsample.0.weight"].shape == (256, 64, 1, 1)
    assert state["fc.weight"].shape == (1000, 2048)
    assert state["layer2.0.conv3.weight"].std() == pytest.approx((2 / 512) ** 0.5, rel=0.02)


def test_relu6_keeps_nan_and_has_no_gradient_at_its_bounds(device):
    layer = md.layers.ReLU6()
    y = layer(md.tensor([-1, 0, 3, 6, 7, np.nan], device))
    np.testing.assert_array_equal(y.numpy(), [0, 0, 3, 6, 6, np.nan])
    assert layer.backward(md.tensor([2.0] * 6, device))[0].numpy()[:5].tolist() == [0, 0, 2, 0, 0]


@pytest.mark.parametrize("name", exhaustive_but(["resnet18", "mobilenet_v2", "unet", "small_cnn"], workloads.MODELS))
@pytest.mark.thorough
def test_a_model_has_the_logits_and_gradients_of_its_pytorch_twin(name):
    torch = pytest.importorskip("torch")
    torch_models = pytest.importorskip("benchmarks.torch_models")
    row = workloads.ROWS[name].tiny()._replace(classes=5)
    model = workloads.model_for(row, "reference")
    twin = torch_models.twin_of(model, row).double()
    model.as_type("float64")  # in which no ReLU falls on the other side of zero
    if name == "mobilenet_v2":
        model.classifier[0].p = twin.classifier[0].p = 0.0
    images, labels = workloads.batch_for(row)
    images = images.astype(np.float64)
    with md.Tape() as tape:
        logits = model(images)
        loss = md.ops.cross_entropy(logits, labels)
    gradients = tape.gradients(loss)
    expected = twin(torch.from_numpy(images))
    torch.nn.functional.cross_entropy(expected, torch.from_numpy(labels)).backward()
    np.testing.assert_allclose(logits.numpy(), expected.detach().numpy(), atol=1e-7)
    assert [key for key, _ in model.named_parameters()] == [key for key, _ in twin.named_parameters()]
    for ours, theirs in zip(model.parameters(), twin.parameters(), strict=True):
        np.testing.assert_allclose(gradients[ours].numpy(), theirs.grad.numpy(), rtol=1e-5, atol=1e-6)
