"""Training steps on the `hip` device. The full-sized ones are only planned, for the sake of their kernels' source."""

import numpy as np
import pytest

import minidl as md
from minidl import layers, models, ops, optim
from minidl.devices.hip.miopen import Miopen
from minidl.models.resnet import BasicBlock
from tests.devices.hip.conftest import PLANNERS, unchecked
from tests.support.watching import choices_of


def small_resnet():
    stem = [layers.Convolution(8, 3, bias=False), layers.BatchNorm(), layers.ReLU(), layers.MaxPooling(2)]
    model = layers.Sequential(*stem, BasicBlock(8, 16, 2), layers.Flatten(), layers.Dense(10))
    random = np.random.default_rng(0)
    return model, random.standard_normal((4, 3, 14, 14), np.float32), random.integers(10, size=4)


def transformer(vocabulary=50, width=32, heads=2, batch=2, length=24):
    blocks = [
        layers.TransformerBlock(layers.SelfAttention(heads, causal=True), layers.MLP(4 * width, "gelu"))
        for _ in range(2)
    ]
    tokens = np.random.default_rng(0).integers(vocabulary, size=(batch, length + 1))
    return models.LanguageModel(vocabulary, width, blocks, positions=length), tokens[:, :-1], tokens[:, 1:].reshape(-1)


def resnet18():
    return models.resnet18(), np.zeros((32, 3, 224, 224), np.float32), np.zeros(32, np.int64)


def large_transformer():
    return transformer(vocabulary=8192, width=768, heads=12, batch=8, length=1024)


def losses(make, device, steps, mode=md.compile):
    md.seed(0)
    model, inputs, labels = make()
    model.to_device(device)
    model.setup(inputs.shape[1:], dtype=inputs.dtype)
    optimiser = optim.AdamW(model.parameters(), 1e-3)

    @mode
    def step(inputs, labels):
        with md.Tape() as tape:
            logits = model(inputs)
            loss = ops.cross_entropy(logits.reshape(-1, logits.shape[-1]), labels)
        optimiser.step(optim.clip_by_global_norm(tape.gradients(loss), 1.0))
        return loss

    return [step(inputs, labels).item() for _ in range(steps)]


def plain(function):
    return function


@pytest.mark.parametrize(
    ("make", "precision", "tolerance"),
    [(small_resnet, "fp32", 1e-4), (transformer, "fp32", 1e-4), (small_resnet, "bf16", 3e-2)],
)
def test_compiled_steps_follow_the_reference(make, precision, tolerance, device):
    expected = losses(make, "reference", 4, plain)
    with md.settings(precision=precision):
        np.testing.assert_allclose(losses(make, device, 4), expected, rtol=tolerance)
    assert expected[-1] < 0.96 * expected[0]


def test_plain_steps_follow_the_reference(stand_in):
    expected = losses(small_resnet, "reference", 3, plain)
    np.testing.assert_allclose(losses(small_resnet, unchecked(0), 3, plain), expected, rtol=1e-4)


@pytest.mark.filterwarnings("error:.*last resort")
@pytest.mark.parametrize("architecture", PLANNERS)
@pytest.mark.parametrize("make", [resnet18, large_transformer])
def test_a_full_sized_step_is_planned_and_launched(make, architecture, stand_in, monkeypatch):
    monkeypatch.setattr(Miopen, "needs_proof", False)  # This GPU computes nothing.
    device = unchecked(PLANNERS[architecture])
    with md.settings(precision="bf16"), choices_of(device) as choices:
        losses(make, device, 1)
    assert any(choice.algorithm.startswith("rocBLAS") for choice in choices)
    assert any(choice.engine == "miopen" for choice in choices) == (make is resnet18)
    device.release_unused_memory()
