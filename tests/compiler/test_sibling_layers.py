"""Dense layers with one input, whose backward passes become one."""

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
