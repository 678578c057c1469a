"""Inputs to pooling, batch norm, cross-entropy and indexing that other frameworks got wrong."""

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from tests.support.arrays import assert_close, assert_same_state, flat, normal
from tests.support.training import batch, forward_backward, step_of, tiny_cnn
from tests.support.watching import is_gpu


@pytest.mark.thorough
def test_a_tensor_of_more_than_two_to_the_31_elements_is_right_or_refused(device, mode):
    last_column = mode(lambda x: ops.broadcast_to(x, (2, 2**30 + 1))[:, -1])
    x = md.tensor(np.array([[3], [5]], np.uint8), device)
    try:
        result = last_column(x).numpy()
    except md.MinidlError:
        assert is_gpu(device)
        result = x.numpy()[:, 0]  # which a launch out of bounds would have made unreadable
    assert result.tolist() == [3, 5]


def test_no_pooling_window_starts_beyond_the_image(device, mode):
    pool = mode(layers.MaxPooling(1, stride=2, ceil_mode=True).to_device(device))
    assert_close(pool(flat([1, 2, 3, 4, 5, 6])), flat([1, 3, 5]), 0)


def test_padding_never_wins_a_max_pool(device, mode):
    pool = mode(layers.MaxPooling((1, 2), stride=1, padding=(0, 1)).to_device(device))
    assert_close(pool(flat([-1, -2])), flat([-1, -1, -2]), 0)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        ([[7, 7], [7, 7]], [[1, 0], [0, 0]]),
        ([[0, 7], [7, 7]], [[0, 1], [0, 0]]),
        ([[-np.inf] * 2] * 2, [[1, 0], [0, 0]]),
    ],
)
def test_the_gradient_of_a_tied_max_pool_goes_to_the_first_in_row_order(device, mode, x, expected):
    _, dx = forward_backward(layers.MaxPooling(2).to_device(device), np.float32([[x]]), flat([1]), mode)
    assert dx[0, 0].tolist() == expected


def test_a_nan_survives_relu_max_and_max_pooling(device, mode):
    x = md.tensor(flat([1, np.nan, 2, 3]), device)
    relu, largest, pooled = mode(lambda x: (ops.relu(x), x.max(), ops.max_pool2d(x, (1, 2))))(x)
    np.testing.assert_array_equal(relu.numpy(), x.numpy())
    np.testing.assert_array_equal(pooled.numpy(), flat([np.nan, 3]))
    assert np.isnan(largest.item())


@pytest.mark.parametrize(
    "select",
    [
        ops.max,
        ops.min,
        lambda x: ops.max_pool2d(x, (1, 3), padding=(0, 1)),
        lambda x: x[0, 0, 0, :1].at[[0, 0]].max(x[0, 0, 0, 1:]),
    ],
    ids=["max", "min", "max_pool", "at"],
)
def test_the_gradient_of_an_extreme_goes_to_the_nan_that_it_returns(device, mode, select):
    def gradient(x):
        with md.Tape() as tape:
            total = select(tape.watch(x)).sum()
        return tape.gradients(total, [x])[x]

    assert mode(gradient)(md.tensor(flat([1, np.nan, 2]), device)).numpy().ravel().tolist() == [0, 1, 0]


def test_batch_norm_is_accurate_around_a_large_mean(device, mode):
    y = mode(layers.BatchNorm().to_device(device))(flat([10000, 10001, 10002, 10003]))
    assert_close(y, flat([-1.341635, -0.447212, 0.447212, 1.341635]))


def test_the_running_variance_is_unbiased(device, mode):
    norm = layers.BatchNorm().to_device(device)
    mode(norm)(flat([1, 2, 3, 4]))
    assert_close(norm.running_var, [1.066667])
    assert_close(norm.running_mean, [0.25])


def test_training_batch_norm_on_one_value_per_channel_is_an_error_that_changes_nothing(device, mode):
    norm = layers.BatchNorm().to_device(device)
    norm.setup((3, 1, 1))
    before = norm.state_dict()
    with pytest.raises(md.MinidlError, match="more than one value per channel"):
        mode(norm)(normal(1, 3, 1, 1))
    assert_same_state(norm, before, 0)


def test_a_frozen_batch_norm_in_a_training_model_keeps_its_statistics_and_passes_the_gradient(device, mode):
    model = layers.Sequential(layers.BatchNorm(eps=0)).to_device(device)
    stored = {"0.weight": [3.0], "0.bias": [1.0], "0.running_mean": [2.0], "0.running_var": [4.0]}
    model.load_state_dict(stored)
    model[0].freeze()
    y, dx = forward_backward(model.train(), flat([1, 2, 3, 4]), flat([1, 1, 2, 2]), mode)
    assert_close(y, flat([-0.5, 1, 2.5, 4]))
    assert_close(dx, flat([1.5, 1.5, 3, 3]))
    assert_same_state(model, stored, 0)


def test_cross_entropy_of_huge_equal_logits_is_log_two(device, mode):
    loss = mode(ops.cross_entropy)(md.tensor([[1e8, 1e8]], device), np.array([1]))
    assert loss.item() == pytest.approx(0.693147, abs=1e-6)


def test_cross_entropy_ignores_classes_masked_with_minus_infinity(device, mode):
    loss = mode(ops.cross_entropy)(md.tensor([[0, -np.inf, 0]], device), np.array([2]))
    assert loss.item() == pytest.approx(0.693147, abs=1e-6)


@pytest.mark.parametrize("label", [3, -7])
@pytest.mark.parametrize("as_tensor", [False, True], ids=["array", "tensor"])
def test_a_label_out_of_range_is_named_and_leaves_the_weights_untouched(device, mode, label, as_tensor):
    model = tiny_cnn(device)
    adam = optim.Adam(model.parameters())
    step, (x, labels) = mode(step_of(model, adam)), batch()
    given = (lambda labels: md.tensor(labels, device)) if as_tensor else np.array
    step(x, given(labels))
    weights, moments = [p.numpy() for p in model.parameters()], adam.state_dict()
    with pytest.raises(md.MinidlError, match=f"label {label},"):
        step(x, given(np.array([0, label, 1, 2]))).item()
    for parameter, before in zip(model.parameters(), weights, strict=True):
        assert_close(parameter, before, 0)
    assert_same_state(adam, moments, 0)
    assert np.isfinite(step(x, given(labels)).item())
    assert adam.state_dict()["steps"] == 2


def test_when_every_label_is_ignored_the_loss_and_its_gradient_are_zero(device, mode):
    @mode
    def loss_and_gradient(logits, labels):
        with md.Tape() as tape:
            loss = ops.cross_entropy(tape.watch(logits), labels)
        return loss, tape.gradients(loss, [logits])[logits]

    loss, gradient = loss_and_gradient(md.tensor(normal(4, 3), device), np.full(4, -100))
    assert loss.item() == 0
    assert_close(gradient, np.zeros((4, 3)), 0)


@pytest.mark.parametrize("bounds", [(np.nan, 1), (0, np.nan), (np.float32([0, np.nan]), None)])
def test_a_bound_that_is_nan_clips_to_nan_as_in_numpy(bounds, mode):
    x = np.float32([-1, 2])
    np.testing.assert_array_equal(mode(ops.clip)(md.tensor(x, "reference"), *bounds).numpy(), np.clip(x, *bounds))
