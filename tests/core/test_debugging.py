import io
import os
import subprocess
import sys

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim


@pytest.fixture(params=["reference", "cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return md.device(request.param)


class Root(layers.Layer):
    def forward(self, x):
        square = x * x
        return ops.sqrt(square) + ops.log(x + 1)


def gradient(model, x):
    with md.Tape() as tape:
        loss = model(tape.watch(x)).sum()
    return tape.gradients(loss, [x])[x]


def test_without_compiling_a_function_runs_its_python_at_every_call():
    seen = []
    step = md.compile(lambda x: seen.append(x.item()))
    with md.settings(compile=False):
        step(md.tensor(1.0)), step(md.tensor(2.0))
    assert seen == [1, 2]
    with pytest.raises(md.MinidlError, match="inside a compiled function"):
        step(md.tensor(3.0))


def test_the_environment_sets_the_defaults():
    code = (
        "import minidl as md; md.set_default_settings(); x = md.tensor(-1.0, 'reference')\n"
        "with md.settings(debug_nans=False): md.compile(lambda x: print(x.item()))(x)\n"
        "md.ops.log(x)"
    )
    environment = os.environ | {"MINIDL_COMPILE": "0", "MINIDL_DEBUG_NANS": "1"}
    run = subprocess.run([sys.executable, "-c", code], env=environment, capture_output=True, text=True)
    assert run.stdout == "-1.0\n"
    assert "made a NaN" in run.stderr


@pytest.mark.parametrize("setting", [{"compile": False}, {"debug_nans": True}], ids=str)
def test_debugging_cannot_begin_inside_a_compiled_function(setting):
    with pytest.raises(md.MinidlError, match="around its call"):
        md.compile(md.settings(**setting)(lambda x: x))(1.0)


def test_the_first_nan_names_its_layer_and_line_in_either_direction(device, mode):
    step, model = mode(gradient), layers.Sequential(layers.ReLU(), Root())
    with md.settings(debug_nans=True):
        with pytest.raises(FloatingPointError, match=r"model \(Root\): log at .*test_debugging.*ops.log\(x \+ 1\)"):
            step(model[1], md.tensor([1.0, -2.0], device))
        for _ in range(3):  # A backward pass that recurs is still looked at.
            assert step(model, md.tensor([1.0, 3.0], device)).numpy() == pytest.approx([1.5, 1.25])
        with pytest.raises(md.MinidlError, match=r"model.1 \(Root\): the gradient of multiply .*x \* x.*infinity"):
            step(model, md.tensor([1.0, 0.0], device))


def test_masked_nans_and_infinities_are_no_error(device):
    x = np.random.default_rng(0).normal(size=(1, 3, 4)).astype("float32")
    x[0, 2], allowed = np.nan, np.array([[True, True, False], [False] * 3, [True, True, False]])

    def loss(x):
        y = ops.scaled_dot_product_attention(x, x, x, allowed)[0]
        return ops.cross_entropy(ops.where([True, True, True, False], y, -np.inf), [1, 0, -100])

    with md.settings(debug_nans=True):
        assert np.isfinite(gradient(loss, md.tensor(x, device)).numpy()).all()


def test_a_nan_of_the_callers_hides_no_new_one_and_is_traced_back_from_the_loss(device):
    x = md.tensor([np.nan, -1.0], device)
    with md.settings(debug_nans=True):
        with pytest.raises(md.MinidlError, match=r"log at .* made a NaN"):
            ops.log(x)
        y = ops.exp(x)
        with pytest.raises(md.MinidlError, match=r"already in an input of exp at .*y = ops.exp"):
            (y * 2).mean()


def test_a_step_that_spoils_a_weight_is_an_error_but_one_that_fp16_skips_is_not():
    w = md.Variable([[1.0, -1.0]], device="reference")
    sgd = optim.SGD([w], lr=1)
    with md.settings(debug_nans=True):
        with md.settings(precision="fp16"), md.Tape() as tape:
            loss = (w @ w.T).sum() * 1e9 + (w.T @ w).sum() * 1e9
        sgd.step(optim.clip_by_global_norm(tape.gradients(loss), 1))
        assert w.numpy().tolist() == [[1, -1]]
        w = md.Variable([[1.0, -1.0]], device="reference")
        sgd = optim.SGD([w], lr=1)
        with pytest.raises(md.MinidlError, match=r"optimiser's step at .*sgd.step"):
            sgd.step({w: [[np.nan, 0.0]]})
        with pytest.raises(md.MinidlError, match=r"a NaN in a float32\[1×2\] weight"):
            w + w


def test_print_shows_each_calls_values_as_they_were_at_its_line(device, mode, capsys):
    total, log = md.Variable(0.0, device=device), io.StringIO()

    @mode
    def step(x, rate, count):
        md.print("step", count, {"total": total})
        total.assign(total + x.sum() * rate)
        md.print(x * 2, total, rate, sep=";", file=log)

    for n in range(3):
        step(md.tensor([n, 1.0], device), n + 0.5, n)
    assert capsys.readouterr().out == "step 0 {'total': 0.0}\nstep 1 {'total': 0.5}\nstep 2 {'total': 3.5}\n"
    assert log.getvalue() == "[0. 2.];0.5;0.5\n[2. 2.];3.5;1.5\n[4. 2.];11.0;2.5\n"


def test_print_refuses_a_tensor_that_was_made_text_while_traced():
    with pytest.raises(md.MinidlError, match="as text"):
        md.compile(lambda x: md.print(f"x is {x}"))(md.tensor(1.0))
