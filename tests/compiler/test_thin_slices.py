"""Work on either side of a thin slice, which is done on that slice alone."""

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from tests.support.arrays import assert_close_to_scale, normal

SHAPE = (4, 130, 32)


def own_norm(x):
    return x / ops.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)


def compiled_like_plain(function, values):
    """Return the compiled gradient step's multiplications, once its results have been found to be the plain ones."""

    def step(x):
        with md.Tape() as tape:
            y = function(tape.watch(x))
            loss = (y * y * y).sum()
        return [y, *tape.gradients(loss, keep=True).values(), tape.gradients(loss, [x])[x]]

    x, compiled = md.tensor(values, "reference"), md.compile(step)
    function(x)
    md.seed(1)
    expected = step(x)
    md.seed(1)
    for got, wanted in zip(compiled(x), expected, strict=True):
        assert np.array_equal(np.isnan(got.numpy()), np.isnan(wanted.numpy()))
        assert_close_to_scale(np.nan_to_num(got.numpy()), np.nan_to_num(wanted.numpy()), 1e-4)
    return max(launch.operations for launch in compiled.explain(x).launches)


def dense(width=32):
    return layers.Dense(width).to_device("reference")


@pytest.mark.parametrize("rows", [0, -1, slice(3, None, 20)], ids=str)
@pytest.mark.parametrize("norm", [lambda x: ops.layer_norm(x, 32), own_norm], ids=["ours", "own"])
def test_a_residual_mlp_before_a_slice_runs_on_its_rows_alone(rows, norm):
    up, down, values = dense(64), dense(), normal(*SHAPE)
    positions = md.Variable(normal(*SHAPE[1:], seed=1), device="reference")
    values[1, 5] = np.nan  # This row does not count.

    def block(x):
        x = x + positions
        return norm(x + ops.dropout(down(ops.gelu(up(norm(x)))), 0.3))[:, rows]

    assert compiled_like_plain(block, values) == 2 * values[:, rows].size * 64


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + x.mean(1, keepdims=True),
        lambda x: ops.layer_norm(x, SHAPE[1:]),
        lambda x: ops.scaled_dot_product_attention(x, x, x),
        lambda x: ops.scaled_dot_product_attention(x, x, x, is_causal=True),
        lambda x: x + x[:, ::-1],
    ],
)
def test_rows_that_are_mixed_into_the_slice_are_all_computed(mix):
    before, layer = dense(), dense(256)
    assert compiled_like_plain(lambda x: layer(mix(before(x)))[:, 7], normal(*SHAPE)) >= 2 * np.prod(SHAPE) * 32


def test_a_slice_of_a_layers_outputs_and_padding_that_meets_nan_stay_as_they_are():
    layer, values = dense(), normal(*SHAPE)
    compiled_like_plain(lambda x: layer(x)[..., 3], values)
    values[0, 100] = np.nan
    compiled_like_plain(lambda x: ops.pad(layer(x[:, :2]), ((0, 0), (0, 128), (0, 0))) * x, values)
