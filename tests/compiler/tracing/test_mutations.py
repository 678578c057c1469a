"""What a compiled function does to Python's objects is repeated by each replay, or refused when it is traced."""

import copy
import functools
import gc
import importlib
import itertools
import queue
import random
import signal
import sys
import time
import types

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from minidl.support.errors import StateError, TraceError
from tests.compiler import traces_of
from tests.support.arrays import assert_close, assert_same_state, normal
from tests.support.training import batch, tiny_cnn


def test_a_tensor_kept_in_an_attribute_is_carried_from_call_to_call(device):
    class Running(layers.Layer):
        hidden = 0

        def forward(self, x):
            self.hidden = self.hidden + x
            return self.hidden * 1

    model, one = Running(), md.tensor(1.0, device)
    function = md.compile(model)
    function.explain(one)
    assert [function(one).item() for _ in range(3)] == [1, 2, 3]
    assert [model(one).item(), function(one).item(), model.hidden.item()] == [4, 5, 5]
    model.hidden = md.tensor(10.0, device)
    assert function(one).item() == 11
    del model.hidden
    assert [function(one).item() for _ in range(2)] == [1, 2]
    assert traces_of(function) == 2


def test_state_may_be_in_closures_dicts_and_tuples(device, mode):
    metrics, last, before_last = {"total": 0.0, "name": "loss"}, None, None

    @mode
    def function(x):
        nonlocal last, before_last
        metrics["total"] += x
        before_last, last = last, (x * 2, [x])
        return before_last and before_last[0] + before_last[1][0]

    results = [function(md.tensor(float(n), device)) for n in range(1, 6)]
    assert [None if y is None else y.item() for y in results] == [None, 3, 6, 9, 12]
    assert (metrics["total"].item(), last[0].item(), before_last[0].item()) == (15, 10, 8)


def test_a_flag_set_by_the_first_call_holds_until_it_is_reset(device, mode):
    class Centred(layers.Layer):
        ready = False

        def build(self, shape):
            self.mean = self.parameter((), layers.init.zeros)

        def forward(self, x):
            if not self.ready:
                self.mean.assign(x.mean())
                self.ready = True
            return x - self.mean

    model = Centred().to_device(device)
    function = mode(model)
    assert [function(np.float32([n])).item() for n in (1, 5, 7)] == [0, 4, 6]
    model.ready = False
    assert [function(np.float32([n])).item() for n in (3, 5)] == [0, 2]


def test_functions_that_set_the_mode_themselves_take_turns_without_tracing_again(device):
    def run(mode):
        model = tiny_cnn(device)
        train, test = mode(lambda x: model.train()(x)), mode(lambda x: model.eval()(x))
        results = [(function(batch(n)[0]), model[1].training) for n in range(3) for function in (train, test)]
        return model, results, train, test

    (model, results, train, test), (plain, expected, _, _) = run(md.compile), run(lambda function: function)
    for (y, training), (plain_y, plain_training) in zip(results, expected, strict=True):
        assert_close(y, plain_y, 1e-4)
        assert training == plain_training
    assert_same_state(model, plain)
    assert (traces_of(train), traces_of(test)) == (2, 1)


def test_what_is_made_when_first_needed_is_made_once(device):
    def run(mode):
        md.seed(0)
        own = types.SimpleNamespace(head=None, sgd=None, mask=None)

        @mode
        def step(x):
            if own.head is None:
                own.head, own.mask = layers.Dense(2), np.random.default_rng(0).random(2, np.float32)
            with md.Tape() as tape:
                loss = (own.head(x) * own.mask).sum()
            own.sgd = own.sgd or optim.SGD(own.head.parameters(), 0.1, momentum=0.9)
            own.sgd.step(tape.gradients(loss))
            return loss

        return [step(md.tensor(normal(1, 3), device)).item() for _ in range(4)]

    assert_close(run(md.compile), run(lambda function: function))


