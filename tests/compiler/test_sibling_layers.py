"""Dense layers with one input, whose backward passes become one."""

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from tests.support.arrays import assert_close_to_scale, normal


def in_parallel(x, q, k, v):
    return ops.tanh(q(x)).mean(-1, keepdims=True) * k(x) + v(x) ** 2


def with_a_scaled_input(x, q, k, v):
    return ops.tanh(q(x)).mean(-1, keepdims=True) * k(x * 2) + v(ops.tanh(x))


def in_series(x, q, k, v):
    return k(x) * v(q(x) + x)


@pytest.mark.parametrize(
    ("function", "products"),
    [(in_parallel, 5), (with_a_scaled_input, 9), (in_series, 7)],
)
def test_siblings_share_two_products_and_keep_their_own_gradients(other_device, function, products):
    x = md.tensor(normal(2, 512, 16), other_device)
    dense = [layers.Dense(width).to_device(other_device) for width in (16, 8, 8)]
    function(x, *dense)

    def step(x):
        with md.settings(precision="bf16"), md.Tape() as tape:
            loss = (function(tape.watch(x), *dense).astype("float32") ** 2).sum()
        return list(tape.gradients(loss, [x, *(each for layer in dense for each in layer.parameters())]).values())

    compiled = md.compile(step)
    assert sum(launch.operations > 0 for launch in compiled.explain(x).launches) == products
    for _ in range(2):
        for got, wanted in zip(compiled(x), step(x), strict=True):
            assert_close_to_scale(got, wanted, 2**-6)
        dense[1].weight.assign(dense[1].weight * -2)  # The joined copy must follow.


def padded_attention(x, q, k, v):
    return ops.scaled_dot_product_attention(q(x), k(x), v(x), np.arange(32) < 30)[:, :30]


def heads_with_their_own_rows(x, q, k, v):
    return q(x)[:, :30] * k(x)[:, :30] + v(x)[:, 2:]


@pytest.mark.parametrize(("function", "is_joined"), [(padded_attention, True), (heads_with_their_own_rows, False)])
def test_a_dropped_nan_reaches_the_same_gradients_as_in_plain_code(function, is_joined):
    values, dense = normal(32, 32, 8), [layers.Dense(8).to_device("reference") for _ in range(3)]
    values[:, -1] = np.nan
    function(x := md.tensor(values, "reference"), *dense)

    def step(x):
        with md.settings(precision="bf16"), md.Tape() as tape:
            total = function(tape.watch(x), *dense).astype("float32").sum()
        return list(tape.gradients(total, [x, *(layer.weight for layer in dense)]).values())[:3]

    compiled = md.compile(step)
    assert ("bfloat16[24×8]" in str(compiled.explain(x).graph)) == is_joined
    for got, wanted in zip(compiled(x), step(x), strict=True):
        assert np.isfinite(wanted.numpy()).all()
        assert_close_to_scale(got, wanted, 2**-6)
