import functools

import numpy as np
import pytest

from benchmarks import cpu, transformer_models, workloads

pytestmark = pytest.mark.thorough

torch = pytest.importorskip("torch")
accuracy = pytest.importorskip("benchmarks.accuracy")
torch_models = pytest.importorskip("benchmarks.torch_models")


def twin_and_images(name):
    row = workloads.ROWS[name].tiny()
    twin = torch_models.twin_of(workloads.model_for(row, "cpu"), row)
    images = torch.from_numpy(workloads.batch_for(row)[0].astype(np.float32))
    accuracy.as_if_trained(twin, images)
    if name == "mobilenet_v2":
        twin.classifier[0].p = 0.0
    return twin.requires_grad_(False), images


@pytest.mark.parametrize("name", ["resnet18", "mobilenet_v2", "custom"])
def test_folding_removes_every_norm_and_keeps_the_logits(name):
    twin, images = twin_and_images(name)
    expected = twin.eval()(images)
    folded = torch_models.fold_norms(twin)
    assert not any(isinstance(layer, torch.nn.BatchNorm2d) for layer in folded.modules())
    np.testing.assert_allclose(folded(images), expected, atol=1e-3)


@pytest.mark.parametrize("name", workloads.MODELS)
def test_the_jax_twin_has_pytorchs_logits_in_training_and_folded(name):
    jax = pytest.importorskip("jax")
    from benchmarks import jax_models

    twin, images = twin_and_images(name)
    weights = jax_models.from_state({k: x.numpy().copy() for k, x in twin.state_dict().items() if x.ndim})
    forward = jax.jit(lambda weights, x: jax_models.MODELS[name](jax_models.Pass(weights), x))
    for training in (False, True):
        with jax.default_device("cpu"):
            found = forward(weights if training else jax_models.fold_norms(weights), images.permute(0, 2, 3, 1).numpy())
        np.testing.assert_allclose(found, twin.train(training)(images), atol=2e-2)


@pytest.mark.exhaustive
def test_the_timed_steps_loss_and_gradients_are_about_as_accurate_as_pytorchs():
    errors = accuracy.errors(workloads.ROWS["custom"].tiny(), "cpu", batches=64)
    assert 0 < errors["gradients"]["minidl"] < 1.5 * errors["gradients"]["torch"] < 0.1
    assert 0 < errors["loss"]["minidl"] < 1.5 * errors["loss"]["torch"] < 5e-3


@pytest.mark.parametrize("name", transformer_models.MODELS)
def test_a_transformers_twin_has_its_logits(name, monkeypatch):
    for models in (transformer_models.MODELS, torch_models.torch_transformers.MODELS):
        monkeypatch.setitem(models, name, functools.partial(models[name], depth=1))
    row = (cpu.ROWS[name].work if name in cpu.ROWS else workloads.ROWS[name]).tiny()._replace(classes=50)
    model, (x, _) = workloads.model_for(row, "reference"), workloads.batch_for(row)
    x = x if row.reads_text else x.astype(np.float32)
    with torch.no_grad():
        np.testing.assert_allclose(torch_models.twin_of(model, row)(torch.from_numpy(x)), model(x).numpy(), atol=2e-5)
