"""What every optimiser shares. The formulas are checked against PyTorch's elsewhere."""

import copy
import signal

import numpy as np
import pytest

import minidl as md
from minidl import optim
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


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize(
    "make",
    [
        lambda w: optim.SGD(w, 1e-4, momentum=0.5, weight_decay=1e-3),
        lambda w: optim.AdamW(w, 1e-4, weight_decay=1),
        lambda w: optim.RMSProp(w, 1e-5),
        lambda w: optim.AdaGrad(w, 2e-4),
    ],
    ids=["SGD", "AdamW", "RMSProp", "AdaGrad"],
)
def test_small_updates_of_16_bit_weights_add_up(device, mode, make, dtype):
    narrow, wide = (md.Variable(md.tensor([1.0], dtype=each), device=device) for each in (dtype, "float32"))
    optimizer = make([narrow, wide])
    step = mode(lambda: optimizer.step({narrow: [1.0], wide: [1.0]}))
    for _ in range(100):
        step()
    assert narrow.item() == wide.astype(dtype).item() < 1
    narrow.assign(3)
    step()
    assert narrow.item() == 3


def test_a_state_keeps_what_16_bit_weights_cannot_and_loads_for_either_type():
    def trained(dtype, steps, state=None):
        sgd = optim.SGD([w := md.Variable(md.tensor(1.0, dtype=dtype))], 2**-10)
        if state:
            sgd.load_state_dict(state)
        for _ in range(steps):
            sgd.step({w: 1.0})
        return w.item(), sgd.state_dict()

    narrow, wide = trained("bfloat16", 2)[1], trained("float32", 2)[1]
    assert trained("bfloat16", 2, narrow)[0] == 1 - 2**-8
    assert trained("bfloat16", 2, wide)[0] == 1
    assert trained("float32", 2, narrow)[0] == 1 - 2**-9


@pytest.mark.parametrize(
    ("size", "dtype"), [(1e19, "float32"), (8e37, "float32"), (1e-30, "float32"), (1e200, "float64"), (16e3, "float16")]
)
def test_clipping_neither_overflows_nor_underflows(device, mode, size, dtype):
    a, b = (md.Variable(np.zeros(1, dtype), device=device) for _ in range(2))
    most = min(size, 1.0)

    @mode
    def clipped(*gradients):
        grads = dict(zip((a, b), gradients, strict=True))
        return optim.global_norm(grads), *optim.clip_by_global_norm(grads, most).values()

    norm, *found = clipped(*(md.tensor(np.array([n * size], dtype), device) for n in (3, 4)))
    assert_close([g.item() for g in found], [0.6 * most, 0.8 * most], 1e-3 if dtype == "float16" else 1e-5)
    assert size == 8e37 or norm.item() == pytest.approx(5 * size, rel=1e-6, abs=0)


def test_each_groups_rate_and_options_can_be_read_and_set(device, mode):
    a, b = (md.Variable(0.0, device=device) for _ in range(2))
    sgd = optim.SGD([{"params": [a]}, {"params": [b], "lr": 10}], lr=1)
    step = mode(lambda: sgd.step({a: 1.0, b: 1.0}))
    step()
    sgd.lr, sgd.param_groups[1]["lr"] = 2, 20
    step()
    assert [(group["lr"], group["params"][0].item()) for group in sgd.param_groups] == [(2, -3), (20, -30)]
    sgd.param_groups[0]["lr"] *= 2
    sgd.param_groups[1]["weight_decay"] = 1
    step()
    assert (a.item(), b.item(), sgd.param_groups[0]["weight_decay"]) == (-7, 550, 0)
    with pytest.raises(md.MinidlError, match="param_groups"):
        sgd.lr = 0.1
    resumed = optim.SGD([{"params": [a]}, {"params": [b]}], lr=1)
    resumed.load_state_dict(sgd.state_dict())
    assert [group["lr"] for group in resumed.param_groups] == [4, 20]


def test_the_only_groups_rate_is_the_optimisers():
    sgd = optim.SGD([md.Variable(0.0)], lr=1)
    sgd.param_groups[0]["lr"] = 2
    assert sgd.lr == 2
    sgd.lr = 3
    assert sgd.param_groups[0]["lr"] == 3


def test_an_accumulator_weighs_batches_by_their_counts(device, mode):
    w, accumulator = md.Variable(0.0, device=device), optim.Accumulator()
    add = mode(lambda gradient, count: accumulator.add({w: gradient}, count=count))
    for gradient, count in [(1.0, 3), (5.0, 1.0), (np.nan, md.tensor(0, device))]:
        add(gradient, count)
    assert mode(accumulator.take)()[w].item() == 2
    with pytest.raises(md.MinidlError, match="count"):
        accumulator.add({w: 1.0}, count=-1)


@pytest.mark.parametrize("together", [True, False], ids=["one function", "three functions"])
def test_a_head_that_no_accumulated_batch_used_stays_still(device, mode, together):
    body, head, plain = (md.Variable(0.0, device=device) for _ in range(3))
    sgd, accumulator = optim.SGD([body, head, plain], lr=1, momentum=0.5), optim.Accumulator()
    inner = (lambda function: function) if together else mode
    add = inner(lambda used, slope: accumulator.add({body: 1.0} | ({head: slope} if used else {})))
    take, update = inner(lambda: optim.clip_by_global_norm(accumulator.take(), 9)), inner(sgd.step)

    def step(used, slope):
        add(used, slope)
        update(take())

    step, path = mode(step) if together else step, []
    for used, slope in [(True, 1.0), (False, 1.0), (False, 1.0), (True, 0.0), (False, 1.0)]:
        step(used, slope)
        path.append(head.item())
    assert path == [-1, -1, -1, -1.5, -1.5]  # A gradient of 0 is one, and lets the momentum act.
    sgd.step({head: 1.0})
    assert head.item() == -2.75


