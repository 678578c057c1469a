"""Work that the compiler attaches to matrix products and convolutions, against the ops that it replaces."""

from unittest import mock

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from minidl.codegen.contraction import Contraction
from minidl.core.settings import current_scope
from minidl.devices.base import HostDevice
from minidl.devices.reference.contraction import WithEpilogue
from minidl.devices.reference.functions import NumpyFunctions
from minidl.ir.operation import Choice
from minidl.ops.products import Matmul
from tests.support.arrays import assert_close, normal
from tests.support.candidates import every_binding
from tests.support.watching import choices_of, is_gpu, poisoned

TOLERANCES = {"fp32": 2e-5, "tf32": 2e-3, "bf16": 2**-6}


def dense_with_relu(device, features, outputs):
    model = layers.Sequential(layers.Dense(outputs), layers.ReLU())
    model.setup((features,))
    model[0].bias.assign(normal(outputs, seed=5))
    return model.to_device(device)


def launched(function, *arguments):
    return [launch.op.split()[0] for launch in md.compile(function).explain(*arguments).launches]


def results_of_every_candidate(device, function, *arguments):
    """Yield the compiled function's results, with each candidate in turn running its first Contraction."""
    with choices_of(device) as choices:
        md.compile(function).explain(*arguments)
    problem, choose = next(c.problem for c in choices if isinstance(c.problem.op, Contraction)), device.choose
    for binding in every_binding(device, problem, device.context(current_scope())):
        forced = Choice(problem, binding.solver.engine, *binding.candidate[:2], "heuristic", (), binding)

        def choosing(asked, scope, forced=forced):
            return forced if asked == problem else choose(asked, scope)

        with mock.patch.object(device, "choose", choosing), poisoned(device):
            yield md.compile(function)(*arguments)


def assert_every_candidate_matches(device, function, *arguments, tolerance=2e-5):
    expected = function(*arguments)
    for results in results_of_every_candidate(device, function, *arguments):
        for got, wanted in zip(results, expected, strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape)
            assert_close(got, wanted, tolerance)


@pytest.mark.parametrize("precision", TOLERANCES)
@pytest.mark.parametrize(
    ("shape", "outputs"), [((1, 300), 197), ((5, 7), 3), ((197, 300), 300), ((2, 150, 197), 197)], ids=str
)
def test_dense_with_bias_and_relu_is_one_launch_that_keeps_nan(device, precision, shape, outputs):
    model, values = dense_with_relu(device, shape[-1], outputs), normal(*shape)
    spoilt = values.size > shape[-1]
    values.flat[-1] = np.nan if spoilt else 0
    x = md.tensor(values, device, "bfloat16" if precision == "bf16" else "float32")
    with md.settings(precision=precision):
        assert launched(model, x) == ["Matmul+add+relu"]
        expected = model(x).numpy().astype(np.float32).reshape(-1, outputs)
        for result in results_of_every_candidate(device, model, x):
            got = result.numpy().astype(np.float32).reshape(-1, outputs)
            assert np.isnan(got[-1]).all() == spoilt
            assert_close(got[: len(got) - spoilt], expected[: len(got) - spoilt], TOLERANCES[precision])


def test_the_cast_of_an_input_is_a_prologue(device):
    model, x = dense_with_relu(device, 300, 197), md.tensor(normal(3, 20, 300), device)
    with md.settings(precision="bf16"):
        assert launched(model, x) == ["cast+Matmul+add+relu"]
        assert_every_candidate_matches(device, lambda x: [model(x)], x, tolerance=2**-6)


@pytest.mark.parametrize("rows", [(6,), (2, 197)], ids=str)
def test_training_stores_only_the_output_of_a_relu(device, rows):
    model = layers.Sequential(layers.Dense(300), layers.ReLU(), layers.Dense(4)).to_device(device)
    x = md.tensor(normal(*rows, 197), device)

    def gradients(x):
        with md.Tape() as tape:
            loss = ops.square(model(x)).mean()
        return list(tape.gradients(loss).values())

    expected = gradients(x)
    with choices_of(device) as choices:
        got = md.compile(gradients)(x)
    assert (choices[0].problem.op.name, len(choices[0].problem.outputs)) == ("Matmul+add+relu", 1)
    for pair in zip(got, expected, strict=True):
        assert_close(*pair)


