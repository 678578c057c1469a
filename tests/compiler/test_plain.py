"""What plain mode runs as fused kernels. The op table checks the values of single ops."""

import gc
import weakref
from collections import Counter
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from minidl.compiler import plain
from minidl.compiler.passes.decompose import decompose
from minidl.compiler.passes.layouts import choose_layouts, lay_out_in_place
from minidl.core.fusing import fused
from minidl.core.trace import Trace, tracing
from minidl.ir.dtypes import FLOAT32
from minidl.ir.expr import const
from minidl.ir.graph import Value
from minidl.ir.spec import Spec
from minidl.support.context import holding
from minidl.support.errors import DeviceMemoryError


@contextmanager
def launches_on(device):
    """Collect the names of the problems that plain calls launch inside the block."""
    names, routine = [], device.routine

    def counting(choices, sizes, bind):
        run = routine(choices, sizes, bind)
        return lambda buffers: (names.extend(choice.problem.op.name for choice in choices), run(buffers))

    device.revision += 1
    with mock.patch.object(device, "routine", counting):
        yield names
    device.revision += 1


def weights_on(device, count=20):
    return [md.Variable(np.ones((8, n + 1), "float32"), device=device) for n in range(count)]


def gradients_for(weights):
    return {w: md.tensor(np.full(w.shape, 0.5, "float32"), w.device) for w in weights}


def test_a_norm_and_a_softmax_are_a_few_launches_each_way(device):
    x, weight = md.tensor(np.arange(64, dtype="float32").reshape(4, 16), device), md.Variable(np.ones(16, "f"))
    weight.to_device(device)
    with launches_on(device) as launches:
        with md.Tape() as tape:
            y = ops.softmax(ops.rms_norm(x, 16, weight))
        assert len(launches) == 2
        tape.gradients(y, [x, weight], seed=x)
        assert len(launches) <= 5
        with md.settings(compile=False):
            launches.clear()
            np.testing.assert_allclose(ops.softmax(ops.rms_norm(x, 16, weight)).numpy(), y.numpy(), rtol=1e-5)
        assert len(launches) > 8


@pytest.mark.parametrize(
    ("activation", "right"),
    [(ops.relu, [0, 0, 6, 2]), (ops.relu6, [0, 0, 6, 0]), (lambda x: ops.leaky_relu(x, 0.5), [1, 1, 6, 2])],
)
def test_a_tape_keeps_only_the_output_of_a_relu(activation, right):
    with md.Tape() as tape:
        x = tape.watch(md.tensor([-1.0, 0.0, 2.0, 4.0]))
        before = x + x
        y, reference = activation(before), weakref.ref(before)
    del before
    assert reference() is None
    assert tape.gradients(y, [x], seed=[1.0, 1.0, 3.0, 1.0])[x].numpy().tolist() == right


def test_a_step_is_a_few_launches_however_its_options_change(device):
    class Mine(optim.SGD):
        def step(self, grads):
            self.momentum *= 0.5
            super().step(grads)

    weights = weights_on(device)
    groups = [{"params": weights[:9]}, {"params": weights[9:], "lr": lambda step: 1 / (step + 1)}]
    sgd, grads = Mine(groups, lr=2, momentum=1), gradients_for(weights)
    with launches_on(device) as launches:
        for _ in range(2):
            sgd.step(grads)
        launches.clear()
        with mock.patch.object(plain, "plan_of_graph", side_effect=AssertionError):
            sgd.step(grads)
    assert len(launches) <= 9
    velocities = np.array([0.5, 0.625, 0.578125])
    np.testing.assert_allclose(weights[0].numpy(), 1 - 2 * velocities.sum())
    np.testing.assert_allclose(weights[-1].numpy(), 1 - velocities @ [1, 1 / 2, 1 / 3], atol=1e-6)


