"""Batch norm worked out from the narrow input of the product before it."""

import numpy as np
import pytest

import minidl as md
from minidl import extend, layers, ops
from minidl.codegen.matrices import WideMatmul
from minidl.compiler.passes import narrow_norms
from minidl.devices.reference.solver import NumpySolver
from minidl.ir.dtypes import BFLOAT16
from minidl.ir.graph import Node, Value
from minidl.ir.scope import Scope, Settings
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvForward, Geometry
from tests.support.arrays import assert_close, normal


class WideProducts(NumpySolver):
    ops = (WideMatmul,)

    def candidates(self, problem, context):
        yield extend.Candidate("matmul")

    def run(self, op, inputs, outputs, workspace):
        np.matmul(*inputs, out=outputs[0])


HOST = extend.HostDevice("wide", "this processor", "NumPy", [WideProducts(), *extend.numpy_solvers()])


@pytest.fixture(params=["host", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request, monkeypatch):
    monkeypatch.setattr(narrow_norms, "pays", lambda product, device: True)
    return HOST if request.param == "host" else md.device("cuda")


def trained(make, x, device, mode, precision="fp32", dtype="float32", after=ops.tanh):
    """Return a step's output, gradients and running statistics, and whether it was rewritten."""
    md.seed(0)
    model = layers.Sequential(make(), layers.BatchNorm()).to_device(device)
    model.setup(x.shape[1:])
    for n, parameter in enumerate(model[1].parameters()):
        parameter.assign(normal(parameter.size, seed=n) / 4 + 1)
    model[0].weight.assign(model[0].weight.astype("bfloat16").astype("float32"))
    model.as_type(dtype)

    def step(x):
        with md.settings(precision=precision), md.Tape() as tape:
            y = after(model(tape.watch(x)))
            loss = (y * normal(*y.shape, seed=5).astype(dtype)).sum()
        return y, *tape.gradients(loss, [x, *model.parameters()]).values()

    step, x = mode(step), md.tensor(x, device, dtype)
    results = [each.numpy().astype(np.float64) for each in (*step(x), model[1].running_mean, model[1].running_var)]
    is_rewritten = mode is md.compile and any("WideMatmul" in each.op for each in step.explain(x).launches)
    return results, is_rewritten


def plain(function):
    return function


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        pytest.param(lambda: layers.Convolution(24, 1, bias=False), (20, 8, 3, 4), id="images"),
        pytest.param(lambda: layers.Convolution(16, 1, stride=(2, 3)), (3, 8, 5, 7), id="strided, with a bias"),
        pytest.param(lambda: layers.Convolution(16, 1), (2, 72, 3, 2, 5), id="volumes"),
        pytest.param(lambda: layers.Dense(16), (40, 8), id="rows"),
    ],
)
def test_results_gradients_and_running_statistics_are_those_of_the_plain_step(make, shape, device):
    x = normal(*shape) + np.arange(shape[1], dtype="f").reshape(-1, *(1,) * (len(shape) - 2)) % 5
    found, is_rewritten = trained(make, x, device, md.compile)
    assert is_rewritten
    for got, exact in zip(found, trained(make, x, "reference", plain, dtype="float64")[0], strict=True):
        assert_close(got, np.where(abs(exact) < 1e-9, 0, exact), 2e-4)


def widening():
    return layers.Convolution(32, 1, bias=False)


@pytest.mark.parametrize("case", ["ordinary", "a large mean", "nearly constant", "a first sample unlike the rest"])
def test_in_bfloat16_it_is_as_accurate_as_the_plain_step(case, device):
    x = np.maximum(normal(32, 8, 8, 8), 0)
    if case == "a large mean":
        x += 100
    elif case == "nearly constant":
        x[:, :7], x[:, 7] = 3, 1 + x[:, 7] / 64
    elif case != "ordinary":
        x[2:] = x[2:] / 8 + 20
    x = x.astype(BFLOAT16).astype(np.float32)
    exact, _ = trained(widening, x, "reference", plain, dtype="float64")
    (ours, is_rewritten), (usual, _) = (trained(widening, x, device, mode, "bf16") for mode in (md.compile, plain))
    assert is_rewritten
    for got, direct, right in zip(ours, usual, exact, strict=True):
        error, usual_error = (np.linalg.norm(each - right) / np.linalg.norm(right) for each in (got, direct))
        assert error < min(1.5 * usual_error + 1e-4, 0.02)


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_an_input_that_is_not_finite_spoils_what_it_spoils_in_the_plain_step(value, device):
    x = normal(20, 8, 2, 2)
    x[7, 3, 1, 0] = value
    ours, usual = (trained(widening, x, device, mode)[0] for mode in (md.compile, plain))
    assert [np.isfinite(each).tolist() for each in ours] == [np.isfinite(each).tolist() for each in usual]


def test_a_norm_with_dropped_channels_or_a_shared_input_is_left_alone(device):
    x = normal(4, 8, 2, 2)
    assert not trained(widening, x, device, md.compile, after=lambda y: y[:, :5])[1]
    assert not trained(lambda: layers.Convolution(32, 3, padding=1), x, device, md.compile)[1]


@pytest.mark.parametrize(
    ("x", "outputs", "settings", "wanted"),
    [
        ((256, 64, 56, 56), 256, {}, True),
        ((256, 16, 112, 112), 96, {}, True),
        ((256, 512, 7, 7), 2048, {}, False),
        ((256, 64, 56, 56), 64, {}, False),
        ((8, 64, 56, 56), 256, {}, False),
        ((128, 72, 56, 56), 168, {}, False),
        ((256, 64, 56, 56), 256, {"prefer": "no_workspace"}, False),
    ],
)
def test_it_is_chosen_where_the_passes_saved_outweigh_the_work_added(x, outputs, settings, wanted):
    inputs = tuple(Value(Spec.channels_last(shape, BFLOAT16)) for shape in (x, (outputs, x[1], 1, 1)))
    product = Node.of(ConvForward(Geometry()), inputs, Scope(Settings(**settings)))
    assert narrow_norms.pays(product, HOST) == wanted
    assert not narrow_norms.pays(product, md.device("cpu"))
