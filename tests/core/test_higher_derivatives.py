"""Derivatives of gradients. Each op's own is checked by the op table."""

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from tests.support.arrays import assert_close


def derivative(function):
    def derived(x):
        with md.Tape() as tape:
            y = function(tape.watch(x)).sum()
        return tape.gradients(y, [x])[x]

    return derived


def exact(values):
    return md.tensor(np.array(values, np.float64), "reference")


def test_derivatives_of_any_order(device, mode):
    x, function = np.float32([0.5, -1, 0]), lambda x: ops.sin(2 * x)
    for _ in range(3):
        function = derivative(function)
    assert_close(mode(function)(md.tensor(x, device)), -8 * np.cos(2 * x))


def test_a_kept_tape_records_a_query_inside_its_own_block():
    w = md.Variable(3.0, device="reference")
    with md.Tape() as tape:
        slope = tape.gradients(w * w * w, keep=True)[w]
    assert tape.gradients(slope)[w].item() == 18


def test_a_tape_that_missed_the_forward_pass_refuses_to_differentiate_the_gradient():
    w = md.Variable(3.0, device="reference")
    with md.Tape() as inner:
        y = ops.exp(w * w)
    with md.Tape() as outer:
        slope = inner.gradients(y)[w]
    with pytest.raises(md.MinidlError, match="second derivative"):
        outer.gradients(slope)


def test_a_layers_backward_is_not_taken_for_a_constant():
    layer, x = layers.Dense(1).to_device("reference"), np.ones((1, 2), np.float32)
    y = layer(x)
    with md.Tape() as tape:
        penalty = (layer.backward(y)[0] ** 2).sum()
    with pytest.raises(md.MinidlError, match="second derivative"):
        tape.gradients(penalty)


def test_a_gradient_that_is_zero_by_chance_has_its_derivative(mode):
    curvature = derivative(derivative(lambda x: (ops.exp(x) - 1) ** 2))
    assert mode(curvature)(exact([0])).item() == 2


def test_a_row_whose_gradient_is_zero_by_chance_counts_behind_a_mask(mode):
    x, kept = np.array([[1.0, 2], [np.nan, 1], [3, -1]]), np.array([[True], [False], [True]])

    def loss(w):
        return ops.where(kept, ops.linear(x, w), 0) ** 2

    assert_close(mode(derivative(derivative(loss)))(exact([[0, 0]])), [2 * x[::2].T @ x[::2].sum(1)])


def test_a_masked_nan_stays_out_of_a_second_derivative(mode):
    def curvature(masked):
        x, kept = np.array([[1.0, 2], [masked, 1]]), np.array([[True], [False]])
        second = derivative(derivative(lambda w: ops.where(kept, ops.tanh(ops.tanh(ops.linear(x, w)) @ w), 0)))
        return mode(second)(exact([[0.1, 0.2]])).numpy()

    assert_close(curvature(np.nan), curvature(5.0))


def test_a_rule_of_the_users_own_is_differentiated_unless_it_returns_an_array():
    def cube(rule):
        return derivative(derivative(ops.with_gradient(rule)(lambda x: x * x * x)))(exact([2])).item()

    assert cube(lambda dy, y, x: dy * 3 * y / x) == pytest.approx(12)
    with pytest.raises(md.MinidlError, match="no second derivative"):
        cube(lambda dy, y, x: dy.numpy() * 3 * x.numpy() ** 2)


def test_a_gradient_penalty_is_scaled_and_unscaled_in_fp16(mode):
    def gradients(precision):
        md.seed(0)
        critic = layers.Sequential(layers.Dense(8), layers.Tanh(), layers.Dense(1)).to_device("reference")
        x = md.tensor(np.random.default_rng(0).normal(size=(16, 4)).astype(np.float32), "reference")

        @mode
        def step(x):
            with md.settings(precision=precision), md.Tape() as tape:
                slope = derivative(lambda x: critic(x).mean())(x)
                penalty = (slope * slope).sum()
            return tape.gradients(penalty)[critic[0].weight]

        return step(x).numpy()

    half, full = gradients("fp16"), gradients("fp32")
    assert np.abs(half - full).max() < 0.01 * np.abs(full).max()
