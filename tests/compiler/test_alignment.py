"""Products with rows of an odd length, which a GPU pads."""

from types import SimpleNamespace

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from minidl.compiler import lowering
from minidl.compiler.passes import alignment
from tests.support.arrays import assert_close_to_scale, normal
from tests.support.tiers import thorough_but


def head(x, up, down):
    logits = up(x) - 8  # The padding would then be the largest logit.
    return ops.cross_entropy(logits.reshape(24, 13), np.arange(24) % 13), logits


def hidden(x, up, down):
    y = down(1 / ops.sigmoid(h := up(x)) + ops.log(h * h + (h != 0)))  # The padding becomes infinite.
    return (y.astype("float32") ** 2).mean(), y


def unpadded_after(x, up, down):
    y = down(ops.cumsum(up(x), -1)).transpose(2, 0, 1)
    return (y.astype("float32") ** 2).mean(), y.min(1)


@pytest.mark.parametrize("function", thorough_but([head], [head, hidden, unpadded_after]))
def test_padded_products_give_the_results_and_gradients_of_the_plain_ones(device, function, monkeypatch):
    monkeypatch.setattr(alignment, "FEWEST_OPERATIONS", 0)
    monkeypatch.setattr(alignment, "SHORTEST_SIDE", 0)
    gpu = SimpleNamespace(asynchronous=True)
    monkeypatch.setattr(lowering, "align_products", lambda graph, device: alignment.align_products(graph, gpu))
    x, dense = md.tensor(normal(3, 8, 16), device), [layers.Dense(n).to_device(device) for n in (13, 11)]
    dense[1](dense[0](x))

    def step(x):
        with md.settings(precision="bf16"), md.Tape() as tape:
            loss, y = function(tape.watch(x), *dense)
        return loss, y, *tape.gradients(loss, [x, *dense[0].parameters()]).values()

    compiled = md.compile(step)
    assert "×64]" in str(compiled.explain(x).graph)
    for _ in range(2):
        for got, wanted in zip(compiled(x), step(x), strict=True):
            assert_close_to_scale(got, wanted, 2**-6)
        dense[0].weight.assign(dense[0].weight * -2)  # The padded copy must follow.