EPILOGUES = {
    "two outputs": lambda y, full, column, row: [(z := y + row), ops.gelu(z)],
    "every broadcast": lambda y, full, column, row: [ops.tanh(y * column + row) * full],
    "a mask": lambda y, full, column, row: [y + row > 1e3, ops.where(y > full, y, 0)],
}


@pytest.mark.parametrize("epilogue", EPILOGUES)
@pytest.mark.parametrize(("stack", "sizes"), [((), (70, 40, 37)), ((3,), (13, 50, 21)), ((), (9, 5, 6))], ids=str)
def test_generated_products_take_any_elementwise_epilogue(device, epilogue, stack, sizes):
    rows, inner, columns = sizes
    shapes = (*stack, rows, inner), (*stack, inner, columns), (*stack, rows, columns), (rows, 1), (columns,)
    arguments = [md.tensor(normal(*shape, seed=n), device) for n, shape in enumerate(shapes)]

    def function(a, b, *others):
        return EPILOGUES[epilogue](a @ b, *others)

    assert len(launched(function, *arguments)) == 1
    assert_every_candidate_matches(device, function, *arguments)


def test_a_small_product_has_reductions_as_side_outputs(device):
    def function(a, b, scale):
        y = (a * scale) @ b
        return [y, y.sum(0, keepdims=True), (y * y).max(0, keepdims=True)]

    arguments = [md.tensor(normal(*shape), device) for shape in [(30, 20), (20, 12), (20,)]]
    assert launched(function, *arguments) == ["multiply+Matmul+multiply+max+sum"]
    assert_every_candidate_matches(device, function, *arguments)


