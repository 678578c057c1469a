import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.support.errors import ShapeError


def result_and_gradients(function, arrays):
    inputs = [md.Variable(md.tensor(array, "reference")) for array in arrays]
    with md.Tape() as tape:
        y = function(*inputs)
        loss = (y * y).sum()
    return [each.numpy() for each in (y, *tape.gradients(loss, inputs).values())]


@pytest.mark.parametrize("key_heads, value_heads", [(3, 3), (1, 1), (12, 12), (2, 3), (1, 4), (12, 2)])
@pytest.mark.parametrize("mask_shape", [(4, 5), (2, 1, 1, 5), (12, 4, 5)])
def test_grouped_heads_are_repeated_heads(key_heads, value_heads, mask_shape):
    random = np.random.default_rng(0)
    arrays = [random.standard_normal(s) for s in ((2, 12, 4, 3), (2, key_heads, 5, 3), (2, value_heads, 5, 2))]
    mask = random.random(mask_shape) < 0.7

    def grouped(q, k, v):
        md.seed(1)
        return ops.scaled_dot_product_attention(q, k, v, mask, 0.25, enable_gqa=True)

    def repeated(q, k, v):
        md.seed(1)
        k, v = (ops.take(x, np.arange(12) // (12 // x.shape[1]), 1) for x in (k, v))
        return ops.scaled_dot_product_attention(q, k, v, mask, 0.25)

    for found, right in zip(result_and_gradients(grouped, arrays), result_and_gradients(repeated, arrays), strict=True):
        np.testing.assert_allclose(found, right, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("key_shape, mask_shape", [((4, 5, 3), (5,)), ((5, 3), (5,)), ((2, 5, 3), (2, 1, 5))])
def test_heads_that_do_not_divide_are_refused(key_shape, mask_shape):
    query, key = np.ones((6, 4, 3)), np.ones(key_shape)
    with pytest.raises(ShapeError, match="heads"):
        ops.scaled_dot_product_attention(query, key, key, np.ones(mask_shape, bool), enable_gqa=True)


def test_operands_whose_features_are_not_innermost_get_their_gradients(device, mode):
    def gradients(*inputs):
        with md.Tape() as tape:
            y = ops.scaled_dot_product_attention(*(tape.watch(x).mT for x in inputs))
            loss = (y * y).sum()
        return list(tape.gradients(loss, inputs).values())

    arrays = np.random.default_rng(0).standard_normal((3, 2, 2, 16, 32), np.float32)
    expected = gradients(*(md.tensor(x, "reference") for x in arrays))
    for got, right in zip(mode(gradients)(*(md.tensor(x, device) for x in arrays)), expected, strict=True):
        np.testing.assert_allclose(got.numpy(), right.numpy(), atol=1e-4)
