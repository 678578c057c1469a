"""Running every candidate of one convolution solver, and comparing each with another way to the same result."""

import os
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import strategies as st

import minidl as md
from minidl.core.settings import current_scope
from minidl.devices.gpu.kernel_cache import binary_of
from minidl.ir.dtypes import FLOAT64
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import ConvForward, Geometry
from minidl.tuning.solver import Binding, Context
from tests.ops.strategies import pairs, tuples
from tests.support.arrays import assert_within_rounding
from tests.support.watching import poisoned


class Drawn(NamedTuple):
    problems: list[Problem]

    @property
    def size(self):
        return self.problems[0].outputs[0].size


@st.composite
def geometries(draw, rank=2):
    """A kernel's size, an input's size that it fits in, and the options of `problems`."""
    longest, most_spare = (7, 14) if rank < 3 else (4, 6)
    kernel, stride = draw(tuples(1, longest, rank) | st.just((3,) * rank)), draw(tuples(1, 3, rank))
    dilation = draw(st.just((1,) * rank) | tuples(1, 3, rank))
    padding, spare = draw(st.tuples(*[pairs(0, 3)] * rank)), draw(tuples(0, most_spare, rank))
    axes = zip(kernel, dilation, padding, spare, strict=True)
    size = [max(d * (k - 1) + 1 - sum(pads), 1) + more for k, d, pads, more in axes]
    return kernel, size, {"stride": stride, "padding": padding, "dilation": dilation}


ARCHITECTURES = ("sm_75", "sm_90", "sm_120")  # the oldest that minidl takes, the H100's and the newest


def chosen(device, problem):
    return device.choose(problem, current_scope())


def problems(x, w, dtype, stride=None, padding=None, dilation=None, groups=1):
    """The three directions of a convolution of these shapes."""
    plain = Geometry.plain(len(x) - 2)
    stride, padding, dilation = stride or plain.stride, padding or plain.padding, dilation or plain.dilation
    op, specs = (
        ConvForward(Geometry(stride, padding, dilation, groups)),
        (Spec.channels_last(x, dtype), Spec.channels_last(w, dtype)),
    )
    return [Problem(op, specs), *op.backward_problems(*specs)]


def solver_of(device, kind):
    return next(solver for solver in device.selector.solvers if type(solver) is kind)


def context_of(device, precision="fp32"):
    return Context(device.hardware, device.libraries, precision, False)


def operands(problem):
    """In 64ths, which every float type holds exactly, TF32 too."""
    random = np.random.default_rng(0)
    return [random.integers(-127, 128, spec.shape, np.int8) / np.float32(64) for spec in problem.inputs]


def run(device, problem, binding, arrays):
    with poisoned(device):
        inputs = [device.allocate(spec.nbytes) for spec in problem.inputs]
        output, workspace = map(device.allocate, (problem.outputs[0].nbytes, binding.candidate.workspace_bytes))
    for buffer, spec, array in zip(inputs, problem.inputs, arrays, strict=True):
        device.write(buffer, spec, array)
    binding.bind(problem, inputs, [output], workspace)()
    return device.read(output, problem.outputs[0])


def first_result(device, solver, problem, arrays):
    context = context_of(device)
    return run(device, problem, Binding(solver, next(solver.candidates(problem, context)), context), arrays)


def in_float64(problem, arrays):
    device, wide = md.device("reference"), Problem(problem.op, tuple(Spec(a.shape, FLOAT64) for a in arrays)).as_taken()
    solver = next(
        solver for solver in device.selector.solvers if isinstance(problem.op, solver.ops) and solver.suits(wide, None)
    )
    return first_result(device, solver, wide, arrays)


def assert_candidates_match(device, kind, problem, expected=in_float64, precision="fp32", pick=list):
    """`pick` takes the solver's candidates to those that are to run."""
    solver, context, arrays = solver_of(device, kind), context_of(device, precision), operands(problem)
    assert solver.suits(problem, context)
    candidates, exact = pick(solver.candidates(problem, context)), expected(problem, arrays).astype(FLOAT64)
    assert candidates
    device.compile([source for each in candidates for source in solver.sources(problem, context, each)])
    for candidate in candidates:
        got = run(device, problem, Binding(solver, candidate, context), arrays)
        terms = max(array.size for array in arrays) / exact.size
        assert_within_rounding(got, exact, terms, f"{candidate.algorithm} on {problem} with {problem.op}")


def assert_keeps_nan_to_its_taps(device, kind, problem):
    """For a filter's gradient, whose last tiles should stick out of the output."""
    arrays = operands(problem)
    arrays[0][(slice(None), 1, *[slice(-2, None)] * problem.op.geometry.rank)] = np.nan
    got, exact = first_result(device, solver_of(device, kind), problem, arrays), in_float64(problem, arrays)
    assert 0 < np.isnan(exact).sum() < exact.size / problem.inputs[0].shape[1]
    assert np.array_equal(np.isnan(got.astype(FLOAT64)), np.isnan(exact))


def plain_cudnn(problem, arrays):
    from minidl.devices.cuda.cudnn_plans import Cudnn

    device = md.device("cuda")
    return first_result(device, solver_of(device, Cudnn), problem, arrays)


def assert_compiles(sources, architectures=ARCHITECTURES):
    """Each for one of the architectures, or for all under MINIDL_TEST_EVERY_ARCHITECTURE, as in `.ci/platforms`."""
    pytest.importorskip("cuda.bindings.nvrtc")
    from minidl.devices.cuda.nvrtc import Nvrtc, nvidia_target

    every = os.environ.get("MINIDL_TEST_EVERY_ARCHITECTURE")
    for number, architecture in enumerate(architectures):
        own = [source for source in sources if every or len(source) % len(architectures) == number]
        assert all(binary_of(Nvrtc(nvidia_target(architecture, 1)), source).startswith(b"\x7fELF") for source in own)