def test_ctrl_c_at_any_launch_or_copy_leaves_all_of_a_step_or_none(mode, monkeypatch):
    device, calls, interrupt_at = md.device("reference"), [], None

    def interrupting(function):
        def call(*arguments):
            calls.append(function)
            if len(calls) == interrupt_at:
                signal.raise_signal(signal.SIGINT)
            return function(*arguments)

        return call

    bind = device.bind
    monkeypatch.setattr(device, "bind", lambda *arguments: interrupting(bind(*arguments)))
    monkeypatch.setattr(device, "copy", interrupting(device.copy))
    weights = [md.Variable(np.zeros(n, "float32"), device=device) for n in (1, 2, 3)]
    sgd = optim.SGD(weights, lr=1, momentum=1)
    step = mode(lambda: sgd.step({w: np.ones(w.shape, "float32") for w in weights}))
    for _ in range(2):
        calls.clear()
        step()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        for interrupt_at in range(1, len(calls) + 1):  # noqa: B007 - `interrupting` reads it
            calls.clear()
            with pytest.raises(KeyboardInterrupt):
                step()
            state = sgd.state_dict()
            steps = int(state["steps"])
            assert [state[f"velocity.{n}"][0] for n in range(3)] == [steps] * 3
            assert [w.numpy()[0] for w in weights] == [-steps * (steps + 1) / 2] * 3
        assert steps > 2
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, previous)


def test_a_compiled_update_learns_that_its_gradients_may_stand_for_none_or_have_overflowed():
    body, head = md.Variable([[0.0]]), md.Variable([[0.0]])
    sgd, accumulator = optim.SGD([body, head], lr=1, momentum=0.5), optim.Accumulator()
    update, one = md.compile(sgd.step), md.tensor([[1.0]])

    @md.compile
    def gradients(*used):
        accumulator.add(dict.fromkeys(used, one))
        return accumulator.take()

    for used in [(body, head), (body,)]:
        update(gradients(*used))
    assert (body.item(), head.item()) == (-2.5, -1)
    with md.settings(precision="fp16"), md.Tape() as tape:
        loss = (one @ body + one @ head).sum() * 1e9
    update(tape.gradients(loss))
    assert (body.item(), head.item()) == (-2.5, -1)


def test_clipping_takes_integers_as_floats_and_one_number_as_its_bound():
    w = md.Variable([0.0, 0.0], device="reference")
    np.testing.assert_allclose(optim.clip_by_global_norm({w: np.array([3, 4])}, 1)[w].numpy(), [0.6, 0.8], rtol=1e-5)
    with pytest.raises(md.MinidlError, match="max_norm must be a number"):
        optim.clip_by_global_norm({w: w}, w + 1)


def test_a_schedule_counts_an_integer_tensors_steps_in_floats():
    assert optim.ExponentialDecay(1, 2)(md.tensor(70, "reference")).item() == 2.0**70


def test_small_updates_by_two_optimisers_of_one_16_bit_weight_add_up():
    weight = md.Variable(md.tensor(1.0, "reference", "bfloat16"))
    for sgd in [optim.SGD([weight], 0.001), optim.SGD([weight], 0.001)] * 50:
        sgd.step({weight: 1.0})
    assert weight.item() == pytest.approx(0.9, abs=0.002)


def test_the_state_of_variables_outside_layers_is_loaded_by_their_names(tmp_path):
    a, b, c = (md.Variable(0.0, device="reference") for _ in range(3))
    saved, loaded = optim.SGD([a, b, c], 0.1, 0.9), optim.SGD([c, a, b], 0.1, 0.9)
    saved.step({a: 1.0, b: 2.0, c: 3.0})
    md.save({"a": a, "others": {"b": b, "c": c}, "sgd": saved}, tmp_path / "run")
    md.load({"a": a, "others": {"b": b, "c": c}, "sgd": loaded}, tmp_path / "run")
    assert [loaded.state_of(x)["velocity"].item() for x in (a, b, c)] == [1, 2, 3]


def test_a_frozen_weight_takes_no_state_to_save_or_to_load(tmp_path):
    frozen, trained = (md.Variable(np.ones(size, np.float32), device="reference") for size in (10_000, 1))
    frozen.trainable = False
    adam = optim.Adam([frozen, trained], 0.5)
    adam.step({trained: np.ones(1)})
    md.save({"frozen": frozen, "trained": trained, "adam": adam}, tmp_path / "run")
    assert sum(x.size for x in md.load(tmp_path / "run")["adam"].values()) < 10

    loaded = optim.Adam([trained, frozen], 0.5)
    md.load({"frozen": frozen, "trained": trained, "adam": loaded}, tmp_path / "run")
    assert not any(frozen._slots.values()) and loaded.state_of(trained)["count"].item() == 1
    frozen.trainable = True
    loaded.step({frozen: np.ones(10_000)})
    md.load({"frozen": frozen, "trained": trained, "adam": loaded}, tmp_path / "run")
    assert not any(slot.any() for slot in loaded.state_of(frozen).values())


def test_a_warm_up_may_have_no_steps():
    assert [optim.WarmUp(optim.ExponentialDecay(1, 0.5), 0)(n) for n in range(3)] == [1, 0.5, 0.25]
