"""`md.compile`: when it traces, and what it takes and returns."""

import copy
import gc
import weakref
from collections import namedtuple

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from minidl.compiler.function import CACHED_PROGRAMS, TRACES_BEFORE_WARNING
from tests.compiler import traces_of
from tests.support.arrays import assert_close, assert_same_state, normal
from tests.support.training import batch, step_of, tiny_cnn
from tests.support.watching import poisoned


def test_arguments_and_results_may_be_nested(device):
    pair = namedtuple("pair", "first second")
    function = md.compile(lambda xs, *, by: {"scaled": pair(xs[0] * by["a"], [xs[1]]), "name": "n", "none": None})
    for factor in (2.0, 3.0):
        result = function((md.tensor(5.0, device), np.float32([factor])), by={"a": factor})
        assert (result["scaled"].first.item(), result["scaled"].second[0].item()) == (5 * factor, factor)
        assert (result["name"], result["none"]) == ("n", None)


def test_floats_and_values_are_inputs_while_specs_other_arguments_and_settings_are_the_key():
    function = md.compile(lambda x, n: x * n)
    for x, n, expected in [(normal(2), 1.0, 1), (normal(2, seed=1), 2.0, 1), (normal(3), 2.0, 2), (normal(3), 2, 3)]:
        assert_close(function(x, n), x * n)
        assert traces_of(function) == expected
    with md.settings(precision="bf16"):
        function(normal(2), 1.0)
    function(normal(2), 1.0)
    assert traces_of(function) == 4


def test_repeated_tracing_warns_of_its_cause_and_the_cache_is_bounded():
    function = md.compile(lambda x: x + 1)
    with pytest.warns(UserWarning, match=rf"float32\[{TRACES_BEFORE_WARNING}\].*after"):
        for size in range(1, CACHED_PROGRAMS + 2):
            function(normal(size))
    function(normal(2))
    assert traces_of(function) == CACHED_PROGRAMS + 1
    function(normal(1))
    assert traces_of(function) == CACHED_PROGRAMS + 2


