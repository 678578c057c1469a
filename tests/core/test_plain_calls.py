"""A plain call that was seen before is a lookup and a launch, and still follows whatever its choice depends on."""

import gc
import struct
import weakref
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import numpy as np
import pytest

import minidl as md
from minidl import extend, layers, ops
from minidl.core import dispatch, plan
from minidl.core.device import Buffer, in_order
from minidl.core.elementwise import Elementwise
from minidl.core.relocation import Relocatable, relocated
from minidl.devices.cpu import isa, memory
from minidl.devices.cpu.device import CpuDevice
from minidl.support.context import without_collecting
from minidl.support.errors import ArgumentError


def normal(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def test_a_step_that_was_seen_before_checks_chooses_binds_and_allocates_nothing(device):
    model = md.layers.Sequential(md.layers.Convolution(8, 3), md.layers.ReLU(), md.layers.Dense(5))
    twin = md.layers.Sequential(md.layers.Convolution(8, 3), md.layers.ReLU(), md.layers.Dense(5))
    model.to_device(device).setup((8, 6, 6))
    twin.to_device("reference").load_state_dict(model.state_dict())

    def step(model, seed):
        y = model(normal(2, 8, 6, 6, seed=seed))
        dx, gradients = model.backward(normal(*y.shape, seed=seed))
        return [each.numpy() for each in (y, dx, *gradients.values())]

    step(model, 1)
    with (
        mock.patch.object(dispatch, "_checked", wraps=dispatch._checked) as checked,
        mock.patch.object(device, "choose", side_effect=AssertionError),
        mock.patch.object(device, "bind", side_effect=AssertionError),
        mock.patch.object(memory.Recycler, "_new_block", side_effect=AssertionError),
    ):
        found = step(model, 2)
    assert checked.call_count <= 4  # Only operands that must be copied first take the slow way.
    for got, exact in zip(found, step(twin, 2), strict=True):
        np.testing.assert_allclose(got, exact, rtol=1e-4, atol=1e-4)


def test_calls_that_were_seen_before_follow_limits_and_are_logged():
    layer, x = md.layers.Convolution(32, 3, padding=1), md.tensor(normal(2, 32, 16, 16))
    used = []
    for limit in (None, 0, None, 0):
        with md.settings(workspace_byte_limit=limit):
            layer(x)
        used.append(layer.plans()["forward"].workspace_bytes)
    assert used[0] == used[2] > 0 == used[1] == used[3]


def test_a_new_solver_takes_over_calls_that_were_seen_before_and_gets_real_buffers():
    class Sevens(extend.Solver):
        engine, ops = "numpy", (Elementwise,)

        def candidates(self, problem, context):
            yield extend.Candidate("sevens")

        def bind(self, problem, context, candidate, inputs, outputs, workspace):
            y = extend.as_array(outputs[0], problem.outputs[0])
            return lambda: y.fill(7)

    x = md.tensor(np.ones(3, np.float32), CpuDevice(isa.chosen()))
    assert (x + x).numpy().tolist() == [2, 2, 2]
    extend.register_solver(x.device, Sevens())
    assert [y.numpy().tolist() for y in (x + x, x + x)] == [[7, 7, 7]] * 2


def test_threads_share_a_prepared_call_but_not_its_buffers(device):
    weight = md.tensor(normal(96, 96), device)

    def results(seed):
        x = md.tensor(normal(64, 96, seed=seed), device)
        return {ops.relu(x @ weight + x).numpy().tobytes() for _ in range(40)}

    expected = [results(seed) for seed in range(4)]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(results, range(4))) == expected


@pytest.mark.parametrize("zeros", [(0.0, -0.0), (-0.0, 0.0)])
def test_the_sign_of_a_zero_is_not_lost_among_remembered_numbers(zeros):
    x = md.tensor(np.ones(2, np.float32))
    assert [np.signbit((x * zero).numpy()).all() for zero in zeros] == np.signbit(zeros).tolist()