def test_steps_over_ever_other_variables_are_not_each_lowered(monkeypatch):
    monkeypatch.setattr(plain, "_large_calls", Counter())
    monkeypatch.setattr(plain, "_lowered", lowered := mock.Mock(wraps=plain._lowered))
    weights, random = [md.Variable(np.zeros(n % 3 + 1, "f")) for n in range(60)], np.random.default_rng(0)
    sgd, used = optim.SGD(weights, lr=2), random.random((30, 60)) < 0.7
    for row in used:
        sgd.step(gradients_for([w for w, is_used in zip(weights, row, strict=True) if is_used]))
    assert [w.numpy()[0] for w in weights] == list(-used.sum(0))
    assert plain.LOWERED_AT_ONCE <= lowered.call_count <= plain.LOWERED_AT_ONCE + 4


def test_a_step_in_place_leaves_earlier_views_and_keeps_no_model_alive():
    a, b = md.Variable([1.0, 2.0]), md.Variable([10.0, 20.0])
    sgd, view = optim.SGD([a, b], lr=1), a[:1]
    sgd.step({a: b, b: a})
    assert (a.numpy().tolist(), b.numpy().tolist(), view.item()) == ([-9, -18], [9, 18], 1)
    references = [weakref.ref(a), weakref.ref(sgd)]
    del a, b, sgd, view
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_rule_of_the_users_runs_at_every_step_and_fails_before_any_write():
    class Sign(optim.SGD):
        def update(self, weight, gradient, lr, slots, **options):
            return weight - lr * sizes.pop() * (gradient > 0), {}

    weights, sizes = weights_on("cpu", 2), [5.0, 2.0, 1.0]
    sign = Sign(weights, lr=1)
    sign.step(gradients_for(weights))
    with pytest.raises(IndexError):
        sign.step(gradients_for(weights))
    assert [w.numpy()[0, 0] for w in weights] == [0, -1]


def test_a_fused_function_sees_one_variable_passed_twice_as_one():
    @fused
    def add_to_both(first, second, amount):
        first.assign(first + amount)
        second.assign(second + amount)

    a, b = md.Variable(0.0), md.Variable(0.0)
    add_to_both(a, b, 1.0)
    add_to_both(a, a, 2.0)
    assert (a.item(), b.item()) == (5, 1)


def test_a_convolution_and_its_bias_are_one_launch_that_gets_leaner_when_memory_is_short():
    device, layer = md.device("cpu"), layers.Convolution(32, 3, padding=1)
    x = md.tensor(np.random.default_rng(0).normal(size=(2, 16, 16, 32)).astype("float32").transpose(0, 3, 1, 2))
    with launches_on(device) as launches:
        right, allocate = layer(x), device.allocate
    assert len(launches) == 1
    assert layer.plans()["forward"].workspace_bytes

    def only_the_result(nbytes):
        if nbytes not in (0, right._spec.nbytes):
            raise DeviceMemoryError("there is no room for a workspace.")
        return allocate(nbytes)

    with mock.patch.object(device, "allocate", only_the_result):
        y = layer(x)
    assert not layer.plans()["forward"].workspace_bytes
    np.testing.assert_allclose(y.numpy(), right.numpy(), atol=1e-4)


def test_the_gradients_of_a_formulas_operands_share_a_launch(device):
    a, b = md.tensor([1.0, 2.0], device), md.tensor([3.0, 4.0], device)
    with md.Tape() as tape:
        y = a * b
    with launches_on(device) as launches:
        found = tape.gradients(y, [a, b], seed=b)
    assert (len(launches), found[a].numpy().tolist(), found[b].numpy().tolist()) == (1, [9, 16], [3, 8])


