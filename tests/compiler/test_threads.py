"""Threads that share a model or a compiled function each get their own results and their own errors."""

import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from minidl.support.errors import ArgumentError, StateError
from tests.support.arrays import assert_close, assert_same_state, normal
from tests.support.training import batch, step_of, tiny_cnn

THREADS = 4


@pytest.fixture(autouse=True)
def _frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def on_threads(work):
    """The results of `work(number)` on several threads that start together."""
    start = threading.Barrier(THREADS)

    def run(number):
        start.wait()
        return work(number)

    with ThreadPoolExecutor(THREADS) as pool:
        return list(pool.map(run, range(THREADS)))


def test_each_thread_gets_its_own_results(device, mode):
    model = tiny_cnn(device).eval()
    function, inputs = mode(model), [batch(number, 1 + number % 2)[0] for number in range(THREADS)]
    results = on_threads(lambda number: [function(inputs[number]).numpy() for _ in range(20)])
    for x, found in zip(inputs, results, strict=True):
        assert_close(found, [model(x).numpy()] * 20)


def test_plain_calls_go_on_while_another_thread_compiles(device):
    model, x = tiny_cnn(device).eval(), batch()[0]
    expected = model(x).numpy()
    for found in on_threads(lambda number: [(md.compile(model) if number % 2 else model)(x).numpy() for _ in range(4)]):
        assert_close(found, [expected] * 4)


def test_each_thread_gets_its_own_errors(device, mode):
    table = md.Variable(normal(3, 2), device=device)
    function = mode(lambda rows: ops.embedding(rows, table))

    def work(number):
        for _ in range(20):
            rows = md.tensor([7 if number % 2 else number], device)
            if number % 2:
                with pytest.raises(ArgumentError, match="7"):
                    function(rows).numpy()
            else:
                assert_close(function(rows), table.numpy()[[number]])

    on_threads(work)


@pytest.mark.gpu
def test_an_error_that_the_main_thread_has_yet_to_read_stops_no_other_thread():
    w = md.Variable(np.zeros((3, 1), np.float32), device="cuda")
    step = md.compile(lambda rows: w.assign(w + ops.embedding(rows, w).sum() + 1) * 1)
    failed = step(md.tensor([7], "cuda"))
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(lambda: step(md.tensor([0], "cuda")).numpy()).result().tolist() == [[1]] * 3
    with pytest.raises(ArgumentError, match="7"):
        failed.numpy()
    assert w.numpy().tolist() == [[1]] * 3


def test_a_model_is_built_once_by_whichever_thread_comes_first(device, mode):
    class Scaled(layers.Layer):
        def build(self, shape):
            self.weight = self.parameter(shape[-1:], layers.init.normal())

        def forward(self, x):
            return x * self.weight

    def make():
        md.seed(0)
        model = layers.Sequential(layers.Dense(3), Scaled(), layers.Dense(2)).to_device(device)
        model[1].load_state_dict({"weight": np.float32([1, 2, 3])})
        return model

    x = normal(2, 4)
    expected = make()(x).numpy()
    for _ in range(5):
        function = mode(make())
        assert_close(on_threads(lambda _, function=function: function(x).numpy()), [expected] * THREADS)


def test_what_another_thread_changes_during_a_trace_stays_and_is_noticed(device):
    model, tracing, changed = layers.Dropout(1), threading.Event(), threading.Event()
    model.gain, x = 1, md.tensor([1.0], device)

    @md.compile
    def function(x):
        y = model(x) + model.gain
        tracing.set()
        changed.wait()
        return y

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(function, x)
        tracing.wait()
        model.eval().gain = 2
        changed.set()
    assert (first.result().item(), model.gain, model.training, function(x).item()) == (1, 2, False, 3)


def test_backward_belongs_to_the_forward_of_its_own_thread(device):
    model, between = layers.Dense(1, bias=False).to_device(device), threading.Barrier(THREADS, timeout=60)

    def work(number):
        y = model(np.float32([[number]]))
        between.wait()
        return model.backward(y * 0 + 1)[1][model.weight].item()

    assert on_threads(work) == list(range(THREADS))


def test_threads_that_share_a_compiled_step_make_whole_steps_in_turn(device):
    model, plain = tiny_cnn(device), tiny_cnn(device)
    step, plain_step = (step_of(each, optim.SGD(each.parameters(), 0.01, momentum=0.9)) for each in (model, plain))
    step = md.compile(step)
    on_threads(lambda _: [step(*batch()) for _ in range(2)])
    for _ in range(2 * THREADS):
        plain_step(*batch())
    assert_same_state(model, plain, 1e-4)


def test_default_settings_reach_every_thread_and_a_block_only_its_own(device, mode):
    x = md.tensor(np.ones((1, 1), np.float32), device)
    function = mode(lambda x: x @ x)
    md.set_default_settings(precision="bf16")
    try:
        with md.settings(precision="fp32"):
            assert [str(dtype) for dtype in on_threads(lambda _: function(x).dtype)] == ["bfloat16"] * THREADS
            assert function(x).dtype == np.float32
            with pytest.raises(StateError, match="beforehand"):
                md.set_default_settings()
    finally:
        md.set_default_settings()
    assert function(x).dtype == np.float32
