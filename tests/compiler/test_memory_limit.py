"""One limit for all the memory of a compiled step."""

import copy
import gc
import re
import weakref
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from minidl.compiler import program, schedule
from minidl.compiler.passes import donate
from minidl.support.errors import ArgumentError, DeviceMemoryError
from minidl.support.host_memory import free_host_bytes
from minidl.support.sizes import format_bytes_above, parse_bytes
from tests.compiler import random_programs
from tests.support.arrays import assert_close, assert_same_state, normal
from tests.support.tiers import exhaustive_but
from tests.support.training import step_of
from tests.support.watching import poisoned
from tests.tuning.fakes import MIB, FakeDevice

WIDTH, SHAPE = 8, (4, 8, 16, 16)
BLOCKS = {
    "plain": lambda: [layers.Convolution(WIDTH, 3, padding=1), layers.BatchNorm(), layers.Dropout(0.2), layers.SiLU()],
    "residual": lambda: [Residual(layers.Convolution(WIDTH, 3, padding=1), layers.BatchNorm()), layers.ReLU()],
    "joined": lambda: [Joined(), layers.Convolution(WIDTH, 1)],
    "rows": lambda: [Residual(layers.LayerNorm(), layers.Dense(32), layers.GELU(), layers.Dense(SHAPE[-1]))],
}


class Residual(layers.Sequential):
    def forward(self, x):
        return x + super().forward(x)


class Joined(layers.Layer):
    def __init__(self):
        super().__init__()
        self.parts = [layers.Convolution(WIDTH, 1) for _ in range(3)]

    def forward(self, x):
        features = [x]
        for part in self.parts:
            features.append(part(ops.tanh(ops.concatenate(features, 1))))
        return ops.concatenate(features, 1)


def training(kinds, device):
    """Return a model, its step and the step's arguments."""
    md.seed(0)
    body = [layer for kind in kinds for layer in BLOCKS[kind]()]
    model = layers.Sequential(*body, layers.GlobalAveragePooling(), layers.Flatten(), layers.Dense(3))
    model.to_device(device).setup(SHAPE[1:])
    inputs = md.tensor(normal(*SHAPE), device), md.tensor(np.arange(SHAPE[0]) % 3, device)
    return model, step_of(model, optim.SGD(model.parameters(), 0.05, 0.9)), inputs


def least_limit(function, *inputs):
    with pytest.raises(DeviceMemoryError, match="does not fit in its limit of 0 B") as caught:
        md.compile(function, memory_limit=0).explain(*inputs)
    return parse_bytes(re.search(r"would do is '(\w+)'", str(caught.value))[1])


@contextmanager
def measuring(device):
    """Give a list, to which each allocation adds how many more bytes are then in use than at the start."""
    gc.collect()
    allocate, alive, totals = device.allocate, {}, []
    in_use = (lambda: sum(alive.copy().values())) if device.on_host else device.runtime.pool.used_bytes
    before = in_use()

    def counting(nbytes):
        buffer = allocate(nbytes)
        if device.on_host:
            alive[id(buffer.memory)] = nbytes
            weakref.finalize(buffer.memory, alive.pop, id(buffer.memory), None)
        totals.append(in_use() - before)
        return buffer

    with mock.patch.object(device, "allocate", counting):
        yield totals


def check_random_network(seed, device):
    rng = np.random.default_rng(seed)
    kinds = rng.choice(list(BLOCKS), rng.integers(3, 7))
    model, step, inputs = training(kinds, device)
    free = md.compile(step)
    peak, least = free.explain(*inputs).peak_bytes, least_limit(step, *inputs)
    losses = [free(*inputs).item() for _ in range(3)]
    assert least < peak

    def check(limit):
        with measuring(device) as totals:
            twin, step, inputs = training(kinds, device)
            step = md.compile(step, memory_limit=limit)
            plan = step.explain(*inputs)
            gc.collect()
            totals.clear()  # Building the model is no part of the step.
            assert_close(np.array([step(*inputs).item() for _ in range(3)]), np.array(losses))
        assert plan.arena_bytes < max(totals) <= limit
        assert plan.peak_bytes <= limit
        assert_same_state(twin.state_dict(), model.state_dict())

    check(least)
    check(int(rng.integers(least, peak)))


@pytest.mark.parametrize("seed", [1, 3])
@pytest.mark.exhaustive
def test_a_random_network_keeps_within_a_random_limit_and_trains_the_same(seed):
    check_random_network(seed, md.device("reference"))


@pytest.mark.parametrize("seed", exhaustive_but([4], [4, 5]))
@pytest.mark.thorough
def test_it_does_so_with_fused_kernels(seed, device, monkeypatch):
    monkeypatch.setattr(donate, "LARGE_VALUE", 0)
    check_random_network(seed, device)


def test_the_leanest_plan_gives_the_very_same_bits_and_reads_no_freed_memory(device, monkeypatch):
    monkeypatch.setattr(schedule, "_launches_beside", lambda node, _: 3 * (node.op.direction == "backward_filter"))
    states = []
    with md.settings(deterministic=True), poisoned(device):
        for is_limited in (False, True):
            model, step, inputs = training(["plain"] * 5, device)
            step = md.compile(step, memory_limit=least_limit(step, *inputs) if is_limited else None)
            assert any(launch.recomputed for launch in step.explain(*inputs).launches) == is_limited
            states.append(([step(*inputs).item() for _ in range(2)], model.state_dict()))
    assert states[0][0] == states[1][0]
    assert_same_state(states[1][1], states[0][1], tolerance=0)


