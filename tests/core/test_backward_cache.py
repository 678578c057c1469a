"""A backward pass that recurs is replayed, with the same bits, and only where its rules would do the same."""

import weakref
from unittest import mock

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.core import backward_cache, elementwise
from minidl.layers import BatchNorm, Convolution, Dense, ReLU, Sequential

X = np.array([[1, -2, 3], [4, 5, -6]], np.float32)


@pytest.fixture(autouse=True)
def by_rules():
    backward_cache._known_pass.cache_clear()
    with mock.patch.object(backward_cache, "propagate", wraps=backward_cache.propagate) as propagate:
        yield propagate


def gradients(function, *arrays, device="reference"):
    inputs = [md.tensor(array, device) for array in arrays]
    with md.Tape() as tape:
        y = function(*inputs).sum()
    return [gradient.numpy() for gradient in tape.gradients(y, inputs).values()]


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_replay_has_the_bits_of_the_rules_and_logs_its_choices(device, precision, by_rules):
    model = Sequential(Convolution(8, 3), BatchNorm(), ReLU(), Dense(5)).to_device(device)
    images = np.random.default_rng(0).standard_normal((4, 2, 8, 6, 6), np.float32)

    def step(x):
        with md.settings(precision=precision, deterministic=True):
            dx, grads = model.backward(model(x))
        assert len(model[0]._log.latest.by_direction) == 3
        return [each.numpy().tobytes() for each in (dx, *grads.values())]

    first, *_ = map(step, images)
    by_rules.reset_mock()
    assert step(images[0]) == first != step(images[1])
    assert not by_rules.called


def test_the_same_ops_joined_otherwise_are_another_pass():
    for _ in range(4):
        gradients(lambda a, b: (a * b) * a, X, 2 * X)
    np.testing.assert_array_equal(gradients(lambda a, b: (a * b) * b, X, 2 * X), [4 * X * X, 4 * X * X])


def test_numbers_are_not_kept_from_the_recording(by_rules):
    assert [gradients(lambda x, n=n: x * n, X)[0][0, 0] for n in (2.0, 3.0, 4.0, 5.0, 6.0)] == [2, 3, 4, 5, 6]
    assert by_rules.call_count < 5


def test_an_equal_op_that_drops_values_is_still_guarded():
    def kept_rows(masks):
        keep = md.tensor([[True], [False]], "reference")
        return lambda x, w: elementwise.compute(elementwise.expr.where, keep, x @ w, 0, masks=masks)

    spoilt = np.where([[True], [False]], X, np.nan).astype(np.float32)
    for _ in range(4):
        gradients(kept_rows(False), X, X.T.copy())
    assert np.isfinite(gradients(kept_rows(True), spoilt, X.T.copy())[1]).all()


def test_a_rule_with_settings_of_its_own_is_replayed(by_rules):
    for rows in ([0, 0, 1], [1, 1, 1], [0, 1, 0], [0, 0, 0], [1, 0, 1]):
        with md.settings(precision="bf16"):
            (found,) = gradients(lambda x, rows=rows: ops.embedding(rows, x) * 1.001, X)
        np.testing.assert_allclose(found[:, 0], np.bincount(rows, minlength=2) * 1.001, rtol=1e-6)
    assert by_rules.call_count < 5


def test_loops_and_branches_follow_each_steps_numbers_and_predicate():
    for factor, which in zip((2.0, 2.0, 2.0, 2.0, 3.0), (True, True, True, True, False), strict=True):

        def scanned(x, factor=factor):
            return md.scan(lambda carry, row: (carry * factor + row, None), 0 * x[0], x)[0]

        def branched(x, which=which):
            return md.cond(md.tensor(which, "reference"), lambda x: 2 * x, lambda x: -x, x)

        assert gradients(scanned, X)[0][:, 0].tolist() == [factor, 1]
        assert gradients(branched, X)[0][0, 0] == (2 if which else -1)


def test_a_users_rule_runs_every_time():
    factors = iter(range(1, 6))

    class Scaled(elementwise.Elementwise):
        def gradient(self, call, dy):
            return [dy * float(next(factors))]

    op = Scaled(elementwise.expr.arg(0, X.dtype), X.dtype)
    assert [gradients(lambda x: elementwise.apply(op, x)[0], X)[0][0, 0] for _ in range(5)] == [1, 2, 3, 4, 5]


def test_a_rule_that_looks_at_a_value_runs_every_time(monkeypatch):
    def rule(self, call, dy):
        return [dy * call.saved[0].numpy()[0, 0].item()]

    monkeypatch.setattr(elementwise.Elementwise, "gradient", rule)
    assert [gradients(ops.exp, n * X)[0][0, 0] for n in (1, 1, 1, 1, 2)] == [1, 1, 1, 1, 2]


def test_a_replay_lets_go_of_each_tensor_as_soon_as_the_rules_do(by_rules):
    device, alive_at_the_end = md.device("reference"), []

    def step():
        x, allocate, alive = md.tensor(X, device), device.allocate, []
        with md.Tape() as tape:
            hidden = ops.exp(ops.exp(x / 9))
            y, saved_twice = hidden * hidden, weakref.ref(hidden._buffer.memory)
        del hidden
        with mock.patch.object(device, "allocate", lambda n: alive.append(saved_twice() is not None) or allocate(n)):
            tape.gradients(y, [x], np.ones_like(X))
        assert alive[0]
        alive_at_the_end.append(alive[-1])

    for _ in range(4):
        step()
    assert by_rules.call_count < 4 and not any(alive_at_the_end)


def test_ever_new_passes_leave_a_bounded_number():
    for size in range(1, backward_cache.REMEMBERED_PASSES + 10):
        gradients(lambda x: x, np.ones(size, np.float32))
    assert backward_cache._known_pass.cache_info().currsize == backward_cache.REMEMBERED_PASSES
