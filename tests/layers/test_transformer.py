import numpy as np
import pytest

import minidl as md
from minidl import layers
from tests.support.arrays import assert_close

X = np.random.default_rng(0).normal(size=(2, 5, 8))


def attention():
    md.seed(0)
    return layers.SelfAttention(2, kv_heads=1, causal=True, rotary=layers.RotaryPositions(10))


def test_a_blocks_gradients_are_right():
    block = layers.TransformerBlock(attention(), layers.MLP(4, "silu", gated=True), norm=layers.RMSNorm)
    md.check_gradients(block, md.tensor(X[:1, :3], "reference"))


def test_pieces_through_a_cache_give_what_the_whole_does_until_it_is_full():
    layer = attention().to_device("reference")
    whole, cache = layer(X).numpy(), layer.new_cache(2, 6)
    pieces = [layer(X[:, start:end], cache=cache, start=start).numpy() for start, end in ((0, 2), (2, 3), (3, 5))]
    assert_close(np.concatenate(pieces, 1), whole, 1e-5)
    with pytest.raises(md.MinidlError, match="position 6 is outside this cache of 6"):
        layer(X[:, :2], cache=cache, start=5)


def test_a_stretch_divides_each_pairs_position():
    x = md.tensor(X[..., :4], "reference")
    stretched = layers.RotaryPositions(stretch=[1, 2])(x, 2 * np.arange(5)).numpy()
    assert_close(stretched[..., 0::2], layers.RotaryPositions()(x, 2 * np.arange(5)).numpy()[..., 0::2], 1e-6)
    assert_close(stretched[..., 1::2], layers.RotaryPositions()(x).numpy()[..., 1::2], 1e-6)


def test_the_new_keys_and_values_get_their_gradients_through_a_cache():
    def gradient(**options):
        with md.Tape() as tape:
            loss = (layer(X, **options) ** 2).sum()
        return tape.gradients(loss)[layer.key.weight].numpy()

    layer = attention().to_device("reference")
    assert_close(gradient(), gradient(cache=layer.new_cache(2, 6)), 1e-5)
