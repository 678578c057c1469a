"""The ways in which replaying a compiled step, or moving its model, could differ from plain running in one place."""

import weakref

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from tests.support.arrays import assert_close, assert_same_state, normal
from tests.support.training import SAMPLE, batch, step_of, tiny_cnn


def trainee(device, mode=lambda function: function):
    model = tiny_cnn(device)
    return model, mode(step_of(model, optim.Adam(model.parameters(), lr=0.01)))


def test_an_adam_step_a_move_and_another_step_equal_two_steps_in_one_place(other_device, mode):
    (moved, step), (stayed, plain_step) = trainee("cpu", mode), trainee("cpu")
    step(*batch(0))
    moved.to_device(other_device)
    assert step(*batch(1)).device is other_device
    for number in range(2):
        plain_step(*batch(number))
    assert_same_state(moved, stayed, 1e-4)


@pytest.mark.parametrize("start_away", [False, True], ids=["from_cpu", "to_cpu"])
def test_a_model_trained_there_and_back_follows_the_run_that_never_moved(other_device, mode, start_away):
    home, away = (other_device, "cpu") if start_away else ("cpu", other_device)
    (moved, step), (stayed, plain_step) = trainee(home, mode), trainee("cpu")
    for number, place in enumerate([home] * 3 + [away] * 3 + [home] * 3):
        moved.to_device(place)
        loss = step(*batch(number))
        assert loss.device == place
        assert_close(loss, plain_step(*batch(number)), 1e-4)
    assert_same_state(moved, stayed, 1e-4)


def test_a_step_follows_a_replaced_head(device, mode):
    def run(mode):
        model, step = trainee(device, mode)
        losses = [step(*batch(0)).item()]
        model[-1] = layers.Dense(3)
        return model, [*losses, *(step(*batch(number)).item() for number in (1, 2))]

    (model, losses), (plain, plain_losses) = run(mode), run(lambda function: function)
    assert model[-1].weight.device is device
    assert_close(losses, plain_losses, 1e-4)
    assert_same_state(model, plain, 1e-4)


def test_a_layer_moved_before_it_is_built_makes_its_variables_there(other_device, mode):
    model = layers.Sequential(layers.Convolution(4, 3), layers.BatchNorm()).to_device(other_device)
    assert mode(model)(batch()[0]).device is other_device
    assert [variable.device for variable in model.variables()] == [other_device] * 6


def test_dropout_draws_a_new_mask_each_call_and_reseeding_restarts_them(device, mode):
    def masks(dropout):
        md.seed(5)
        return [dropout(np.ones((2, 3, 4, 5), np.float32)).numpy().tobytes() for _ in range(3)]

    dropout = mode(layers.Dropout().to_device(device))
    first = masks(dropout)
    assert len(set(first)) == 3
    assert masks(dropout) == first
    assert masks(layers.Dropout().to_device("reference")) == first


def test_a_new_learning_rate_reaches_the_step(device, mode):
    w = md.Variable(1.0, device=device)
    sgd = optim.SGD([w], lr=0.1)
    step = mode(lambda: sgd.step({w: np.float32(1)}))
    step()
    sgd.lr = 0.01
    step()
    assert w.item() == pytest.approx(0.89)


@pytest.mark.parametrize("kind", [int, float])
def test_python_numbers_give_different_results_and_none_is_overwritten(device, mode, kind):
    x = md.tensor([1.0, 10.0], device)
    scaled = mode(lambda n: x * n)
    results = [scaled(kind(n)) for n in (1, 2, 3)]
    assert [result.numpy().tolist() for result in results] == [[1, 10], [2, 20], [3, 30]]


def test_a_short_last_batch_equals_eager(device, mode):
    def run(device, mode):
        md.seed(0)
        model = layers.Sequential(layers.Flatten(), layers.Dense(3)).to_device(device)
        model.setup(SAMPLE)
        step, (x, labels) = mode(step_of(model, optim.SGD(model.parameters(), 0.1))), batch(size=5)
        return model, [step(x[start : start + 4], labels[start : start + 4]).item() for start in (0, 4, 0, 4)]

    (model, losses), (plain, plain_losses) = run(device, mode), run("reference", lambda function: function)
    assert_close(losses, plain_losses)
    assert_same_state(model, plain)


def test_after_a_larger_model_and_a_load_the_results_come_from_the_loaded_weights(device, mode):
    model, checkpoint, x = tiny_cnn(device).eval(), tiny_cnn("reference", seed=1).eval(), batch()[0]
    predict = mode(model)
    before = predict(x).numpy()
    larger = layers.Sequential(layers.Convolution(32, 3), layers.ReLU()).to_device(device)
    assert ops.sum(mode(larger)(normal(8, 8, 16, 16))).item() > 0
    model.load_state_dict(checkpoint.state_dict())
    assert_close(predict(x), checkpoint(x))
    assert not np.allclose(before, checkpoint(x).numpy())


def test_large_arguments_and_results_are_not_copied_on_the_cpu(monkeypatch):
    compiled, cpu = md.compile(lambda x, y: ((x + y).T, x, (x * 2)[1:])), md.device("cpu")
    arrays = [np.random.default_rng(seed).random((256, 256), "float32") for seed in range(3)]
    calls = [
        (arrays[0], md.tensor(arrays[1])),
        (arrays[1], md.tensor(arrays[2]).T),
        (arrays[2].T, md.tensor(arrays[0])),
    ]
    for (x, y), results in zip(calls, [compiled(*call) for call in calls], strict=True):
        for got, right in zip(results, ((x + y.numpy()).T, x, (x * 2)[1:]), strict=True):
            np.testing.assert_array_equal(got, right)
    add = md.compile(md.ops.add)
    add(*calls[0])
    monkeypatch.setattr(cpu, "copy", None)
    monkeypatch.setattr(cpu, "write", None)
    alive = weakref.ref(fresh := arrays[2].copy())
    np.testing.assert_array_equal(add(fresh, calls[0][1]), arrays[2] + arrays[1])
    del fresh
    assert alive() is None


def test_a_weight_that_another_library_writes_is_not_read_from_an_old_copy():
    layer, x = layers.Dense(2), np.ones((1, 2), np.float32)
    compiled = md.compile(layer.eval())
    with md.settings(precision="bf16"):
        compiled(x)
        shared = np.from_dlpack(layer.weight)
        for value in (1, 2):
            shared[:] = value
            assert compiled(x).tolist() == layer(x).tolist() == [[2 * value] * 2]