def test_relocation_changes_addresses_and_nothing_else():
    started, layout = [], struct.Struct("2Qdq2fi")
    others = (float("inf"), -1, 1.5, float("inf"), 7)

    def bind(buffers):
        job = layout.pack(buffers[1].part(16, 8).address, buffers[0].address, *others)
        return in_order([in_order([Relocatable(started.append, job)] * 2), Relocatable(started.append, b"")])

    relocated(bind, [8, 24])([Buffer(None, 0, 8, 1000), Buffer(None, 0, 24, 2000)])
    assert started == [layout.pack(2016, 1000, *others)] * 2 + [b""]
    assert relocated(lambda buffers: in_order([bind(buffers), lambda: None]), [8, 24]) is None


def test_the_plans_of_hundreds_of_lengths_are_all_kept():
    x = md.tensor(np.zeros(5000, np.float32))
    assert sum(x[:n].size for n in range(1, x.size)) == sum(range(x.size))
    with mock.patch.object(dispatch, "Plan", side_effect=AssertionError):
        assert x[:1].size == 1
    assert dispatch._plan.cache_info().maxsize is not None


def test_ever_new_shapes_keep_few_of_a_librarys_plans_alive(monkeypatch):
    monkeypatch.setattr(plan, "CONVOLUTION_LIBRARIES", ("numpy",))
    monkeypatch.setattr(plan, "MOST_LIBRARY_PLANS", 20)
    made, init = weakref.WeakSet(), plan.Plan.__init__
    monkeypatch.setattr(
        plan.Plan, "__init__", lambda self, *given, **more: made.add(self) or init(self, *given, **more)
    )
    for size in np.repeat(np.arange(1, 40), 3).tolist():
        x = md.tensor(np.zeros(size, np.float32), "reference")
        with md.Tape() as tape:
            y = ops.exp(x)
        assert tape.gradients(y, [x], seed=x + 2)[x].numpy()[-1] == 2
    assert 0 < len(made) <= 21


def test_the_pool_gives_back_what_is_idle():
    device = CpuDevice(isa.chosen())
    kept, dropped = [[device.allocate(size) for size in (1, 100, 10_000)] for _ in range(2)]
    del dropped
    assert device.recycler.idle_bytes() > 10_000
    device.release_unused_memory()
    assert device.recycler.idle_bytes() == 0
    assert not {buffer.address for buffer in kept} & {device.allocate(buffer.nbytes).address for buffer in kept}


def test_a_convolutions_settings_are_checked_though_equal_ones_were_seen():
    x, weight = (md.tensor(np.ones(shape, "float32"), "reference") for shape in [(1, 1, 4, 4), (1, 1, 1, 1)])
    stride = [1, 1]
    assert ops.conv2d(x, weight, stride=(1, 1)).shape == ops.conv2d(x, weight, stride=stride).shape == x.shape
    stride[0] = 2
    assert ops.conv2d(x, weight, stride=stride).shape == (1, 1, 2, 4)
    for wrong in [(1.0, 1), (True, 1)]:
        with pytest.raises(ArgumentError, match="stride must be a whole number"):
            ops.conv2d(x, weight, stride=wrong)


def test_a_new_length_leaves_the_garbage_collector_nothing_to_free():
    model = layers.Sequential(layers.Dense(8), layers.LayerNorm()).to_device("cpu")

    def step(length):
        with md.Tape() as tape:
            loss = model(np.ones((length, 8), "float32")).sum()
        tape.gradients(loss)

    step(11)  # This one may write kernels.
    with without_collecting():
        gc.collect(1)
        step(13)
        assert gc.collect(0) == 0


@pytest.mark.parametrize("taped", [True, False])
def test_a_trained_convolutional_model_is_freed_without_the_garbage_collector(taped):
    model, x = layers.Sequential(layers.Convolution(2, 3), layers.BatchNorm()), np.ones((2, 1, 4, 4), "float32")
    model.to_device("reference")

    def step(model):
        if not taped:
            model.backward(model(x))
            return model(x)  # This leaves a record for backward.
        with md.Tape() as tape:
            loss = model(x).sum()
        return tape.gradients(loss)

    with without_collecting():
        for _ in range(3):
            step(model)
        assert len(model[0].plans()) == 3
        weight = weakref.ref(model[0].weight)
        del model
        assert weight() is None
