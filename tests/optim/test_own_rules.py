"""Optimisers of the user's own, their rates, and averages of the weights."""

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim

MODES = pytest.mark.parametrize("wrap", [lambda step: step, md.compile], ids=["plain", "compiled"])


def weight(*values):
    return md.Variable(np.array([values], np.float32), device="reference")


class Rows(optim.Optimizer):
    def __init__(self, params, lr, gain=1.0):
        super().__init__(params, lr, gain=gain)

    def state_shapes(self, shape, options):
        return {"total": shape[:1], "count": int}

    def update(self, weight, gradient, lr, state, gain):
        total, count = state["total"] + gradient.sum(1), state["count"] + 1
        return weight - lr * gain * (total / count)[:, None], {"total": total, "count": count}


@MODES
def test_a_subclass_has_groups_state_and_checkpoints(wrap, tmp_path):
    def made():
        a, b = weight(0, 0), weight(0)
        rows = Rows([{"params": [a]}, {"params": [b], "gain": 10.0}], lr=lambda n: 1 + n)
        return a, b, rows, wrap(lambda g: rows.step({a: g, b: g[:, :1]}))

    a, b, rows, step = made()
    step(np.float32([[1, 2]]))
    assert (a.numpy().tolist(), b.item(), rows.current_lr, rows.state_of(a)["total"].item()) == ([[-3, -3]], -10, 2, 3)
    md.save({"rows": rows}, tmp_path / "rows")
    a, b, rows, step = made()
    md.load({"rows": rows}, tmp_path / "rows")
    rows.gain = 3.0
    step(np.float32([[3, 4]]))
    assert (a.numpy().tolist(), b.item()) == ([[-30, -30]], -40)


@pytest.mark.parametrize(
    "result", [lambda w: w, lambda w: (w, {"other": w}), lambda w: (w.sum(), {}), lambda w: (w, {"total": w})]
)
def test_a_rule_that_returns_something_else_is_an_error_and_changes_nothing(result):
    class Wrong(Rows):
        def update(self, weight, gradient, lr, state, gain):
            return result(weight - 1)

    with pytest.raises(md.MinidlError, match="update"):
        Wrong([w := weight(1, 1)], 0.1).step({w: w})
    assert w.numpy().tolist() == [[1, 1]]


def test_a_subclass_may_write_step_but_not_lose_its_state():
    class Halving(optim.Optimizer):
        def step(self, grads):
            for group in self.param_groups:
                for w in group["params"]:
                    self.last = {w: grads[w] * 1}
                    w.assign(w - group["lr"] * ops.tanh(grads[w] * 100))

    halving = Halving([w := weight(1)], 0.5)
    halving.step({w: w})
    assert w.item() == 0.5
    with pytest.raises(md.MinidlError, match=r"Halving\.last holds a tensor"):
        halving.state_dict()


def test_each_group_tells_its_current_rate():
    a, b = weight(1), weight(1)
    sgd = optim.SGD([{"params": [a], "lr": 0.5}, {"params": [b]}], optim.StepDecay(1.0, 1, 0.25))
    sgd.step({a: a, b: b})
    assert [sgd.current_lr, *(group.current_lr for group in sgd.param_groups)] == [0.25, 0.5, 0.25]
    with pytest.raises(md.MinidlError, match="one group only"):
        sgd.add_param_group({"params": [a]})
    assert len(sgd.param_groups) == 2


@MODES
@pytest.mark.parametrize("decay", [0, 0.5, 1])
def test_an_average_weights_each_step_by_its_age(wrap, decay, tmp_path):
    model = layers.Sequential(layers.Dense(1), layers.BatchNorm()).to_device("reference")
    model.setup((1,))
    average = optim.WeightAverage(model, decay)

    @wrap
    def step(value):
        model[0].bias.assign(value)
        model[1].running_mean.assign(-value)
        average.update(model)

    for value in (8.0, 2.0, 5.0):
        step(value)
    expected = np.average([8, 2, 5], weights=[decay**2, decay, 1])
    assert average.model[0].bias.item() == pytest.approx(expected)
    assert average(np.zeros((1, 1), np.float32)).item() == pytest.approx(2 * expected, rel=1e-4)
    md.save(average, tmp_path / "average")
    md.load(resumed := optim.WeightAverage(model, decay), tmp_path / "average")
    resumed.update(model)
    expected = np.average([8, 2, 5, 5], weights=[decay**3, decay**2, decay, 1])
    assert resumed.model[0].bias.item() == pytest.approx(expected)


def test_an_average_of_16_bit_weights_keeps_small_changes_and_follows_the_model():
    model = layers.LayerNorm(1).as_type("bfloat16")
    average = optim.WeightAverage(model, 1)
    model.to_device("reference")
    for value in (256, 258):
        model.weight.assign(value)
        average.update(model)
    assert (average.model.weight.item(), average.model.weight.device) == (257, model.weight.device)


@MODES
def test_a_rule_may_pass_one_part_of_its_state_on_to_another(wrap):
    class Delayed(optim.Optimizer):
        def state_shapes(self, shape, options):
            return {"last": shape, "older": shape}

        def update(self, weight, gradient, lr, state):
            return state["older"], {"last": gradient, "older": state["last"]}

    w, seen = weight(9), []
    delayed = Delayed([w], 1.0)
    step = wrap(lambda g: delayed.step({w: g}))
    for value in (1, 2, 3, 4):
        step(np.float32([[value]]))
        seen.append(w.item())
    assert seen == [0, 0, 1, 2]


def test_an_average_keeps_the_infinities_of_a_mask():
    model = layers.Identity()
    model.mask = md.Variable(np.float32([0, -np.inf]), trainable=False, device="reference")
    average = optim.WeightAverage(model)
    for _ in range(2):
        average.update(model)
    assert average.model.mask.tolist() == [0, -np.inf]
