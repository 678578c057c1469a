"""A value that is not finite reaches only its own windows, though cuDNN's transforms spread it."""

import numpy as np
import pytest

import minidl as md
from minidl.devices.gpu.convolution.non_finite import repair
from minidl.ir.dtypes import FLOAT32, FLOAT64
from minidl.tuning.solver import Binding
from tests.devices.gpu.candidates import assert_compiles, context_of, in_float64, problems, run, solver_of
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.arrays import normal


def with_an_infinity(problem):
    first, second = (normal(*spec.shape, seed=seed).astype(spec.dtype) for seed, spec in enumerate(problem.inputs))
    first[0, 0, *(2,) * (first.ndim - 2)] = np.inf
    return [first, second]


def assert_same_but_for_rounding(got, exact, label):
    finite = np.isfinite(exact)
    assert finite.any() and not finite.all()
    np.testing.assert_array_equal(np.isfinite(got), finite, label)
    np.testing.assert_allclose(got[finite], exact[finite], rtol=0, atol=2e-4 * abs(exact[finite]).max(), err_msg=label)


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
@pytest.mark.parametrize(("dtype", "rank"), [(FLOAT32, 2), (FLOAT64, 3)], ids=str)
def test_only_what_is_not_finite_is_computed_again(dtype, rank):
    device, size, kernel = EmulatedGpu(), (19, 17, 6)[:rank], (3, 2, 3)[:rank]
    stride, padding, dilation = (2, 1, 2)[:rank], ((2, 1), (0, 3), (2, 0))[:rank], (1, 2, 1)[:rank]
    for problem in problems((3, 6, *size), (4, 3, *kernel), dtype, stride, padding, dilation, groups=2):
        arrays, (spec,) = with_an_infinity(problem), problem.outputs
        exact = in_float64(problem, arrays)
        spoilt = np.where(np.random.default_rng(0).random(exact.shape) < 0.5, np.nan, exact)
        kept = np.isfinite(spoilt)
        spoilt[kept] = 7
        *inputs, output = buffers = [device.allocate(each.nbytes) for each in (*problem.inputs, spec)]
        for buffer, each, array in zip(buffers, (*problem.inputs, spec), (*arrays, spoilt), strict=True):
            device.write(buffer, each, array)
        repair(device.emulator, problem, inputs, output)()
        assert_same_but_for_rounding(device.read(output, spec), np.where(kept, 7, exact), problem.op.name)
    assert_compiles(list(device.emulator.libraries))


@pytest.mark.gpu
@pytest.mark.parametrize("precision", ["fp32", "tf32"])
@pytest.mark.parametrize("kernel", [3, 5])
def test_no_plan_of_cudnn_spreads_an_infinity(kernel, precision):
    from minidl.devices.cuda.cudnn_plans import Cudnn

    device, padding = md.device("cuda"), ((kernel // 2,) * 2,) * 2
    solver, context = solver_of(device, Cudnn), context_of(device, precision)
    mended = 0
    for problem in problems((8, 32, 28, 28), (32, 32, kernel, kernel), FLOAT32, padding=padding):
        arrays = with_an_infinity(problem)
        finite = np.isfinite(in_float64(problem, arrays))
        for candidate in solver.candidates(problem, context):
            got = run(device, problem, Binding(solver, candidate, context), arrays)
            assert np.isfinite(got[finite]).all(), f"{candidate.algorithm} on {problem}"
            mended += len(solver.sources(problem, context, candidate))
    assert bool(mended) == (precision == "fp32")