CHANGES = {
    "eval": lambda model: model.eval(),
    "freeze": lambda model: model[1].freeze(),
    "one_variable_frozen": lambda model: setattr(model[5].bias, "trainable", False),
    "attribute": lambda model: setattr(model[1], "momentum", 0.9),
    "child": lambda model: model.__setitem__(2, layers.Dropout(0)),
    "as_type": lambda model: model.as_type("float64"),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_layer_is_traced_again(change):
    def run(mode):
        model = tiny_cnn()
        step = mode(step_of(model, optim.SGD(model.parameters(), 0.1, momentum=0.9)))
        step(*batch(0))
        CHANGES[change](model)
        step(*batch(1))
        return model

    assert_same_state(run(md.compile), run(lambda function: function))


def test_a_child_replaced_inside_a_list_is_noticed():
    class Holder(layers.Layer):
        def forward(self, x):
            return self.children[0](x)

    holder = Holder()
    holder.children = [layers.Flatten()]
    function = md.compile(holder)
    assert function(np.float32([[-1]])).item() == -1
    holder.children[0] = layers.ReLU()
    assert function(np.float32([[-1]])).item() == 0


def test_switching_between_training_and_eval_reuses_both_traces():
    model = tiny_cnn()
    function = md.compile(model)
    for switch in (model.eval, model.train) * 3:
        function(batch()[0])
        switch()
    assert traces_of(function) == 2


@pytest.mark.parametrize("prefer", ["fastest", "autotune"])
def test_the_first_call_makes_exactly_one_update_and_explain_makes_none(device, prefer):
    model, plain = tiny_cnn(device), tiny_cnn("reference")
    step = md.compile(step_of(model, optim.SGD(model.parameters(), 0.1, momentum=0.9)))
    with md.settings(prefer=prefer), poisoned(device):
        report = step.explain(*batch())
        assert_same_state(model, plain, 0)
        step(*batch())
    step_of(plain, optim.SGD(plain.parameters(), 0.1, momentum=0.9))(*batch())
    assert_same_state(model, plain)
    assert all(part in str(report) for part in ("model.0", model[0].plans()["forward"].algorithm, "peak memory"))


def test_a_write_waits_for_the_last_reader_of_the_old_value(device, mode):
    a, b = md.Variable([[1.0, 2.0], [3.0, 4.0]], device=device), md.Variable(np.zeros((2, 2), "f4"), device=device)

    @mode
    def swap():
        old = ops.stop_gradient(a)
        a.assign(b.T + 1)
        b.assign(old)
        b.assign(b.T)
        return old, a * 1

    with poisoned(device):
        results = [[x.numpy().tolist() for x in swap()] for _ in range(2)]
    assert results == [[[[1, 2], [3, 4]], [[1, 1], [1, 1]]], [[[1, 1], [1, 1]], [[2, 3], [4, 5]]]]


def test_reading_a_value_while_tracing_names_the_line():
    @md.compile
    def branching(x):
        return x if x.sum() > 0 else -x

    with pytest.raises(md.MinidlError, match=r"test_function\.py, line \d+ \(`return x if"):
        branching(normal(2))


def test_a_tensor_that_escapes_a_trace_is_refused():
    def raising(x):
        raise KeyError(x + 1)

    with pytest.raises(KeyError) as caught:
        md.compile(raising)(normal(2))
    with pytest.raises(md.MinidlError, match="Return it"):
        caught.value.args[0] * 2


def test_a_compiled_function_works_inside_another_and_under_a_tape():
    w = md.Variable(3.0)
    inner = md.compile(lambda: w * w)
    assert inner().item() == 9
    assert md.compile(lambda: inner() + 1)().item() == 10
    with md.Tape() as tape:
        y = inner()
    assert tape.gradients(y)[w].item() == 6


def test_a_compiled_method_belongs_to_its_object():
    class Model(layers.Dense):
        @md.compile
        def predict(self, x):
            return self(x)

    model, x = Model(1, bias=False), np.float32([[2]])
    model.load_state_dict({"weight": [[3.0]]})
    assert model.predict(x).item() == 6
    twin = copy.deepcopy(model)
    twin.weight.assign(5)
    assert (twin.predict(x).item(), model.predict(x).item()) == (10, 6)


def test_programs_for_different_shapes_share_one_arena(device):
    w = md.Variable(normal(8, 8), device=device)
    function = md.compile(lambda x: ops.relu(x @ w) @ w)
    with poisoned(device):
        for rows in (2, 64, 2):
            x = normal(rows, 8)
            assert_close(function(x), np.maximum(x @ w.numpy(), 0) @ w.numpy())
    assert function._arena.buffer.nbytes == function.explain(normal(64, 8)).arena_bytes


def test_a_step_holds_no_batch_and_frees_its_weights_as_soon_as_it_is_dropped(device):
    model = layers.Sequential(layers.Flatten(), layers.Dense(3), layers.BatchNorm()).to_device(device)
    x, labels = (md.tensor(array, device) for array in batch())
    model.setup(x.shape[1:])
    step = md.compile(step_of(model, optim.SGD(model.parameters(), 0.1, momentum=0.9)))
    gc.disable()
    try:
        step(x, labels)
        weight, x = weakref.ref(model[1].weight), weakref.ref(x)
        assert x() is None
        del model, step
        assert weight() is None
    finally:
        gc.enable()


def test_what_a_result_holds_twice_is_one_object_and_a_new_one_at_each_call():
    class Box:
        pass

    @md.compile
    def function(x):
        items, box = [x + 1], Box()
        box.items = items
        parts = items, {"items": items}, np.zeros(2), box
        return *parts, *parts

    x = md.tensor(normal(2), "reference")
    first, second = function(x), function(x)
    for n in range(4):
        assert first[n] is first[n + 4] is not second[n]
    assert first[0] is first[1]["items"] is first[3].items
    assert_close(second[0][0], x.numpy() + 1)
