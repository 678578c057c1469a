"""A norm's backward as one kernel: staged along its rows, with the weights' gradients summed across them."""

import pytest

import minidl as md
from minidl import ops
from minidl.devices.gpu.nests.column_sums import SummedColumns
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.arrays import assert_close_to_scale, normal
from tests.support.watching import poisoned


def own_norm(x, shape, weight, bias):
    return x / ops.sqrt((x * x).mean(-1, keepdims=True) + 1e-5) * weight + bias


def gradients(norm, x, g, shift, weight, bias):
    with md.Tape() as tape:
        sources = list(map(tape.watch, (x, shift, weight, bias)))
        loss = (norm(x + shift, x.shape[-1], weight, bias) * g).sum()
    return list(tape.gradients(loss, sources).values())


def joins(device, norm, shape, dtype="float32"):
    """Return whether the sums ran in the rows' kernel, once the gradients have been found right."""
    arrays = [normal(*size, seed=n) for n, size in enumerate([shape, shape, *[shape[-1:]] * 3])]
    arrays[1] = md.tensor(arrays[1], "reference", dtype).numpy()
    expected = gradients(norm, *(md.tensor(array, "reference") for array in arrays))
    step, inputs = md.compile(lambda *inputs: gradients(norm, *inputs)), [md.tensor(x, device) for x in arrays]
    with poisoned(device):
        for got, wanted in zip(step(*inputs), expected, strict=True):
            assert_close_to_scale(got, wanted, 2e-5)
    return any("column sums" in launch.op for launch in step.explain(*inputs).launches)


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
@pytest.mark.parametrize(("norm", "shape"), [(ops.layer_norm, (3, 19, 328)), (own_norm, (701, 12))])
def test_the_weights_gradients_join_the_rows_kernel(norm, shape):
    assert joins(EmulatedGpu(SummedColumns), norm, shape)


@pytest.mark.gpu
@pytest.mark.parametrize("norm", [ops.layer_norm, own_norm])
@pytest.mark.parametrize("shape", [(9, 197, 768), (40_001, 96), (5, 576), (3000, 7), (700, 4096), (1001, 333)], ids=str)
def test_the_weights_gradients_join_the_rows_kernel_on_a_gpu(norm, shape):
    assert joins(md.device("cuda"), norm, shape, "bfloat16")


@pytest.mark.gpu
def test_rows_that_are_too_long_for_registers_keep_a_separate_kernel():
    assert not joins(md.device("cuda"), ops.layer_norm, (50, 40_000))