def test_a_list_that_is_filled_afresh_by_each_call_is_repeated(device):
    own = types.SimpleNamespace(outputs=[])

    @md.compile
    def function(x):
        own.outputs = []
        for gain in (2, 3):
            own.outputs.append(x * gain)

    for n in range(4):
        function(md.tensor(float(n), device))
        assert [y.item() for y in own.outputs] == [2 * n, 3 * n]
    assert traces_of(function) == 2


def test_caches_that_a_function_fills_stay_usable(device):
    shared, own = functools.lru_cache(maxsize=2)(lambda n: md.tensor(np.arange(n, dtype="f4"), device)), {}

    def function(x):
        if len(x) not in own:
            own[len(x)] = shared(len(x)) * 2
        return x + own[len(x)] + shared(len(x))

    compiled = md.compile(function)
    for n in (1, 2, 3, 1, 3):
        x = md.tensor(np.ones(n, "f4"), device)
        assert compiled(x).numpy().tolist() == function(x).numpy().tolist() == [1 + 3 * k for k in range(n)]


def test_an_import_inside_a_function_stays(tmp_path, monkeypatch, request):
    (tmp_path / "imported_late.py").write_text("GAIN = 2")
    monkeypatch.syspath_prepend(tmp_path)
    request.addfinalizer(lambda: sys.modules.pop("imported_late"))

    @md.compile
    def function(x):
        if "imported_late" not in sys.modules:
            importlib.import_module("imported_late")
        return x * sys.modules["imported_late"].GAIN

    assert function(md.tensor(1.0)).item() == 2
    sys.modules["imported_late"].GAIN = 3
    assert function(md.tensor(1.0)).item() == 3


def test_what_the_collector_or_a_signal_runs_meanwhile_is_no_effect_of_the_function():
    own = types.SimpleNamespace(times=[], signals=0)

    def on_collection(phase, info):
        own.times.append(time.perf_counter())

    def on_signal(*arguments):
        own.signals += 1

    def function(x):
        gc.collect(0)
        signal.raise_signal(signal.SIGTERM)
        return x * (own is not None)

    handler = signal.signal(signal.SIGTERM, on_signal)
    gc.callbacks.append(on_collection)
    try:
        assert md.compile(function)(md.tensor(2.0)).item() == 2
    finally:
        gc.callbacks.remove(on_collection)
        signal.signal(signal.SIGTERM, handler)
    assert (own.signals, bool(own.times)) == (1, True)


def count(own, x):
    own.calls += 1


def count_in_an_array(own, x):
    own.array[0] += 1


def grow_a_list(own, x):
    own.history.append(x * 2)


def draw_from_numpy(own, x):
    return x * np.random.randint(10)


def draw_from_a_generator(own, x):
    return x * own.generator.random()


def draw_from_a_new_generator(own, x):
    return x * np.random.default_rng().random()


def draw_from_python(own, x):
    return x * random.random()


def draw_first_values(own, x):
    layers.init.fill(own.weight, layers.init.normal())


def read_the_clock(own, x):
    return x * time.time()


def take_from_an_iterator(own, x):
    return x * next(own.counter)


def take_from_a_queue(own, x):
    return x * own.queue.get()


def make_a_variable(own, x):
    return md.Variable(0.0, device=x.device).assign(x) * 1


def make_a_layer(own, x):
    return layers.Dense(1)(x.reshape(1, 1))


def make_an_optimiser(own, x):
    optim.SGD([own.weight], 0.1, momentum=0.9).step({own.weight: x})


def copy_a_variable(own, x):
    return copy.deepcopy(own.weight) * x


REFUSED = {
    count: r"changes `own\.calls`.*md\.Variable",
    count_in_an_array: r"changes `own\.array`",
    grow_a_list: r"changes `own\.history`",
    draw_from_numpy: r"random numbers.*ops\.random_uniform",
    draw_from_a_generator: r"random numbers from `own\.generator`",
    draw_from_a_new_generator: "random numbers",
    draw_from_python: "random numbers",
    draw_first_values: "random numbers",
    read_the_clock: "reads the clock",
    take_from_an_iterator: r"takes items from `own\.counter`",
    take_from_a_queue: "uses a queue",
    make_a_variable: "makes a new Variable.*outside",
    make_a_layer: "makes a new Variable, layer",
    make_an_optimiser: "makes a new Variable, layer or optimiser",
    copy_a_variable: "makes a new Variable",
}


