"""Dynamic loss scaling under fp16."""

import copy

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from minidl.core.loss_scale import INITIAL_SCALE, STEPS_TO_DOUBLE
from tests.support.arrays import assert_same_state

ONE = np.ones((1, 1), np.float32)


def fp16_step(w, factor, mode):
    sgd = optim.SGD([w], lr=1)

    @mode
    def step():
        with md.settings(precision="fp16"), md.Tape() as tape:
            loss = ops.linear(ONE, w).sum() * factor
        gradients = tape.gradients(loss)
        sgd.step(gradients)
        return gradients[w]

    return step


def scale_of(w):
    return w._loss_scale.scale.item(), w._loss_scale.good_steps.item()


def test_fp16_returns_unscaled_gradients_that_would_have_rounded_to_zero(device, mode):
    assert np.float16(2.0**-30) == 0
    assert fp16_step(md.Variable([[1.0]], device=device), 2.0**-30, mode)().item() == 2.0**-30


def test_an_fp16_overflow_skips_the_update_and_halves_the_scale(device, mode):
    w = md.Variable([[3.0]], device=device)
    step = fp16_step(w, 1.0, mode)
    step()
    assert (w.item(), scale_of(w)) == (3, (INITIAL_SCALE / 2, 0))
    step()
    assert (w.item(), scale_of(w)) == (2, (INITIAL_SCALE / 2, 1))


def test_the_loss_scale_doubles_after_a_long_run_of_good_steps(device, mode):
    step = fp16_step(w := md.Variable([[3.0]], device=device), 2.0**-10, mode)
    step()
    w._loss_scale.good_steps.assign(STEPS_TO_DOUBLE - 1)
    step()
    assert scale_of(w) == (2 * INITIAL_SCALE, 0)


def test_one_models_overflows_leave_anothers_gradients_alone(device, mode):
    failing, other = (layers.Dense(1).to_device(device) for _ in range(2))

    @mode
    def gradients(models, factor):
        with md.settings(precision="fp16"), md.Tape() as tape:
            loss = sum(model(ONE).sum() for model in models) * factor
        return tape.gradients(loss)

    gradients((failing, other), 2.0**-10)  # Having met in one backward pass, they still share no scale.
    for _ in range(17):
        gradients((failing,), 1e9)
    assert scale_of(failing.weight) == scale_of(failing.bias) == (1, 0)
    assert gradients((other,), 2.0**-30)[other.weight].item() == 2.0**-30


def test_the_loss_scale_goes_with_a_model_that_is_moved_or_copied(other_device):
    fp16_step(w := md.Variable([[3.0]]), 4.0, lambda step: step)()
    twin = copy.deepcopy(w)
    fp16_step(w.to_device(other_device), 4.0, lambda step: step)()
    assert (scale_of(w)[0], scale_of(twin)[0]) == (INITIAL_SCALE / 4, INITIAL_SCALE / 2)


class Counting(layers.Layer):
    """A user's layer with a statistic of its own."""

    def build(self, input_shape):
        self.total = self.parameter((), layers.init.zeros, trainable=False)

    def forward(self, x):
        self.total.assign(self.total + x.sum())
        return x


@pytest.mark.parametrize(("size", "factor"), [(1e6, 1e-3), (1.0, 1e9)], ids=["in forward", "in backward"])
def test_a_skipped_step_changes_nothing(device, mode, size, factor):
    model = layers.Sequential(layers.Dense(2), Counting(), layers.BatchNorm(), layers.Dense(1)).to_device(device)
    model.setup((1,))
    adam = optim.Adam(model.parameters())

    @mode
    def step(x, factor):
        with md.settings(precision="fp16"), md.Tape() as tape:
            loss = (model(x) + model(x)).mean() * factor
        adam.step(tape.gradients(loss))

    x = np.float32([[1], [2]])
    step(x, 1e-3)
    before = model.state_dict(), adam.state_dict()
    assert before[0]["1.total"] and before[0]["2.running_mean"].all() and before[1]["steps"] == 1
    step(x * size, factor)
    assert_same_state(model, before[0], 0)
    assert_same_state(adam, before[1], 0)


def test_an_overflow_in_forward_alone_leaves_the_running_statistics_finite(device, mode):
    norm = layers.BatchNorm().to_device(device)
    mode(norm)(md.tensor([[np.inf], [1]], device, "float16"))
    assert (norm.running_mean.item(), norm.running_var.item()) == (0, 1)


@pytest.mark.parametrize("overflowing", range(3))
def test_a_skipped_step_undoes_the_statistics_of_all_its_accumulated_batches(device, mode, overflowing):
    model = layers.Sequential(Counting(), layers.Dense(2), layers.BatchNorm(), layers.Dense(1)).to_device(device)
    model.setup((1,))
    sgd, accumulator = optim.SGD(model.parameters(), 0.1), optim.Accumulator()

    @mode
    def add(factor):
        with md.settings(precision="fp16"), md.Tape() as tape:
            loss = model(np.float32([[1], [2]])).mean() * factor
        accumulator.add(tape.gradients(loss))

    update = mode(lambda: sgd.step(accumulator.take()))

    def step(overflowing=None):
        for batch in range(3):
            add(1e9 if batch == overflowing else 1e-3)
        update()

    for steps in (0, 1):
        before = model.state_dict()
        step(overflowing)
        assert_same_state(model, before, 0)
        step()
        assert model[0].total.item() == 9 * (steps + 1)
    add(1e-3)
    model[0].total.assign(100)  # What is loaded in the middle of a step is not undone.
    step(overflowing)
    assert model[0].total.item() == 100


def test_a_skipped_step_keeps_the_statistics_of_another_optimisers_good_one(device):
    first, second = (layers.Sequential(Counting(), layers.Dense(1)).to_device(device) for _ in range(2))
    for trained, factor in ((first, 1e-3), (second, 1e9)):
        with md.settings(precision="fp16"), md.Tape() as tape:
            loss = second(first(ONE)).sum() * factor
        optim.SGD(trained.parameters(), 0.1).step(tape.gradients(loss))
    assert first[0].total.item() == 1
