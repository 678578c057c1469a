"""Programs that give the plain results with few traces, although their first trace would not do."""

import collections
import dataclasses
import functools
import inspect
import io
import math
import numbers
import os
import sys
import threading
import types
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from tqdm import tqdm

import minidl as md
from minidl import layers, ops
from minidl.support import tree
from minidl.support.errors import TraceError
from tests.compiler import traces_of

CALLS = 6
PROGRAMS = {}


def traced_at_most(times):
    """Register a program that takes a way to compile and a list of inputs, and returns results."""
    return lambda program: PROGRAMS.update({program.__name__: (program, times)})


@traced_at_most(2)
def a_branch_on_one_float_while_another_varies(compile, xs):
    function = compile(lambda x, gain, shift: (x * gain if gain > 1 else x) + shift)
    return [function(x, 0.5 + n // 3, n / 10) for n, x in enumerate(xs)]


@traced_at_most(1)
def floats_that_python_and_ops_need(compile, xs):
    function = compile(lambda x, o: ops.dropout(x, o["rate"]) / math.sqrt(o["width"]) * round(o["gain"]))
    return [function(x, {"rate": 0.5, "width": 4.0, "gain": 2.2}) for x in xs]


@traced_at_most(3)
def a_float_as_a_key_and_inside_try(compile, xs):
    function = compile(lambda x, key, width: x * {1.0: 5}.get(key, 2) * _or_one(math.sqrt, width))
    return [function(x, float(n // 4), 4.0 + n // 2 * 5) for n, x in enumerate(xs)]


@traced_at_most(2)
def a_float_in_a_name(compile, xs):
    function = compile(lambda x, limit: {f"over {limit}": x * limit, str(limit): x})
    return [function(x, 0.5 + n // 3) for n, x in enumerate(xs)]


@traced_at_most(2)
def a_float_that_is_put_in_an_attribute(compile, xs):
    held = types.SimpleNamespace(temperature=9.0, gain=2.0)

    @compile
    def function(x, temperature):
        held.temperature = temperature
        return x / held.temperature

    return [(function(x, n + 1.0), held.temperature) for n, x in enumerate(xs)]


@traced_at_most(CALLS)
def a_float_that_is_read_before_it_is_overwritten(compile, xs):
    held = types.SimpleNamespace(rate=9.0)

    @compile
    def function(x, rate):
        before, held.rate = held.rate, rate
        return x * before, before

    return [function(x, n + 1.0) for n, x in enumerate(xs)]


@traced_at_most(2)
def an_attribute_in_a_format_string(compile, xs):
    held = types.SimpleNamespace()
    function = compile(lambda x: {"top {0.k}".format(held): x})  # noqa: UP030, UP032
    return [function(xs[0]) for held.k in (1, 1, 5)]


@traced_at_most(2)
def a_cache_that_is_cleared(compile, xs):
    held = types.SimpleNamespace(gain=1.5)
    gain = functools.lru_cache(lambda: held.gain)
    function = compile(lambda x: x * gain())
    before = gain(), function(xs[1])
    held.gain = 2.5
    gain.cache_clear()
    return before, function(xs[1])


@traced_at_most(1)
def the_types_of_floats_and_arrays(compile, xs):
    def function(x, gain):
        kinds = [[isinstance(v, k) for k in (md.Tensor, np.ndarray, float, numbers.Real)] for v in (x, gain)]
        return kinds, isinstance(ops.dropout(x, 0.0), md.Tensor), md.tensor(x) * gain

    function = compile(function)
    return [function(x.numpy(), 0.5) for x in xs]


@traced_at_most(1)
def arithmetic_on_floats(compile, xs):
    @compile
    def function(x, rate, totals):
        totals["time"] += rate / 2
        return x * (1 - rate), 1 - rate**2

    totals = {"time": 0.0}
    return [function(x, n / 4, totals) for n, x in enumerate(xs)], totals


@traced_at_most(2)
def a_counter_in_an_argument(compile, xs):
    @compile
    def function(x, metrics):
        metrics["count"] += len(x)
        metrics["total"] += x.sum()

    metrics = {"count": 0, "total": md.tensor(0.0)}
    return [function(x, metrics) for x in xs], metrics


@traced_at_most(2)
def names_in_a_batch_that_a_layer_gets(compile, xs):
    class Model(layers.Layer):
        def forward(self, batch):
            return batch["x"] * 2, batch["files"]

    function = compile(Model())
    return [function({"x": x, "files": [f"{n}.png"], "id": n}) for n, x in enumerate(xs)]


@traced_at_most(2)
def an_array_of_names_that_is_passed_through(compile, xs):
    function = compile(lambda x, files, notes: (x * 2, files))
    found = [function(x, np.array(["a"] * n + [f"{n}.png"]), np.array([None, str(n)])) for n, x in enumerate(xs)]
    return [(y, files.tolist()) for y, files in found]


@traced_at_most(CALLS)
def an_array_of_names_that_is_read(compile, xs):
    function = compile(lambda x, names: x * names.size + int((names == "b").sum()))
    return [function(xs[1], np.array(list(names))) for names in ("a", "b", "ab", "bb")]


@traced_at_most(3)
def arrays_that_compute_in_their_own_way(compile, xs):
    function = compile(lambda x, gains: x * gains.mean())
    return [function(xs[1], np.ma.array([1, 3, n], "f4", mask=[0, 0, n % 2])) for n in range(4)]


@traced_at_most(1)
def a_class_method(compile, xs):
    class Scaler:
        gain = 2

        @classmethod
        @compile
        def scale(cls, x):
            return x * cls.gain

    return [Scaler.scale(x) for x in xs]


@traced_at_most(2)
def fields_that_are_not_read(compile, xs):
    state = dataclasses.make_dataclass("State", ["gain", "step", "best"])
    function = compile(lambda x, state: x * state.gain)
    return [function(x, state(2.0, n, 1 / (n + 1))) for n, x in enumerate(xs)]


def _or_one(function, *args):
    try:
        return function(*args)
    except Exception:
        return 1


NAMED = types.SimpleNamespace(**{"2": 5})
USES = {
    "product": lambda x, n, s: x * n,
    "reflected": lambda x, n, s: n * x + (1 - n),
    "equal": lambda x, n, s: x * (2 if s == "2" else 3),
    "equal_reflected": lambda x, n, s: x * ["1", "2"].count(s),
    "each_other": lambda x, n, s: x * (n == n + 0) * (s + "" >= s) * (n + n),
    "key": lambda x, n, s: x * {1: 5, "2": 7}.get(n, 1) * {"2": 7}.get(s, 1),
    "truth": lambda x, n, s: x if n + -2 else -x,
    "range": lambda x, n, s: sum((x for _ in range(n)), x),
    "index": lambda x, n, s: x * [1, 2, 3, 4, 5, 6][n],
    "text": lambda x, n, s: (x, f"{n}", "-".join([s, s])),
    "method": lambda x, n, s: x * s.startswith("2"),
    "numpy": lambda x, n, s: x * np.asarray([n], np.float32),
    "type": lambda x, n, s: x * (2 if type(n) is int else 3),
    "hidden": lambda x, n, s: x * _or_one(getattr, NAMED, s),
    "power": lambda x, n, s: x * 2**n * 0.5 ** (n + 1),
}
for name, use in USES.items():

    def values_that_matter(compile, xs, use=use):
        function = compile(use)
        return [function(x, n, str(n)) for n, x in enumerate(xs[:4])]

    PROGRAMS[f"values_that_matter_{name}"] = values_that_matter, 4


@traced_at_most(2)
def a_tensor_that_the_caller_replaces(compile, xs):
    held = types.SimpleNamespace()
    function = compile(lambda: held.pair[0] * held.pair[1] + held.x)
    results = []
    for x in xs:
        held.x, held.pair = x, (x + 1, x + 2)
        results += [function(), held.x]
    return results


@traced_at_most(CALLS)
def a_replaced_tensor_whose_value_is_read(compile, xs):
    held = types.SimpleNamespace()
    function = compile(lambda: xs[1] * float(held.x.numpy()[0]))
    return [function() for held.x in xs]


@traced_at_most(3)
def what_only_an_untaken_branch_reads(compile, xs):
    run = types.SimpleNamespace(step=0, warm=False, batches=iter(xs))

    @compile
    def function(x):
        if x is None:
            x = next(run.batches)
        if run.warm:
            x = x * run.step
        return x + 1

    results = [function(x) for run.step, x in enumerate(xs)]
    run.warm = True
    return results, [function(xs[1]) for run.step in (2, 3)]


@traced_at_most(3)
def a_container_that_is_an_argument_and_a_closure(compile, xs):
    totals = {"sum": xs[0]}

    @compile
    def function(x, given):
        given["sum"] = given["sum"] + x
        return totals["sum"]

    return [function(x, totals) for x in xs], totals


@traced_at_most(2)
def a_container_passed_twice(compile, xs):
    @compile
    def function(first, second):
        first["sum"] = first["sum"] + 1
        return second["sum"]

    totals = {"sum": xs[0]}
    return [function(totals, totals) for _ in xs]


@traced_at_most(1)
def a_cached_table(compile, xs):
    table = functools.cache(lambda n: ops.exp(md.tensor(np.arange(n, dtype=np.float32))))
    function = compile(lambda x: x * table(len(x)))
    return [function(x) for x in xs], table(2)


@traced_at_most(1)
def a_progress_bar_and_a_method_of_slots(compile, xs):
    @dataclasses.dataclass(slots=True)
    class Sampler:
        steps: int = 2

        @compile
        def sample(self, x):
            for _ in tqdm(range(self.steps), file=io.StringIO()):
                x = x * 2
            return x

    return [Sampler().sample(x) for x in xs]


@traced_at_most(5)
def changes_made_by_way_of_libraries(compile, xs):
    event, held, dropout = threading.Event(), types.SimpleNamespace(gain=1), layers.Dropout(0.0)
    scaled = functools.singledispatch(lambda kind, x: x * held.gain)
    function = compile(lambda x: dropout(scaled(0, x) + event.is_set() + int(os.getenv("SHIFT", "0"))))
    with pytest.MonkeyPatch.context() as patch:
        changes = [event.set, lambda: patch.setenv("SHIFT", "3"), lambda: setattr(held, "gain", 2)]
        rate = next(name for name, value in vars(dropout).items() if value == 0)
        changes.append(lambda: vars(dropout).update({rate: 1.0}))
        return [(function(xs[1]), change()) for change in changes], function(xs[1])


@traced_at_most(1)
def a_result_of_a_plain_class(compile, xs):
    class Normal:
        def __init__(self, mean):
            self.mean, self.spread, self.name = mean, [ops.exp(mean)], "normal"

    function = compile(lambda x: {"posterior": Normal(x * 2)})
    return [(type(found) is Normal, vars(found)) for found in [function(x)["posterior"] for x in xs]]


@pytest.mark.parametrize("name", PROGRAMS)
def test_a_program_gives_the_plain_results_with_few_traces(name):
    program, most_traces = PROGRAMS[name]
    compiled, results = [], []
    for compile in (lambda function: function, lambda function: compiled.append(md.compile(function)) or compiled[0]):
        md.seed(0)
        results.append(tree.flatten(program(compile, [md.tensor([n, 1.0]) for n in range(CALLS)])))
    (expected, structure), (found, found_structure) = results
    assert found_structure == structure
    for mine, right in zip(found, expected, strict=True):
        assert type(mine) is type(right)
        assert mine.numpy() == pytest.approx(right.numpy()) if isinstance(right, md.Tensor) else mine == right
    assert traces_of(compiled[0]) <= most_traces


def test_another_tracing_hook_stays_and_sees_the_lines():
    lines, held, before = collections.Counter(), types.SimpleNamespace(), sys.gettrace()

    def hook(frame, event, argument):
        lines[event] += 1
        return hook if frame.f_code.co_filename == __file__ else None

    function, x = md.compile(lambda x: x * held.gain), md.tensor(1.0)
    sys.settrace(hook)
    try:
        assert [function(x).item() for held.gain in (1, 2, 3)] == [1, 2, 3]
        assert sys.gettrace() is hook
    finally:
        sys.settrace(before)
    assert lines["line"] >= 3


def test_indexing_an_array_by_an_argument_shows_a_way_out_that_works():
    table, steps = np.float32([5, 6, 7]), np.array([2, 0])
    with pytest.raises(TraceError, match=r"ops\.take"):
        md.compile(lambda steps: table[steps])(steps)
    assert md.compile(lambda steps: ops.take(table, steps))(steps).numpy().tolist() == [7, 5]


def test_a_layer_without_settings_takes_no_arguments():
    assert str(inspect.signature(layers.ReLU)) == "()"
    with pytest.raises(TypeError, match="no arguments"):
        layers.ReLU(inplace=True)


def _in_a_pool(path):
    with ThreadPoolExecutor(1) as pool:
        pool.submit(int).result()


LOG, BAR = io.StringIO(), tqdm(file=io.StringIO())


@pytest.mark.parametrize(
    ("effect", "message"),
    [
        (lambda path: np.load(path), "opens a file"),
        (lambda path: path.read_bytes(), "opens a file"),
        (lambda path: path.exists(), "looks for a file"),
        (lambda path: LOG.write("step"), "writes to a file"),
        (lambda path: BAR.update(), r"changes `BAR\."),
        (_in_a_pool, "another thread"),
    ],
)
def test_what_a_library_does_for_the_function_is_refused_too(effect, message, tmp_path):
    np.save(tmp_path / "mask.npy", np.ones(1))
    with pytest.raises(TraceError, match=f"test_tracer.py, line .*{message}"):
        md.compile(lambda x: [effect(tmp_path / "mask.npy"), x][1])(md.tensor(1.0))


def test_a_handler_cannot_hide_that_a_value_was_read():
    @md.compile
    def scaled(x):
        try:
            return x * x.sum().item()
        except Exception:
            return x

    with pytest.raises(md.MinidlError, match="reads the value"):
        scaled(md.tensor([1.0, 2.0], "reference"))
