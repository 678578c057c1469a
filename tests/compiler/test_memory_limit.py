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
from minidl.compiler import aliasing, arena, lowering, schedule
from minidl.compiler.explain import launch_seconds
from minidl.support.context import without_collecting
from minidl.support.errors import ArgumentError, DeviceMemoryError
from minidl.support.host_memory import free_host_bytes
from minidl.support.sizes import format_bytes_above, parse_bytes
from tests.compiler import random_programs
from tests.data.files import stripes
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
    return limit_in(caught.value)


def limit_in(error):
    return parse_bytes(re.search(r"would do is '(\w+)'", str(error))[1])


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
    monkeypatch.setattr(aliasing, "LARGE_VALUE", 0)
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


@pytest.mark.parametrize("seed", exhaustive_but([0], range(3)))
def test_a_random_program_computes_the_same_in_its_least_memory(seed, monkeypatch):
    def run():
        with md.settings(deterministic=True):  # Otherwise a leaner algorithm may round differently.
            return random_programs.run(seed, md.device("reference"), "float32", md.compile)

    expected = run()
    monkeypatch.setattr(arena.Arena, "fit", lambda _, each: setattr(each, "schedule", arena.fitted(each.fastest, 0)))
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


@pytest.mark.parametrize("tells", exhaustive_but([True], [True, False]))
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

    monkeypatch.setattr(arena, "SURELY_FREE", 0)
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


def test_a_dropped_model_that_holds_its_compiled_step_is_collected_before_another_step_has_to_shrink(monkeypatch):
    class Tuned(layers.Dense):
        @md.compile
        def score(self, x):
            return self(x).sum()

    device, x = md.device("reference"), normal(2, 4)
    with without_collecting():
        model = Tuned(3).to_device(device)
        model.score(x)
        dropped = weakref.ref(model.weight)
        del model
        monkeypatch.setattr(arena, "SURELY_FREE", 0)
        monkeypatch.setattr(device, "free_bytes", lambda: 0 if dropped() is not None else MIB)
        assert_close(md.compile(ops.exp)(md.tensor(x, device)), np.exp(x))


def wide_step(device):
    """Return a model whose weights outweigh its activations, and its step."""
    md.seed(0)
    model = layers.Sequential(*[each for _ in range(4) for each in (layers.Dense(128), layers.Tanh())])
    model.to_device(device).setup((128,))
    return model, step_of(model, optim.SGD(model.parameters(), 0.05))


@pytest.mark.parametrize("sizes", [(64, 63, 8, 64), (8, 64, 8, 64)])
def test_all_of_a_functions_traces_keep_within_the_limit_together(sizes):
    device, states = md.device("reference"), []
    batches = [(normal(size, 128), np.arange(size)) for size in sizes]
    with md.settings(precision="bf16"):
        limit = least_limit(wide_step(device)[1], *(md.tensor(x, device) for x in batches[-1]))
        for chosen in (None, limit):
            with measuring(device) as totals:
                model, step = wide_step(device)
                step = md.compile(step, memory_limit=chosen)
                for batch in batches:
                    step(*(md.tensor(x, device) for x in batch))
            states.append(model.state_dict())
            assert (max(totals) <= limit) == (chosen is not None)
    assert_same_state(*states, tolerance=0)


def test_the_state_that_an_optimiser_makes_at_its_first_update_is_within_the_limit():
    device = md.device("reference")

    def accumulating():
        model, _ = wide_step(device)
        adam, accumulator = optim.Adam(model.parameters()), optim.Accumulator()

        def step(x, updates):
            with md.Tape() as tape:
                loss = model(x).sum()
            accumulator.add(tape.gradients(loss))
            if updates:
                adam.step(accumulator.take())

        return step

    limit = least_limit(accumulating(), md.tensor(x := normal(512, 128), device), True)
    with measuring(device) as totals:
        step = md.compile(accumulating(), memory_limit=limit)
        for updates in (False, True, False, True):
            step(md.tensor(x, device), updates)
    assert max(totals) <= limit


