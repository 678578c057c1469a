"""An integer argument is an input where it is only a value, and is fixed where it is more. Results never differ."""

import math
import types
import warnings

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from minidl.support import tree

STEPS = [3, 0, 1, 7, 2, 6]
TABLE = np.arange(32, dtype=np.float32).reshape(8, 4)


def on(array):
    return md.tensor(array, "reference")


def assert_as_plain(function, values=STEPS, make=on):
    """Return the number of traces that it takes to give the plain function's results for each value."""
    compiled, x = md.compile(function), make(TABLE)
    for value in values:
        with warnings.catch_warnings(action="ignore"):
            found, expected = (tree.leaves_of(each(x, value)) for each in (compiled, function))
        for mine, right in zip(found, expected, strict=True):
            assert type(mine) is type(right) or make is not on
            assert np.asarray(mine).dtype == np.asarray(right).dtype
            np.testing.assert_allclose(np.asarray(mine), np.asarray(right), rtol=1e-6)
    return compiled._traces


VALUES = {
    "an operand": lambda x, t: (x * t + t, t - x, x <= t, ops.where(x > t, t, x)),
    "arithmetic": lambda x, t: x * (1 - t / 10) + 0.9**t + t % 4 - (-t) // 2,
    "numpy's functions": lambda x, t: x * np.cos(t / 8 * math.pi),
    "positions": lambda x, t: x + (np.arange(8) + t)[:, None].astype(np.float32),
    "a tensor": lambda x, t: (on(t), on([t, t + 1, 5]), on(t / 2), md.tensor(t, "reference", "float64")),
    "an index": lambda x, t: (x[t], x[None, t, t % 4], x[..., t // 2], x[t // 2 : t // 2 + 3, 1], x[np.arange(2) * t]),
    "an update": lambda x, t: (x.at[t].set(t), x.at[:, t // 2].add(x[:, 0])),
    "new tensors": lambda x, t: (ops.full((2,), t, like=x), ops.arange(t, t + 3, like=x), ops.embedding([t], x)),
    "a result": lambda x, t: (x, t + 1, t / 4, np.arange(3) * t),
    "beside integers": lambda x, t: (x.astype("int32") + t, x.astype("uint8") - t),
}


@pytest.mark.parametrize("kind", [int, np.int64])
@pytest.mark.parametrize("name", VALUES)
def test_a_value_takes_one_trace(name, kind):
    assert assert_as_plain(VALUES[name], list(map(kind, STEPS))) == 1


def test_an_integer_beside_a_float_or_an_array_argument_takes_one_trace():
    assert assert_as_plain(lambda x, both: x * (both[0] * both[1] + 1), [(t, t / 3) for t in STEPS]) == 1
    assert assert_as_plain(lambda x, t: (x / (t + 1), t - x.astype(np.int16)), make=np.array) == 1


def test_a_position_in_a_cache_takes_one_trace():
    attention = layers.SelfAttention(1, causal=True, rotary=layers.RotaryPositions()).to_device("reference")
    x = on(TABLE[None] / 32)
    whole, cache = attention(x).numpy(), attention.new_cache(1, 8)
    step = md.compile(lambda token, start: attention(token, cache=cache, start=start))
    np.testing.assert_allclose(np.hstack([step(x[:, t : t + 1], t).numpy() for t in range(8)]), whole, atol=1e-5)
    assert step._traces == 1
    with pytest.raises(md.MinidlError, match="outside this cache"):
        step(x[:, :1], 8)


def test_an_index_has_a_gradient_and_may_leave_its_axis():
    def gradient(x, t):
        with md.Tape() as tape:
            loss = (tape.watch(x)[t] * x[t : t + 2]).sum()
        return tape.gradients(loss, [x])[x]

    assert assert_as_plain(gradient, [3, 0, 6]) == 1
    assert_as_plain(lambda x, t: (x[t], x[t : t + 3], x.at[t].set(0)), [3, -1, 7, -8, 0])
    with pytest.raises(md.MinidlError, match=r"cannot index .* has a length of 8"):
        assert_as_plain(lambda x, t: x[t], [3, 8])


def test_an_assigned_integer_takes_one_trace():
    count = md.Variable(0, trainable=False, device="reference")
    assert assert_as_plain(lambda x, t: x * count.assign(t * 2)) == 1


def test_a_branch_takes_one_trace_for_each_way():
    assert assert_as_plain(lambda x, t: x + t if t % 2 == 0 else x * t) == 2
    assert assert_as_plain(lambda x, t: x / t if t else x) == 2


FIXED = {
    "a size": lambda x, t: x[:t].sum(0) * t,
    "a count": lambda x, t: sum((x for _ in range(t)), x),
    "an index of a list": lambda x, t: x * [5, 4, 3, 2, 1, 0, 9, 8][t],
    "an index of an array": lambda x, t: x + TABLE[t],
    "a key": lambda x, t: x * {3: 2}.get(t, 1),
    "math": lambda x, t: x * math.sqrt(t) + float(t),
    "a power": lambda x, t: x.astype("int32") ** t,
    "its type": lambda x, t: x * (type(t) is int) + t,
    "a changed array": lambda x, t: (a := np.arange(4) + t, a.__setitem__(0, 9), x + a)[2],
}


@pytest.mark.parametrize("name", FIXED)
def test_any_other_use_gives_the_plain_results(name):
    assert assert_as_plain(FIXED[name], [3, 0, 1, 3]) == 3


def test_a_value_that_changes_a_type_or_raises_does_so_as_in_the_plain_function():
    assert_as_plain(lambda x, t: x.astype("int8") * t, [1, 127, 128, -129, 2**40, 2])
    assert_as_plain(lambda x, t: on(2**t), [1, -1, 2])
    function = md.compile(lambda x, t: x * (1 / t))
    assert function(on(1.0), 2).item() == 0.5
    with pytest.raises(ZeroDivisionError):
        function(on(1.0), 0)
    assert function(on(1.0), 4).item() == 0.25


def test_an_integer_that_is_kept_is_a_plain_one_afterwards():
    held = types.SimpleNamespace(last=None)

    def function(x, t):
        held.last = t + 1
        return x * held.last

    compiled = md.compile(function)
    for t in range(6):
        assert (compiled(on(2.0), t).item(), held.last, type(held.last)) == (2 * t + 2, t + 1, int)
    assert compiled._traces <= 3


def test_an_open_integer_never_wraps_round():
    assert_as_plain(lambda x, t: ops.arange(t + 3, t, -1, like=x), [np.uint8(3), np.uint8(4)])
    fill = md.compile(lambda x, t: x.astype("uint8").at[0].set(t))
    fill(on(TABLE), 3)
    with pytest.raises(md.MinidlError, match="300 does not fit uint8"):
        fill(on(TABLE), 300)