@pytest.mark.parametrize("seed", range(3))
def test_a_random_program_computes_the_same_in_its_least_memory(seed, monkeypatch):
    def run():
        with md.settings(deterministic=True):  # Otherwise a leaner algorithm may round differently.
            return random_programs.run(seed, md.device("reference"), "float32", md.compile)

    expected, make = run(), program.Program.__init__
    monkeypatch.setattr(program.Program, "__init__", lambda self, plan, **_: make(self, program.fitted(plan, 0)))
    np.testing.assert_equal(run(), expected)


def test_explain_shows_what_is_computed_again_and_a_limit_that_is_met_costs_nothing():
    _, step, inputs = training(["plain"] * 8, "cpu")
    free = md.compile(step).explain(*inputs)
    assert md.compile(step, memory_limit=free.peak_bytes).explain(*inputs) == free
    assert free.recompute_cost == 0
    plan = md.compile(memory_limit=int(0.6 * free.peak_bytes))(step).explain(*inputs)
    repeats = sum(launch.recomputed for launch in plan.launches)
    assert repeats == len(plan.launches) - len(free.launches) == str(plan).count("computed again")
    assert 0 < plan.recompute_cost < 0.35
    assert f"{repeats} of them compute values again, which adds an estimated {plan.recompute_cost:.1%}" in str(plan)


def test_the_error_comes_before_any_allocation_and_no_smaller_limit_would_do():
    device = md.device("cpu")
    _, step, inputs = training(["plain"] * 4, device)
    with md.settings(precision="bf16"):
        least = least_limit(step, *inputs)
        with mock.patch.object(device, "allocate", wraps=device.allocate) as allocate, pytest.raises(DeviceMemoryError):
            md.compile(step, memory_limit=int(0.98 * least))(*inputs)
    assert max((call.args[0] for call in allocate.call_args_list), default=0) <= 8


@pytest.mark.parametrize("tells", [True, False])
def test_with_no_limit_a_step_is_made_to_fit_the_free_memory_and_says_so_once(tells, monkeypatch):
    device = md.device("reference")
    model, step, inputs = training(["plain"] * 4, device)
    free = md.compile(step)
    room, losses = int(0.7 * free.explain(*inputs).arena_bytes), [free(*inputs).item() for _ in range(2)]
    twin, step, inputs = training(["plain"] * 4, device)
    step, allocate = md.compile(step), device.allocate

    def within_room(nbytes):
        if nbytes > room and not tells:
            raise DeviceMemoryError("too large")
        return allocate(nbytes)

    monkeypatch.setattr(program, "SURELY_FREE", 0)
    monkeypatch.setattr(device, "allocate", within_room)
    monkeypatch.setattr(device, "free_bytes", lambda: room if tells else None)
    with pytest.warns(UserWarning, match="does not have free") as warned:
        assert [step(*inputs).item() for _ in range(2)] == losses
    assert len(warned) == 1
    assert step.explain(*inputs).arena_bytes <= room
    assert_same_state(twin.state_dict(), model.state_dict())
    room = 1000
    with pytest.raises(DeviceMemoryError, match=r"has free\. The least memory_limit"):
        md.compile(step.__wrapped__)(*inputs)


def test_a_convolution_gives_up_workspace():
    device = FakeDevice()
    x, weight = md.tensor(normal(1, 1, 4, 8), device), md.tensor(normal(1, 1, 1, 1), device)
    plans = [md.compile(ops.conv2d, memory_limit=limit).explain(x, weight) for limit in (None, MIB // 2)]
    assert plans[0].peak_bytes > MIB // 2 >= plans[1].peak_bytes


def test_layers_methods_and_their_copies_keep_the_limit():
    class Doubling:
        @md.compile(memory_limit="1kB")
        def __call__(self, x):
            return 2 * x

    layer = md.compile(md.compile(layers.ReLU()), memory_limit="1kB")
    for function in (layer, copy.copy(layer), copy.deepcopy(layer), Doubling(), copy.deepcopy(Doubling().__call__)):
        assert function(md.tensor(np.ones((1, 2), np.float32), "reference")).shape == (1, 2)
        with pytest.raises(DeviceMemoryError, match="its limit of 1000 B"):
            function(md.tensor(np.ones((1, 999), np.float32), "reference"))


@pytest.mark.parametrize("limit", [-1, "lots", 0.5, True])
def test_a_limit_that_is_no_size_is_refused(limit):
    with pytest.raises(ArgumentError, match="a memory limit is a whole number of bytes"):
        md.compile(memory_limit=limit)


@pytest.mark.parametrize("count", [0, 102_399, 102_401, 2**30 + 1, 2**45 - 1])
def test_the_least_limit_is_rounded_up(count):
    assert count <= parse_bytes(format_bytes_above(count)) <= 1.01 * count


def test_the_hosts_free_memory_keeps_to_its_control_group(tmp_path):
    assert free_host_bytes(tmp_path) is None
    files = {"proc/meminfo": "MemFree: 1 kB\nMemAvailable:  9 kB\n", "proc/self/cgroup": "0::/job\n"}
    files |= {"sys/fs/cgroup/job/memory.max": "max\n", "sys/fs/cgroup/job/memory.stat": "anon 1000\nfile 3000\n"}
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert free_host_bytes(tmp_path) == 9 * 1024
    (tmp_path / "sys/fs/cgroup/job/memory.max").write_text("5000\n")
    assert free_host_bytes(tmp_path) == 4000
