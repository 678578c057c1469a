"""Staged kernels: what takes one launch, what must not, and that the results are those of the plain functions."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from tests.support.arrays import assert_close, normal
from tests.support.watching import poisoned


def launches_when_checked(function, arrays, device, tolerance=2e-5):
    """Compare the compiled function with the plain one in float64, and return its launches."""
    tensors, compiled = [md.tensor(array, device) for array in arrays], md.compile(function)
    with poisoned(device):
        results = compiled(*tensors)
    expected = function(*(md.tensor(array.astype(np.float64), "reference") for array in arrays))
    for got, exact in zip(
        *([each] if isinstance(each, md.Tensor) else each for each in (results, expected)), strict=True
    ):
        got, exact = (each.numpy().astype(np.float64) for each in (got, exact))
        np.testing.assert_allclose(got, exact, rtol=0, atol=tolerance * np.nanmax(np.abs(exact)))
    return compiled.explain(*tensors).launches


def own_softmax(x, axis=-1):
    powers = ops.exp(x - x.max(axis, keepdims=True))
    return powers / powers.sum(axis, keepdims=True)


def own_softmax_without_keepdims(x):
    powers = ops.exp(x - x.max(-1)[..., None])
    return powers / powers.sum(-1).reshape(*x.shape[:-1], 1)


def own_layer_norm(x, axis=-1):
    centred = x - x.mean(axis, keepdims=True)
    return centred / ops.sqrt((centred**2).mean(axis, keepdims=True) + 1e-5)


def own_rms_norm(x):
    return x / ops.sqrt((x * x).mean(-1, keepdims=True) + 1e-6)


def layer_norm(x):
    return ops.layer_norm(x, x.shape[-1])


ROW_WISE = [
    ops.softmax,
    ops.log_softmax,
    layer_norm,
    own_softmax,
    own_softmax_without_keepdims,
    own_layer_norm,
    own_rms_norm,
]


@pytest.mark.parametrize("function", ROW_WISE)
@pytest.mark.parametrize("shape", [(5, 197), (2, 3, 197, 300)])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_softmax_or_a_norm_takes_one_launch(device, function, shape, transposed):
    def forward(x):
        return function(x.transpose(*range(x.ndim - 2), -1, -2) if transposed else x)

    assert len(launches_when_checked(forward, [normal(*shape)], device)) == 1


@pytest.mark.parametrize("function", [ops.softmax, own_layer_norm])
@pytest.mark.parametrize("axis", [0, 1, 2, (0, 2)])
def test_rows_along_any_axes_take_one_launch(device, function, axis):
    assert len(launches_when_checked(lambda x: function(x, axis), [normal(7, 300, 197)], device)) == 1


def input_gradient(function):
    def gradient(x, by_result):
        with md.Tape() as tape:
            total = (function(tape.watch(x)) * by_result).sum()
        return tape.gradients(total, [x])[x]

    return gradient


@pytest.mark.parametrize(
    "function", [ops.softmax, ops.log_softmax, layer_norm, own_softmax, own_layer_norm, own_rms_norm]
)
@pytest.mark.parametrize("shape", [(5, 197), (3, 197, 300)])
def test_the_input_gradient_takes_one_launch(device, function, shape):
    arrays = [normal(*shape), normal(*shape, seed=1)]
    assert len(launches_when_checked(input_gradient(function), arrays, device)) == 1


@pytest.mark.parametrize("function", [ops.softmax, layer_norm, own_layer_norm, own_rms_norm])
def test_between_two_products_it_takes_one_launch_each_way(device, function):
    def between(inner):
        arrays = [normal(3 * 197, 300) / 4, normal(3 * 197, 300, seed=1), normal(300, 300, seed=2) / 16]

        def gradient(x, by_result, w):
            return input_gradient(lambda x: ops.square(inner(x @ w) @ w))(x, by_result)

        return sum(not launch.operations for launch in launches_when_checked(gradient, arrays, device))

    assert between(function) <= between(lambda x: x) + 2


def test_a_residual_sum_and_a_cast_join_the_norm(device):
    def block(x, branch, weight, bias):
        total = x + branch
        return total, ops.layer_norm(total, 300, weight, bias).reshape(-1, 300).astype("bfloat16")

    arrays = [normal(3, 197, 300), normal(3, 197, 300, seed=1), normal(300), normal(300, seed=1)]
    (launch,) = launches_when_checked(block, arrays, device, tolerance=2**-7)
    assert launch.bytes_moved == pytest.approx(3.5 * arrays[0].nbytes, rel=0.01)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_row_statistic_is_a_side_output(device, axis):
    def function(x):
        top = x.max(axis, keepdims=True)
        log_sum = ops.log(ops.exp(x - top).sum(axis, keepdims=True)) + top
        return ops.exp(x - log_sum), log_sum.reshape(-1), x.mean(axis)

    assert len(launches_when_checked(function, [normal(197, 300)], device)) == 1


def test_a_nan_spoils_its_own_row_and_no_other(device):
    x = normal(9, 197)
    x[2, 5], x[4, 196], x[6, :100] = np.nan, np.nan, -np.inf
    for axis in (0, 1):
        with np.errstate(invalid="ignore"):
            launches_when_checked(lambda x, axis=axis: ops.softmax(x, axis), [x], device)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: x - x.max(1),  # Without keepdims, a square's row maxima meet its columns.
        lambda x: (x * x).sum(1)[:, None] + (x * x).sum(1),  # Squared distances pair each row with every other.
        lambda x: x.max(1, keepdims=True).T - x.max(1, keepdims=True),
        lambda x: own_softmax(x)[:, None] * own_softmax(x),
        lambda x: own_softmax(x)[:, :, None] * own_softmax(x)[:, None, :],
        lambda x: x - x.mean(1, keepdims=True)[::-1],
        lambda x: (x - x.mean(1, keepdims=True)).transpose() + x.max(1, keepdims=True),
        lambda x: x - x.mean(1, keepdims=True) - x.mean(0, keepdims=True),
        lambda x: [own_softmax(x), own_softmax(own_softmax(x)[:, ::-1] * 9)],
        lambda x: own_softmax(x) * (own_softmax(x) @ x),
        lambda x: [x * 2, ops.take(x * 2, np.arange(64)[::-1].copy(), axis=0) / (x * 2).max(1, keepdims=True)],
    ],
)
def test_values_that_cross_rows_are_still_right(device, function):
    launches_when_checked(function, [normal(64, 64)], device)


@pytest.mark.parametrize("shape, axis", [((3, 300_007), 1), ((256, 3, 28, 28), (0, 2, 3))])
def test_few_long_rows_keep_their_split_reductions(device, shape, axis):
    launches = launches_when_checked(lambda x: own_layer_norm(x, axis), [normal(*shape)], device)
    assert len(launches) > 1 and launches[0].workspace_bytes


def test_a_variable_is_not_overwritten_between_stages(device):
    start = normal(5, 197)
    kept, normalised = md.Variable(start, device=device), md.Variable(start, device=device)

    @md.compile
    def update():
        doubled = kept * 2
        normalised.assign(own_layer_norm(doubled) + kept)
        kept.assign(doubled)

    update()
    assert_close(normalised, own_layer_norm(md.tensor(start * 2, "reference")) + start)
    assert_close(kept, start * 2)
