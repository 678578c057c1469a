"""Counter-based random numbers."""

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from minidl.devices.reference.functions import philox
from tests.support.arrays import assert_close

# The known-answer vectors for Philox-4x32-10 that come with Random123: counter, key, result.
KNOWN_ANSWERS = [
    ([0] * 4, 0, [0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8]),
    ([0xFFFFFFFF] * 4, 2**64 - 1, [0x408F276D, 0x41C83B0E, 0xA20BC7C6, 0x6D5451FD]),
    (
        [0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344],
        0x299F31D0_A4093822,
        [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1],
    ),
]


@pytest.mark.parametrize(("counter", "key", "expected"), KNOWN_ANSWERS)
def test_philox_gives_the_published_answers(counter, key, expected):
    assert list(map(int, philox(counter, key))) == expected


def test_uniform_values_are_philox_words_in_row_major_order(device, mode):
    draw, seed = mode(lambda: ops.random_uniform((1, 2, 2, 2), device=device)), 2**62 + 5
    md.seed(seed)
    for number in range(2):
        words = [int(word) >> 8 for block in range(2) for word in philox([block, 0, number, 0], seed)]
        assert_close(draw().reshape(-1), np.array(words) / 2**24, 0)


def test_normal_values_and_dropout_have_their_distributions():
    count = 100_000
    values, dropped = ops.random_normal(count, 3, 2).numpy(), ops.dropout(np.ones(count, np.float32), 0.2).numpy()
    assert_close([values.mean(), values.std(), (abs(values - 3) < 2).mean()], [3, 2, 0.6827], 0.01)
    assert set(dropped.tolist()) == {0, 1.25}
    assert dropped.mean() == pytest.approx(1, abs=0.01)


def test_ops_and_new_variables_draw_from_separate_streams():
    def weight():
        dense = layers.Dense(3)
        dense.setup((2,))
        return dense.weight.numpy()

    md.seed(1)
    first_weight, first_noise = weight(), ops.random_uniform(4)
    md.seed(1)
    assert_close(ops.random_uniform(4), first_noise, 0)
    assert_close(weight(), first_weight, 0)
    assert (weight() != first_weight).all()