def test_a_trace_must_fit_beside_the_variables_of_the_others_and_the_error_names_a_limit_for_all():
    def run(limit):
        state = md.Variable(normal(128, 128), device=device)

        @md.compile(memory_limit=limit)
        def step(x, updates):
            return state.assign(state * x.mean()).sum() if updates else ops.tanh(x @ x.T).sum()

        for updates in order:
            step(md.tensor(normal(2 if updates else 192, 2), device), updates)

    device = md.device("reference")
    for order in ((False, True, False), (True, False, True)):  # noqa: B007 - `run` reads it
        with pytest.raises(DeviceMemoryError) as caught:
            run(330_000)
        with measuring(device) as totals:
            run(limit := limit_in(caught.value))
        assert 330_000 < max(totals) <= limit


def test_a_limit_that_suits_a_batch_suits_a_smaller_one_whose_kernels_would_store_more(monkeypatch):
    def lower(graph, device, will_run, fixed_sizes):
        found = lowering.lower(graph, device, will_run, fixed_sizes)
        return found if fixed_sizes else lowering.lower(larger, device, will_run, False)

    def total(x):
        return (x @ x.T).sum()

    x = md.tensor(normal(8, 4), "reference")
    larger = md.compile(total).explain(md.tensor(normal(64, 4), "reference")).graph
    limited = md.compile(total, memory_limit=md.compile(total).explain(x).peak_bytes)
    monkeypatch.setattr("minidl.compiler.function.lower", lower)
    for rows in (8, 7):
        assert_close(limited(x[:rows] + 0), total(x[:rows]).numpy())


def test_profiling_measures_the_device_within_the_limit():
    device = md.device("reference")
    with measuring(device) as totals:
        x = md.tensor(normal(32, 32), device)
        plan = md.compile(ops.matmul, memory_limit=100_000).explain(x, x, profile=True)
    assert max(totals) <= 100_000
    assert all(launch.floor_seconds > 0 for launch in plan.launches)


def test_traces_that_take_turns_under_a_limit_find_their_own_arrays_and_todays_weights():
    weight = md.Variable(normal(4, 4), device="reference")

    def product(x):
        return x @ ops.tanh(weight * len(x)) + np.arange(len(x), dtype=np.float32)[:, None]

    limited = md.compile(product, memory_limit="1MB")
    for number, rows in enumerate((2, 3, 2, 2, 3, 3)):
        if number == 3:
            weight.assign(weight + 1)
        assert_close(limited(x := md.tensor(normal(rows, 4), "reference")), product(x).numpy())


@pytest.mark.parametrize(("name", "precision"), [("reference", "bf16"), ("cpu", "fp32")])
def test_with_no_limit_traces_share_what_they_derive_from_the_weights(name, precision):
    device = md.device(name)
    model = layers.Sequential(layers.Convolution(256, 1), layers.BatchNorm()).to_device(device).eval()
    model.setup((256, 1, 1))
    compiled, x = md.compile(model), normal(4, 256, 1, 1)
    with md.settings(precision=precision):
        compiled(x[:2])
        with measuring(device) as totals:
            compiled(x[:1])
        assert max(totals) < model[0].weight.size
        model[0].weight.assign(-model[0].weight)
        for size in (1, 2):
            assert_close(compiled(x[:size]), model(x[:size]).numpy().astype(np.float32), 2e-2)


def test_when_memory_is_short_a_second_trace_takes_the_place_of_what_the_first_keeps(monkeypatch):
    device = md.device("reference")
    weight, x = md.Variable(normal(128, 128), device=device), md.tensor(normal(2, 128), device)
    product = md.compile(lambda x, name: x @ getattr(ops, name)(weight))
    monkeypatch.setattr(arena, "SURELY_FREE", 0)
    with measuring(device) as totals:
        monkeypatch.setattr(device, "free_bytes", lambda: 100_000 - (device.allocate(0) and totals[-1]))
        results = [product(x, name).numpy() for name in ("sin", "cos", "sin")]
    assert max(totals) <= 100_000
    for found, function in zip(results, (np.sin, np.cos, np.sin), strict=True):
        assert_close(found, x.numpy() @ function(weight.numpy()))