@pytest.mark.parametrize("effect", REFUSED, ids=lambda effect: effect.__name__)
def test_what_no_replay_could_repeat_is_refused_by_its_line_and_changes_nothing(effect, device):
    own = types.SimpleNamespace(calls=0, array=np.zeros(1), history=[], generator=np.random.default_rng(0))
    own.counter, own.weight = itertools.count(), md.Variable(1.0, device=device)
    own.queue = queue.SimpleQueue()
    own.queue.put(1)
    own.queue.put(2)
    line = effect.__code__.co_firstlineno + 1
    with pytest.raises(TraceError, match=rf"test_mutations\.py, line {line} \(`.*`\) .*{REFUSED[effect]}"):
        md.compile(lambda x: effect(own, x))(md.tensor(2.0, device))
    assert (own.calls, own.array[0], own.history, own.weight.item()) == (0, 0, [], 1)
    assert own.generator.random() == np.random.default_rng(0).random()


def test_a_draw_by_a_function_imported_from_pytorch_is_refused():
    rand = pytest.importorskip("torch").rand
    with pytest.raises(TraceError, match="random numbers"):
        md.compile(lambda x: x * rand(1).item())(md.tensor(1.0))


def test_a_change_to_a_container_among_the_arguments_reaches_the_caller(device):
    @md.compile
    def add(batch, metrics, *, state):
        batch["x"] = batch.pop("pixels") / 2
        metrics["total"] += batch["x"]
        state.recent[:] = [state.recent[1], batch["x"]]
        state.batch = batch
        return metrics

    metrics, recent = {"total": 0.0}, [None, None]
    for n in range(1, 6):
        batch, state = {"pixels": md.tensor(2.0 * n, device)}, types.SimpleNamespace(recent=recent)
        assert add(batch, metrics, state=state) is metrics
        assert (list(batch), state.batch is batch, state.recent is recent) == (["x"], True, True)
    assert (metrics["total"].item(), [x.item() for x in recent]) == (15, [4, 5])
    assert traces_of(add) == 3


def test_changing_an_array_argument_in_place_is_refused():
    def scale(x):
        x *= 2

    with pytest.raises(TraceError, match="x = x"):
        md.compile(scale)(normal(2))


def test_an_error_while_tracing_leaves_no_stand_in_behind():
    own = types.SimpleNamespace(last=None)

    def function(x):
        own.last = x * 2
        return x.item()

    with pytest.raises(TraceError, match="reads the value"):
        md.compile(function)(md.tensor(1.0))
    assert own.last is None


def test_a_function_may_change_what_it_makes_itself(device):
    def extend(items, x):
        items.append(x * np.random.default_rng(0).random())

    def function(x):
        items = []
        for _ in range(2):
            extend(items, x)
        print("tracing")
        return ops.stack(items)

    x = md.tensor(1.0, device)
    assert_close(md.compile(function)(x), function(x))


def test_backward_after_a_compiled_forward_does_not_use_an_earlier_one(device):
    model = layers.Dense(1).to_device(device)
    function = md.compile(model)
    for _ in range(2):
        model(normal(1, 2))
        y = function(normal(1, 2, seed=1))
        with pytest.raises(StateError, match="Compile both"):
            model.backward(y)


@pytest.mark.parametrize(
    "make", [lambda: iter([1.0]).__next__, lambda: itertools.cycle([1.0, 2.0]).__next__, lambda: [1.0].pop]
)
def test_a_supply_that_tracing_uses_up_is_refused_like_any_other(make):
    take = make()
    with pytest.raises(md.MinidlError, match="a replay cannot repeat"):
        md.compile(lambda x: x * take())(md.tensor(1.0, "reference"))