@pytest.mark.parametrize(("groups", "transposed"), [(1, False), (24, False), (1, True)])
def test_the_cpu_applies_any_elementwise_epilogue_to_a_convolution(groups, transposed):
    convolve = ops.conv_transpose2d if transposed else ops.conv2d

    def function(x, weight, bias, gate):
        y = convolve(x, weight, bias, padding=1, groups=groups)
        return [y, ops.relu6(y * gate)]

    shapes = (2, 24, 5, 6), (24, 24 // groups, 3, 3), (24,), (2, 24, 1, 1)
    x, weight, bias, gate = (md.tensor(normal(*shape, seed=n)) for n, shape in enumerate(shapes))
    assert launched(function, x, weight, bias, gate)[-1].startswith("Conv")
    assert_every_candidate_matches(md.device("cpu"), function, x, weight, bias, gate, tolerance=1e-4)


def test_work_that_a_later_kernel_does_for_nothing_is_left_to_it(device):
    model, x = dense_with_relu(device, 300, 300), md.tensor(normal(197, 300), device)
    assert launched(lambda x: model(x).sum(1), x) == ["Matmul", "add+relu+sum"]


def test_a_user_of_the_result_between_two_steps_of_an_epilogue_runs_after_it(device):
    def function(x, weight):
        y = x @ weight + 1
        return [ops.relu(y + y @ weight)]

    arguments = [md.tensor(normal(8, 8, seed=n), device) for n in range(2)]
    assert launched(function, *arguments) == ["Matmul+add", "Matmul+add+relu"]
    assert_every_candidate_matches(device, function, *arguments)


@pytest.mark.parametrize(("precision", "kernel"), [("fp32", 3), ("tf32", 1), ("bf16", 1), ("bf16", 3)])
def test_a_convolution_with_bias_and_relu_keeps_nan_in_training_and_inference(device, precision, kernel):
    layer = layers.Convolution(256, kernel, padding="same").to_device(device)
    values = normal(2, 64, 14, 14)
    values[1, 0, 0, 0] = np.nan
    x = md.tensor(values, device, "bfloat16" if precision == "bf16" else "float32")
    layer(x)
    weight = layer.weight * 1

    def inference(x, weight):
        return ops.relu(layer(x))

    def training(x, weight):
        return ops.relu(ops.conv2d(x, weight, layer.bias, padding="same"))

    with md.settings(precision=precision):
        for function in (inference, training):
            fused = launched(function, x, weight)[-1].endswith("ConvForward+add+relu")
            assert fused or (is_gpu(device) and precision == "fp32")  # There a Winograd plan may gain more.
            got, expected = (f(x, weight).numpy().astype(np.float32) for f in (md.compile(function), function))
            np.testing.assert_array_equal(np.isnan(got), np.isnan(expected))
            assert_close(got[0], expected[0], 5 * TOLERANCES[precision])


class FusingAnything(WithEpilogue):
    """The first solver of every product, and one that takes any form, so that the pass attaches all it can."""

    ops = (Matmul, Contraction)

    def bind(self, problem, *arguments):
        return (super() if isinstance(problem.op, Contraction) else self.plain).bind(problem, *arguments)


STEPS = [
    *[lambda a, b: a @ b] * 4,
    lambda a, b: a.T @ b,
    lambda a, b: a + b,
    lambda a, b: a + b[0],
    lambda a, b: a * 0.5,
    *[lambda a, b: ops.relu(a)] * 2,
    lambda a, b: ops.where(a > 0, b, 0),
    lambda a, b: ops.tanh(a.reshape(2, 2, 4) + b[1]).reshape(4, 4),
    lambda a, b: (a.reshape(2, 8) * b.reshape(2, 8)).reshape(4, 4),
    lambda a, b: b + a.sum(0, keepdims=True),
    lambda a, b: b - a.mean(1, keepdims=True) * ops.var(a, 1, keepdims=True),
]


def random_program(seed):
    """Return a function of two matrices that gives some of its values, and perhaps their gradients."""
    random = np.random.default_rng(seed)
    steps = [
        (STEPS[random.integers(len(STEPS))], -int(random.integers(1, 3)), int(random.integers(count)))
        for count in range(2, random.integers(4, 11))
    ]
    shown = [-1, *(position for position in range(2, len(steps) + 1) if random.random() < 0.15)]

    def function(x, y):
        with md.Tape() as tape:
            tape.watch(x), tape.watch(y)
            values = [x, y]
            for step, first, second in steps:
                values.append(step(values[first], values[second]))
            loss = (values[-1] * x + y).sum()
        return [*(values[position] for position in shown), *(tape.gradients(loss, [x, y]).values() if seed % 2 else ())]

    return function


def test_random_programs_around_products_keep_their_results(pytestconfig):
    device = HostDevice("fusing", "no hardware", "NumPy", [FusingAnything(NumpyFunctions()), NumpyFunctions()])
    inputs = [md.tensor(normal(4, 4, seed=n) / 2, device, "float64") for n in range(2)]
    with choices_of(device) as choices:
        for seed in range(pytestconfig.getoption("--examples") or 60):
            function = random_program(seed)
            for got, expected in zip(md.compile(function)(*inputs), function(*inputs), strict=True):
                assert_close(got, expected, 1e-9, f"program {seed}")
    fused = {choice.problem.op for choice in choices if isinstance(choice.problem.op, Contraction)}
    assert any(any(op.prologues) for op in fused) and any(op.reduces for op in fused)


def test_a_gated_mlp_computes_its_gate_and_both_gradients_in_epilogues():
    device = HostDevice("fusing", "no hardware", "NumPy", [FusingAnything(NumpyFunctions()), NumpyFunctions()])
    gate, up, down = (layers.Dense(width).to_device(device) for width in (6, 6, 4))
    x = md.tensor(normal(2, 5, 4), device)

    def step(x):
        with md.Tape() as tape:
            loss = (down(ops.silu(gate(x)) * up(x)) * x).sum()
        return list(tape.gradients(loss).values())

    expected, compiled = step(x), md.compile(step)
    names = [launch.op.split()[0] for launch in compiled.explain(x).launches]
    assert [name.split("+")[0] for name in names if "sigmoid" in name] == ["Matmul", "Matmul"], names
    assert names.count("sum") == 1  # That is the last bias's gradient, which follows no product.
    for pair in zip(compiled(x), expected, strict=True):
        assert_close(*pair)