def test_arrays_that_must_be_rearranged_take_no_memory_beyond_the_limit():
    device = md.device("reference")
    weight, x = md.tensor(normal(1, 3, 1, 1), device), normal(4, 3, 32, 32)
    convolve = md.compile(lambda x: ops.conv2d(x, weight))
    with measuring(device) as totals:
        found = convolve(x)
    assert_close(found, ops.conv2d(x, weight).numpy())
    assert max(totals) + x.nbytes <= convolve.explain(x).peak_bytes


def test_explaining_allocates_nothing_and_profiling_no_more_than_a_call():
    device = md.device("reference")
    model, step = wide_step(device)
    step, before = md.compile(step), model.state_dict()
    inputs = md.tensor(normal(8, 128), device), md.tensor(np.arange(8), device)
    with md.settings(precision="bf16"), measuring(device) as totals:
        peak = step.explain(*inputs).peak_bytes
        assert max(totals) < 100
        assert min(launch_seconds(step._program_for(*inputs), step._arena, runs=2)) > 0
    assert max(totals) + sum(x.nbytes for x in before.values()) <= peak
    assert_same_state(model.state_dict(), before, tolerance=0)


def test_the_cpu_keeps_only_as_many_packed_filters_as_fit():
    model = layers.Sequential(*[layers.Convolution(256, 1, bias=False) for _ in range(4)]).to_device("cpu").eval()
    x = md.tensor(normal(2, 256, 1, 1), "cpu")
    expected, filter_bytes = model(x).numpy(), 256 * 256 * 4
    limit = md.compile(model).explain(x).peak_bytes - filter_bytes
    limited = md.compile(model, memory_limit=limit)
    assert limit - filter_bytes < limited.explain(x).peak_bytes <= limit
    assert least_limit(model, x) < 5 * filter_bytes
    assert_close(limited(x), expected)


def test_a_runs_evaluation_and_its_largest_batch_are_within_its_limit(tmp_path):
    def run(limit, folder):
        model = layers.Sequential(layers.Flatten(), layers.Dense(2048), layers.Tanh(), layers.Dense(3))
        options = {"batch_size": 16, "epochs": 2, "device": "reference", "precision": "bf16", "verbose": False}
        md.training.fit(data, model, out=tmp_path / folder, memory_limit=limit, workers=0, **options)

    data = md.data.load(stripes(33), held_out=stripes(20, seed=1))  # The last batch has 17 samples.
    with pytest.raises(DeviceMemoryError) as caught:
        run(0, "refused")
    with measuring(md.device("reference")) as totals:
        run(limit := limit_in(caught.value), "run")
    assert max(totals) <= limit + 2**16  # The loaders' batches are beside it.


def test_the_limit_that_a_runs_error_names_does_for_an_evaluation_that_needs_more_than_training(tmp_path):
    class Wide(layers.Sequential):
        def forward(self, x):
            y = super().forward(x)
            return y if self.training else y + (y[:, :1, None] * ones).sum((1, 2))[:, None]

    def run(limit, folder):
        options = {"batch_size": 16, "epochs": 1, "device": "reference", "verbose": False, "workers": 0}
        model = Wide(layers.Flatten(), layers.Dense(3))
        return md.training.fit(data, model, out=tmp_path / folder, memory_limit=limit, **options)

    data, ones = md.data.load(stripes(24), held_out=stripes(20, seed=1)), np.ones((1, 128, 128), np.float32)
    with pytest.raises(DeviceMemoryError) as caught:
        run(0, "refused")
    assert limit_in(caught.value) > ones.nbytes
    with without_collecting():
        result = run(limit_in(caught.value), "run")
        result.evaluate(data)
        weight = weakref.ref(result.model[1].weight)
        del result
        assert weight() is None  # Nor does a run's model wait for the collector.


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


def test_a_limit_that_can_have_no_effect_says_so():
    limited, x = md.compile(layers.ReLU(), memory_limit="1MB"), md.tensor(normal(2, 3), "reference")
    with md.Tape(), pytest.warns(UserWarning, match="Compile the whole step"):
        limited(x)
    with pytest.warns(UserWarning, match="Compile the whole step"):
        assert_close(md.compile(lambda x: limited(x))(x), np.maximum(x.numpy(), 0))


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
