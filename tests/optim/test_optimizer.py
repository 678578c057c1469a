"""What every optimiser shares. The formulas are checked against PyTorch's elsewhere."""

import copy

import numpy as np
import pytest

import minidl as md
from minidl import optim
from minidl.core.loss_scale import loss_scale_of
from tests.support.arrays import assert_close, assert_same_state
from tests.support.training import batch, step_of, tiny_cnn


def test_a_step_updates_its_own_variables_and_skips_absent_and_frozen_ones():
    own, absent, frozen, foreign = (md.Variable(1.0) for _ in range(4))
    frozen.trainable = False
    sgd = optim.SGD([own, absent, frozen], lr=0.25, weight_decay=1)
    sgd.step({own: 1.0, frozen: 1.0, foreign: 1.0})
    assert [w.item() for w in (own, absent, frozen, foreign)] == [0.5, 1, 1, 1]
    with pytest.raises(md.MinidlError, match="another model"):
        sgd.step({foreign: 1.0})


def test_groups_have_their_own_options_and_the_schedule_advances_once(device, mode):
    a, b, c = (md.Variable(0.0, device=device) for _ in range(3))
    groups = [{"params": [a]}, {"params": [b], "momentum": 1}, {"params": [c], "lr": 10}]
    sgd = optim.SGD(groups, lr=lambda step: step + 1)
    step = mode(lambda: sgd.step({a: 1.0, b: 1.0, c: 1.0}))
    for _ in range(3):
        step()
    assert [w.item() for w in (a, b, c)] == [-6, -14, -30]


def test_the_rate_and_the_options_can_be_assigned_between_steps(device, mode):
    w = md.Variable(0.0, device=device)
    sgd = optim.SGD([w], lr=1)
    step, path = mode(lambda: sgd.step({w: 1.0})), []
    for name, value in [("lr", 1), ("lr", lambda step: step * 10), ("lr", 2), ("weight_decay", 1)]:
        setattr(sgd, name, value)
        step()
        path.append(w.item())
    assert path == [-1, -11, -13, 11]


def test_the_rate_can_be_an_argument_of_the_step(device, mode):
    w = md.Variable(1.0, device=device)
    sgd = optim.SGD([w], lr=1)

    @mode
    def step(lr):
        sgd.lr = lr
        sgd.step({w: 1.0})

    step(0.1)
    step(0.01)
    assert_close([w.item(), sgd.lr], [0.89, 0.01])


def test_two_optimisers_keep_separate_state_for_one_variable():
    w = md.Variable(0.0)
    for sgd in [optim.SGD([w], lr=1, momentum=0.9) for _ in range(2)]:
        sgd.step({w: 1.0})
    assert w.item() == -2


def test_a_loaded_state_continues_the_run():
    model, resumed = tiny_cnn(), tiny_cnn(seed=1)
    adam, resumed_adam = (optim.Adam(each.parameters(), optim.OneCycle(0.1, 10)) for each in (model, resumed))
    step_of(model, adam)(*batch(0))
    resumed.load_state_dict(model.state_dict())
    resumed_adam.load_state_dict(adam.state_dict())
    step_of(model, adam)(*batch(1))
    step_of(resumed, resumed_adam)(*batch(1))
    assert_same_state(resumed, model, 0)


@pytest.mark.parametrize("total", [1, 2, 4, 100])
def test_one_cycle_stays_within_its_bounds_and_at_its_last_rate(total):
    rates = list(map(optim.OneCycle(1.0, total), range(total + 3)))
    assert all(0 < rate <= 1 for rate in rates)
    assert rates[-4:] == pytest.approx([1 / 25e4] * 4)


def test_a_schedules_state_leaves_a_constant_rate_as_it_is():
    w = md.Variable(np.float32(1))
    scheduled, constant = optim.SGD([w], optim.CosineDecay(0.5, 1), 0.9), optim.SGD([w], 0.25, 0.9)
    scheduled.step({w: 1.0})
    constant.load_state_dict(scheduled.state_dict())
    assert constant.lr == 0.25
    assert constant.state_dict()["velocity.0"] == 1
    constant.load_state_dict(optim.SGD([w], 0.0, 0.9).state_dict())
    assert constant.lr == 0


def test_accumulated_batches_make_the_update_of_one_large_batch(device, mode):
    w, x = md.Variable(np.ones(3, "float32"), device=device), np.arange(24, dtype="float32").reshape(4, 2, 3)
    sgd, accumulator = optim.SGD([w], 0.5), optim.Accumulator()

    @mode
    def step(rows, last, max_norm):
        with md.Tape() as tape:
            loss = (w * rows).sum(1).mean()
        accumulator.add(tape.gradients(loss))
        if last:
            sgd.step(optim.clip_by_global_norm(accumulator.take(), max_norm))

    for number, rows in enumerate(x):
        step(rows, number % 2 == 1, 1e9 if number < 2 else 2.0)
    first, second = x.reshape(2, 4, 3).mean(1)
    assert w.numpy() == pytest.approx(1 - 0.5 * first - second / np.linalg.norm(second), rel=1e-6)


def test_the_loss_scale_moves_with_a_model_in_training(other_device):
    model, scales = md.layers.Dense(1), [loss_scale_of(each).scale for each in (md.device("cpu"), other_device)]
    with md.settings(precision="fp16"), md.Tape() as tape:
        loss = model(np.full((1, 1), 1e3, "float32")).astype("float32").sum()
    before = [scale.item() for scale in scales]
    scales[0].assign(4096)
    tape.gradients(loss)  # which overflows
    model.to_device(other_device)
    moved = scales[1].item()
    for scale, value in zip(scales, before, strict=True):
        scale.assign(value)
    assert moved == 2048


def test_a_deep_copy_of_a_model_with_its_optimiser_and_accumulator_goes_on_alike_and_apart():
    def step(w, adam, accumulator):
        accumulator.add({w: w * 3})
        adam.step(accumulator.take())
        accumulator.add({w: w - 5})
        return w.numpy()

    weight = md.Variable([1.0, -2.0])
    original = weight, optim.Adam([weight], lr=0.5), optim.Accumulator()
    step(*original)
    twin = copy.deepcopy(original)
    np.testing.assert_array_equal([step(*original) for _ in range(2)], [step(*twin) for _ in range(2)])
    assert_same_state(original[1].state_dict(), twin[1].state_dict())


def test_adams_state_stays_in_32_bits_when_its_weights_are_halved():
    dense = md.layers.Dense(1, bias=False).to_device("reference")
    dense.load_state_dict({"weight": [[0.0]]})
    adam = optim.Adam(dense.parameters(), lr=0.25)
    for dtype in ("float32", "float16"):
        adam.step({dense.as_type(dtype).weight: [[2.0**-10]]})
    assert dense.weight.item() == -0.5
