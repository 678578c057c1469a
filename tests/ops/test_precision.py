"""Scores, sums, norms and statistics are kept in 32 bits, whatever the precision of their operands."""

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from minidl.ops import random
from tests.support.arrays import assert_close

WAYS = pytest.mark.parametrize(
    ("dtype", "precision"), [(FLOAT16, "fp32"), (FLOAT32, "fp16"), (BFLOAT16, "fp32"), (FLOAT32, "bf16")], ids=str
)


@WAYS
def test_attention_scores_neither_overflow_nor_round(device, mode, dtype, precision):
    """The two scores are 2²¹ and 1 more, and the weights are those of a difference of 1."""
    query, keys = np.full((1, 64), 256), np.full((2, 64), 128)
    query[0, 0], keys[:, 0] = 1, [0, 1]
    parts = [md.tensor(x, device, dtype) for x in (query, keys, [[1], [3]])]
    with md.settings(precision=precision):
        y = mode(lambda *parts: ops.scaled_dot_product_attention(*parts, scale=1))(*parts)
    assert y.dtype.itemsize == 2
    assert_close(y, [[1 + 2 / (1 + np.exp(-1))]], 2**-8)


def test_a_dice_loss_under_fp16_has_the_right_value_and_gradient(device, mode):
    w = md.Variable(np.zeros((1, 1, 1, 1), FLOAT32), device=device)

    @mode
    def dice(targets):
        with md.settings(precision="fp16"), md.Tape() as tape:
            p = ops.sigmoid(ops.conv2d(targets, w))
            loss = 1 - 2 * (p * targets).sum() / (p.sum() + targets.sum())
        return loss, tape.gradients(loss)[w]

    loss, gradient = dice(md.tensor(np.ones((2, 1, 256, 256), FLOAT16), device))
    assert_close(loss, 1 / 3)
    assert_close(gradient.item(), -2 / 9, 2**-10)


@pytest.mark.parametrize("dtype", [FLOAT16, BFLOAT16], ids=str)
def test_sums_means_and_variances_of_16_bit_floats_are_float32(device, mode, dtype):
    x = md.tensor([300, -300] * 100 + [256] * 301, device, dtype)
    found, exact = mode(lambda x: [x.sum(), x.mean(), ops.var(x)])(x), x.numpy().astype(FLOAT64)
    assert {each.dtype for each in found} == {FLOAT32}
    assert_close([each.item() for each in found], [exact.sum(), exact.mean(), exact.var()])


def test_the_gradient_of_a_16_bit_weight_with_many_uses_is_summed_in_32_bits(device, mode):
    w = md.Variable(md.tensor([1.0], dtype=BFLOAT16), device=device)

    @mode
    def gradient():
        with md.Tape() as tape:
            y = sum((w * factor).sum() for factor in [1.0] * 8 + [256.0, 256.0])
        return tape.gradients(y)[w]

    assert (gradient().dtype, gradient().item()) == (BFLOAT16, 520)


@pytest.mark.parametrize("norm", [lambda x: ops.layer_norm(x, 2, eps=0.01), lambda x: ops.group_norm(x, 1, eps=0.01)])
def test_the_terms_of_a_norms_gradient_cancel_in_32_bits(device, mode, norm):
    def gradient(x):
        with md.Tape() as tape:
            y = norm(x)[0, 0]
        return tape.gradients(y, [x])[x]

    assert_close(
        mode(gradient)(md.tensor([[1, 4]], device, BFLOAT16)), gradient(md.tensor([[1, 4]], dtype=FLOAT64)), 2**-8
    )


def test_a_16_bit_layer_takes_a_sum_that_16_bits_cannot_hold(device, mode):
    dense = layers.Dense(1, bias=False).to_device(device)
    dense.load_state_dict({"weight": [[0.5]]})
    dense.as_type(FLOAT16)
    assert mode(lambda x: dense(x.sum(1)))(md.tensor([[[6e4], [6e4]]], device, FLOAT16)).item() == 6e4


@pytest.mark.parametrize("built", [True, False], ids=["converted", "built in 16 bits"])
def test_running_statistics_stay_in_32_bits_after_as_type(device, mode, built):
    norm = layers.BatchNorm(momentum=1).to_device(device)
    state = {"weight": [1.0], "bias": [0.0], "running_mean": [0.0], "running_var": [90_000.0]}
    (norm if built else norm.as_type(FLOAT16)).load_state_dict(state)
    run, x = mode(norm.as_type(FLOAT16).eval()), md.tensor([[300], [-300]], device, FLOAT16)
    y = run(x)
    assert (y.dtype, norm.weight.dtype, y.numpy().tolist()) == (FLOAT16, FLOAT16, [[1], [-1]])
    norm.train()
    run(x)
    assert norm.running_var.item() == 180_000


@pytest.mark.parametrize("dtype", [BFLOAT16, FLOAT16, FLOAT32, FLOAT64], ids=str)
def test_random_uniform_stays_within_its_bounds_in_every_type(device, mode, dtype, monkeypatch):
    monkeypatch.setattr(random, "uniform_draw", lambda *_: md.tensor([0, 1 - 2**-24], device))
    draw = mode(lambda low, high: ops.random_uniform(2, low, high, dtype=dtype, device=device))
    for low, high in [(0.0, 1.0), (-1.0, 0.0), (0.7, 0.9), (100.0, 101.0), (-3.0, -2.0)]:
        first, last = draw(low, high).numpy()
        if dtype == FLOAT32:  # The bounds are float32 too.
            low, high = np.float32([low, high])
        assert low <= float(first) < float(last) < high
        assert dtype == FLOAT64 or high <= float(np.nextafter(last, dtype.type(np.inf))) + 2**-23


@pytest.mark.parametrize("filled", [lambda x, fill: ops.where(x > 0, x, fill), lambda x, fill: x.at[x <= 0].set(fill)])
def test_a_large_number_as_a_mask_stays_finite_in_float16(device, mode, filled):
    @mode
    def masked(scores, fill):
        return ops.softmax(filled(scores, fill)), ops.where(scores < 0, -np.inf, scores)

    weights, infinite = masked(md.tensor([[-1, -1], [1, -1]], device, "float16"), -1e9)
    assert weights.tolist() == [[0.5, 0.5], [1, 0]] and infinite[1].tolist() == [1, -np.inf]


def test_where_keeps_a_large_number_beside_a_float16_scalar():
    condition, one = np.array([True, False]), np.float16(1)
    assert ops.where(condition, one, 1e9).tolist() == ops.where(~condition, 1e9, one).tolist() == [1, 1e9]
