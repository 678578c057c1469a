"""Inference: norms folded into convolutions, and what a compiled function keeps that is derived from Variables."""

from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

import minidl as md
from minidl import layers, ops, optim
from tests.support.arrays import assert_close, normal
from tests.support.sampling import for_examples
from tests.support.watching import poisoned


class Block(layers.Layer):
    def __init__(self, channels=16, kernel=3, bias=False, residual=True, relu=True, **options):
        super().__init__()
        self.conv, self.norm = layers.Convolution(channels, kernel, 1, "same", bias=bias, **options), layers.BatchNorm()
        self.residual, self.relu = residual, relu

    def forward(self, x):
        y = self.norm(self.conv(x)) + x if self.residual else self.norm(self.conv(x))
        return ops.relu(y) if self.relu else y


def unsettled(model, sample_shape, seed=0):
    """In eval mode, with statistics, scales and biases that are far from their first values."""
    model.setup(sample_shape)
    for n, (name, array) in enumerate(model.state_dict().items()):
        if array.ndim == 1:
            values = normal(*array.shape, seed=seed + n)
            model.load_state_dict(model.state_dict() | {name: np.abs(values) + 0.5 if "var" in name else values})
    return model.eval()


class Drawn(NamedTuple):
    shape: tuple
    options: dict

    @property
    def size(self):
        return int(np.prod(self.shape))


blocks = st.builds(
    Drawn,
    st.tuples(st.integers(1, 3), st.sampled_from([8, 16, 6, 40]), st.integers(1, 9), st.integers(1, 9)),
    st.fixed_dictionaries(
        {"kernel": st.integers(1, 3), "groups": st.sampled_from([1, 1, 2])}
        | dict.fromkeys(["bias", "residual", "relu"], st.booleans())
    ),
)


@pytest.mark.parametrize(("precision", "tolerance"), [("fp32", 2e-5), ("bf16", 2**-4), ("fp16", 2**-7)])
def test_a_folded_block_matches_the_plain_one(device, precision, tolerance):
    def test(drawn):
        model, x = unsettled(Block(drawn.shape[1], **drawn.options), drawn.shape[1:]), normal(*drawn.shape)
        expected = model.to_device("reference")(x)
        with md.settings(precision=precision), poisoned(device):
            stored = md.tensor(x, device, {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}[precision])
            assert_close(md.compile(model.to_device(device))(stored), expected, tolerance)

    for_examples(blocks, test, precision, device, on_gpu=4)


def test_convolution_norm_residual_and_relu_are_one_launch(device):
    model = unsettled(Block(64), (64, 14, 14)).to_device(device)
    with md.settings(precision="bf16"):
        (launch,) = md.compile(model).explain(md.tensor(normal(2, 64, 14, 14), device, "bfloat16")).launches
    assert launch.op.startswith("ConvForward+add+relu")
    assert launch.layers == ("model.conv", "model.norm", "model")


def test_a_convolution_output_that_is_also_returned_stays_unfolded(device):
    model, x = unsettled(Block(), (16, 5, 5)).to_device(device), normal(2, 16, 5, 5)

    def both(x):
        y = model.conv(x)
        return y, model.norm(y)

    for got, expected in zip(md.compile(both)(x), both(x), strict=True):
        assert_close(got, expected)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_derived_weights_are_never_stale(device, precision):
    model, x = unsettled(Block(), (16, 5, 5)).to_device(device), normal(4, 16, 5, 5)
    sgd = optim.SGD(model.parameters(), 0.5)

    def train(x):
        with md.Tape() as tape:
            loss = ops.square(model(x)).mean()
        sgd.step(tape.gradients(loss))
        return loss

    infer, compiled_train = md.compile(model), md.compile(train)
    changes = [
        lambda: model.conv.weight.assign(model.conv.weight * 2),
        lambda: model.norm.running_mean.assign(1.5),
        lambda: unsettled(model, (16, 5, 5), seed=9),
        lambda: train(x),
        lambda: [compiled_train(x) for _ in range(2)],
        lambda: compiled_train(x[:3]),
    ]
    with md.settings(precision=precision):
        for change in changes:
            before = infer(x).numpy()
            change()
            # A new compilation derives everything afresh, by the same arithmetic.
            np.testing.assert_array_equal(infer(x).numpy(), md.compile(model)(x).numpy())
            assert np.abs(infer(x).numpy() - before).max() > 0.01
            expected = ops.square(model(x)).mean()
            assert_close(compiled_train(x), expected, 1e-5 if precision == "fp32" else 2**-7)
