"""The copy that keeps dropped values out of a product's gradients."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.compiler.passes import alignment
from minidl.core.dispatch import apply
from minidl.devices.gpu import used_lines
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from minidl.ops.products import UsedLines
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.arrays import assert_close_to_scale, normal
from tests.support.watching import choices_of, poisoned

GPU = pytest.mark.gpu
EMULATED = pytest.param("emulated", marks=[pytest.mark.thorough, pytest.mark.skipif(not COMPILER, reason="needs g++")])


@pytest.fixture(params=[EMULATED, pytest.param("cuda", marks=GPU)])
def device(request):
    return EmulatedGpu(used_lines.UsedLineCopies) if request.param == "emulated" else md.device("cuda")


@pytest.mark.parametrize(
    "dtype", [BFLOAT16, *(pytest.param(x, marks=GPU) for x in (FLOAT16, FLOAT32, FLOAT64))], ids=str
)
def test_only_what_is_not_finite_in_a_line_without_a_gradient_becomes_zero(device, dtype):
    x, g = normal(131, 67).astype(dtype), np.zeros((131, 6), dtype)
    x[::3, ::5], x[1::7, 3], x[-2:, -1] = np.nan, np.inf, -np.inf
    g[::2, 1], g[1::8, -1], g[5::16, 2], g[:, 0] = 1, -1, np.nan, 1
    expected = np.where(np.isfinite(x.astype(FLOAT64)) | (g[:, 1:] != 0).any(1, keepdims=True), x, 0).astype(FLOAT64)
    for factor in md.tensor(x, device), md.tensor(x.T.copy(), device).T:
        gradient = md.tensor(g, device)[:, :0:-1]
        with choices_of(device) as choices, poisoned(device):
            (by_rows,), (by_columns,) = apply(UsedLines(0), factor, gradient), apply(UsedLines(1), factor.T, gradient.T)
        assert {choice.algorithm for choice in choices} == {"checked copy"}
        np.testing.assert_array_equal(by_rows.numpy().astype(FLOAT64), expected)
        np.testing.assert_array_equal(by_columns.numpy().astype(FLOAT64).T, expected)


@pytest.mark.parametrize(
    "device", [pytest.param("emulated", marks=pytest.mark.exhaustive), pytest.param("cuda", marks=GPU)], indirect=True
)
def test_a_dropped_nan_reaches_no_gradient_of_padded_products(device, monkeypatch):
    monkeypatch.setattr(used_lines, "SMALLEST_GRADIENT", 0)
    monkeypatch.setattr(alignment, "FEWEST_OPERATIONS", 0)
    monkeypatch.setattr(alignment, "SHORTEST_SIDE", 0)
    monkeypatch.setattr(device, "asynchronous", True)

    def step(x, up, head):
        with md.settings(precision="bf16"), md.Tape() as tape:
            logits = ops.linear(ops.tanh(ops.linear(tape.watch(x), tape.watch(up))), tape.watch(head))
            logits = ops.where(np.arange(13) < 12, logits, -np.inf)
            loss = ops.cross_entropy(logits[:, :-1].reshape(21, 13), np.arange(21) % 12)
        return loss, *tape.gradients(loss, [x, up, head]).values()

    x, up, head = arrays = normal(3, 8, 16), normal(11, 16) / 4, normal(13, 11)
    expected, compiled = step(*(md.tensor(each, "reference") for each in arrays)), md.compile(step)
    x[:, -1], head[-1] = np.nan, np.inf
    inputs = [md.tensor(each, device) for each in (x, up, head)]
    for got, wanted in zip(compiled(*inputs), expected, strict=True):
        assert_close_to_scale(got, wanted, 2**-6)
    assert "bfloat16[24×64] row-major = UsedLines" in str(compiled.explain(*inputs).graph)
