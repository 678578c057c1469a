"""Ops of the user's own, and `md.check_gradients`."""

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from tests.support.arrays import assert_close, normal


def squared(slope):
    return ops.with_gradient(lambda dy, y, x: dy * x * slope)(lambda x: x * x)


def test_an_ops_own_rule_replaces_the_derived_one(device, mode):
    @ops.with_gradient(lambda dys, ys, x, other, factor: (dys[0] * -factor + dys[1], None))
    def reversed_gradient(x, other, factor):
        return x, ops.floor(x + other)

    @mode
    def run(x, other):
        with md.Tape() as tape:
            y, _ = reversed_gradient(x, other, factor=3)
            loss = (y + x).sum()
        return y, *tape.gradients(loss, [x, other]).values()

    results = run(md.tensor([1.5, 2.0], device), md.tensor([1.0, 1.0], device))
    assert [y.numpy().tolist() for y in results] == [[1.5, 2], [-2, -2], [0, 0]]


@pytest.mark.parametrize(
    ("rule", "message"), [(lambda dy, y, x: (dy, dy), "each of its 1"), (lambda dy, y, x: dy[0], "shape")]
)
def test_a_rule_that_does_not_fit_is_named(rule, message):
    with pytest.raises(md.MinidlError, match=f"gradient of exp .*{message}"):
        md.check_gradients(ops.with_gradient(rule)(ops.exp), normal(2, 3))


def test_a_variable_that_an_op_reads_behind_its_rules_back_is_refused():
    w = md.Variable(normal(3))
    with pytest.raises(md.MinidlError, match="as an input"):
        ops.with_gradient(lambda dy, y, x: dy * w)(lambda x: x * w)(normal(3))


def test_a_gradient_that_is_a_thousandth_off_is_caught():
    md.check_gradients(squared(2), normal(40, 50))
    with pytest.raises(md.MinidlError, match="gradient of input 0"):
        md.check_gradients(squared(2.002), normal(40, 50))


def test_checking_names_the_parameter_and_leaves_the_layer_as_it_was():
    class Faulty(layers.Dense):
        def forward(self, x):
            return ops.dropout(x, 0.5) @ self.weight.T + squared(1)(self.bias + 1)

    model = layers.Sequential(layers.BatchNorm(), Faulty(2))
    model.setup((3,))
    before, draw = model.state_dict(), ops.random_normal((3,))
    md.seed(0)
    with pytest.raises(md.MinidlError, match=r"parameter 1\.bias"):
        md.check_gradients(model, normal(4, 3))
    assert_close(ops.random_normal((3,)), draw, 0)
    for name, values in model.state_dict().items():
        np.testing.assert_array_equal(values, before[name], strict=True)


@pytest.mark.parametrize("is_looped", [False, True])
def test_a_keyword_that_needs_a_gradient_is_refused_and_a_constant_one_is_not(is_looped, mode):
    scaled = ops.with_gradient(lambda dy, y, x, by: dy * by)(lambda x, by: x * by)
    weight, three = md.Variable(2.0, device="reference"), md.tensor(3.0, "reference")

    def gradient(factor):
        with md.Tape() as tape:
            x, by = weight * 1, factor()
            loss = md.scan(lambda x, _: (scaled(x, by=by), None), x, length=1)[0] if is_looped else scaled(x, by=by)
        return tape.gradients(loss)[weight]

    assert mode(gradient)(lambda: three * 2).item() == 6
    assert mode(gradient)(lambda: ops.stop_gradient(weight * 3)).item() == 6
    with pytest.raises(md.MinidlError, match="keyword or a closure"):
        mode(gradient)(lambda: weight * 3)