@pytest.mark.parametrize("activation", [ops.relu, ops.silu])
def test_the_sum_of_two_gradients_joins_the_kernel_of_the_elementwise_rule_that_reads_it(activation, device):
    def gradient_and_launches(device, is_used_twice):
        x = md.tensor([[-1.0, 2.0], [3.0, 0.5]], device)
        with md.Tape() as tape:
            hidden = activation(x)
            y = ops.exp(hidden) + hidden if is_used_twice else ops.exp(hidden)
        with launches_on(x.device) as launches:
            return tape.gradients(y, [x], seed=x)[x].numpy(), len(launches)

    found, launches = gradient_and_launches(device, True)
    assert launches == gradient_and_launches(device, False)[1]
    with md.Tape():  # While a tape is open, each sum is made at once.
        right, _ = gradient_and_launches("reference", True)
    np.testing.assert_allclose(found, right, rtol=1e-5)


def test_weights_are_narrowed_for_a_whole_model_at_once_and_follow_every_change(device):
    model = layers.Sequential(*(layers.Dense(8, bias=False) for _ in range(5))).to_device(device)
    model.setup((8,))
    sgd, x = optim.SGD(model.parameters(), lr=1 / 8), md.tensor(np.eye(8), device, "bfloat16")

    def step():
        with md.Tape() as tape:
            loss = model[0](model(x)).sum()
        sgd.step(tape.gradients(loss))
        return loss.item()

    for weight in model.parameters():
        weight.assign(np.eye(8))
    with md.settings(precision="bf16"), launches_on(device) as launches:
        assert step() == 8
        assert model[0].weight.numpy()[0, 1] == -2 / 8
        launches.clear()
        assert model[4](x).astype("float32").numpy()[0, 1] == -1 / 8
        assert len(launches) == 2  # The product, and the line above's own cast.
        step()
        assert launches.count("5 × copy") == 2
        for change in (model[4].weight.assign, md.compile(model[4].weight.assign)):
            change(values := np.random.default_rng(len(launches)).integers(9, size=(8, 8)).astype("float32"))
            np.testing.assert_array_equal(model[4](x).astype("float32").numpy(), values.T)


@pytest.mark.gpu
def test_clipping_is_a_few_launches_on_a_gpu():
    grads = gradients_for(weights_on("cuda"))
    with launches_on(md.device("cuda")) as launches:
        for _ in range(2):
            launches.clear()
            clipped = optim.clip_by_global_norm(grads, 2)
    assert len(launches) <= 5
    assert optim.global_norm(clipped).item() == pytest.approx(2, rel=1e-5)


@pytest.mark.parametrize("axes", [(0, 1, 2), (1, 0, 2), (2, 1, 0)])
@pytest.mark.parametrize("shape", [(3, 5, 8), (1, 1, 8), (4, 1, 1)])
def test_layouts_are_left_alone_only_where_choosing_them_would_change_nothing(shape, axes):
    x = Spec(tuple(shape[axis] for axis in axes), FLOAT32).transposed(axes)
    weight, bias = Spec((6, shape[-1]), FLOAT32), Spec((6,), FLOAT32)

    def step(x, weight, bias):
        with md.Tape() as tape:
            inputs = [tape.watch(each) for each in (x, weight, bias)]
            y = ops.softmax(ops.linear(*inputs))
        return [y, *tape.gradients(y, inputs, seed=y).values()]

    trace, device = Trace(), md.device("reference")
    trace.graph.inputs = list(map(Value, (x, weight, bias)))
    with holding(tracing, trace):
        results = step(*(md.Tensor._traced(trace, value, device) for value in trace.graph.inputs))
    trace.graph.outputs = list(map(trace.value_of, results))
    graph = decompose(trace.graph, device)
    laid_out = lay_out_in_place(graph)
    assert repr(laid_out) == repr(choose_layouts(graph, moves_inputs=False))
    assert (laid_out is graph) == (x.layout == "native")


def test_remembered_constants_keep_the_sign_of_zero():
    assert [repr(const(zero, FLOAT32)) for zero in (0.0, -0.0, 0, -0.0)] == ["0.0", "-0.0", "0.0", "-0.0"]
