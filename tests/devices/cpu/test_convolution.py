"""Every convolution algorithm under every instruction set, against the reference, in buffers with guards."""

import itertools
import mmap
import os
import subprocess
import sys
from unittest import mock

import hypothesis
import numpy as np
import pytest
from hypothesis import strategies as st

import minidl as md
from minidl import layers
from minidl.codegen.contraction import StandardEpilogue
from minidl.core.device import Buffer
from minidl.devices.cpu import kernel_cache, threads
from minidl.devices.cpu.convolution.solver import ALGORITHMS, Convolutions
from minidl.devices.cpu.isa import ISAS, Machine, runnable
from minidl.ir.dtypes import FLOAT32, FLOAT64
from tests.devices.gpu.candidates import chosen, context_of, geometries, in_float64, operands, problems
from tests.support.arrays import assert_close, assert_within_rounding, normal
from tests.support.sampling import for_all, sample
from tests.support.systems import forbid_page
from tests.support.tiers import exhaustive_but

CPU = md.device("cpu")
CONTEXT, CHANNELS, SAME = context_of(CPU), st.integers(1, 70), ((1, 1), (1, 1))
by_name = {"ids": lambda isa: isa.name}


def thorough():
    """Each new shape costs a compilation, so the full cross runs only with --examples."""
    return hypothesis.settings.get_current_profile_name() == "thorough"


def with_fused(x, w, dtype, residual=True, **options):
    """Forward, backward-data, backward-filter and the fused forward."""
    three = problems(x, w, dtype, **options)
    return [*three, StandardEpilogue(True, residual, residual).attached_to(three[0], folded=True)]


def solver_for(isa, more_threads=0):
    """It may plan for more threads than there are, which runs the tasks of a larger machine."""
    return Convolutions(Machine(isa, threads.count() + more_threads))


def offered(solver, problem, algorithm, context=CONTEXT):
    return [each for each in solver.candidates(problem, context) if each.configuration[0] == algorithm]


def guarded(nbytes, at_end):
    """A buffer of NaNs with a page that cannot be touched at one side, and more NaNs at the other."""
    page = mmap.PAGESIZE
    room = (nbytes // page + 2) * page
    whole = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    for fence in (0, page + room):
        forbid_page(whole.ctypes.data + fence)
    memory = whole[page:-page]
    memory[:] = 0xFF
    return Buffer(memory, 0, room, memory.ctypes.data).part((room - nbytes) * at_end, nbytes)


def run(solver, problem, candidate, arrays, at_end, keep_packed, context=CONTEXT):
    inputs = [guarded(spec.nbytes, at_end) for spec in problem.inputs]
    output, workspace = (guarded(n, at_end) for n in (problem.outputs[0].nbytes, candidate.workspace_bytes))
    for buffer, spec, array in zip(inputs, problem.inputs, arrays, strict=True):
        CPU.write(buffer, spec, array)
    if keep_packed and (nbytes := solver.packed_bytes(problem, context, candidate)):
        inputs.append(guarded(nbytes, at_end))
        solver.bind_packing(problem, context, candidate, inputs[1], inputs[-1])()
    before = [buffer.memory.tobytes() for buffer in inputs]
    solver.bind(problem, context, candidate, inputs, [output], workspace)()
    assert before == [buffer.memory.tobytes() for buffer in inputs]
    for memory, offset, nbytes, _ in (*inputs, output, workspace):
        assert (np.delete(memory, slice(offset, offset + nbytes)) == 0xFF).all()
    return CPU.read(output, problem.outputs[0])


def assert_right(solver, problem, candidates, context=CONTEXT):
    arrays = operands(problem)
    exact = in_float64(problem, arrays)
    for candidate in candidates:
        label = f"{candidate} on {problem} with {problem.op}, {solver.machine.threads} threads"
        first, *others = (run(solver, problem, candidate, arrays, *way, context) for way in [(0, 1), (1, 1), (1, 0)])
        assert_within_rounding(first, exact, max(array.size for array in arrays) / exact.size, label)
        assert all(first.tobytes() == other.tobytes() for other in others), label


class Case:
    def __init__(self, problem, more_threads, number):
        self.problem, self.more_threads, self.number, self.size = problem, more_threads, number, problem.inputs[0].size

    def __repr__(self):
        return repr(vars(self))


@st.composite
def cases(draw, algorithm, direction, rank=2):
    kernel, size, options = draw(geometries(rank))
    outer, channels = kernel[:-2], CHANNELS if rank == 2 else st.integers(1, 24)
    groups, inputs, outputs = draw(st.sampled_from([1, 1, 2, 3])), draw(channels), draw(channels)
    if algorithm == "depthwise":
        groups, inputs, outputs = draw(st.integers(2, 70)), 1, 1
    elif algorithm == "narrow":
        groups, inputs, outputs = draw(st.integers(2, 20)), draw(st.integers(1, 2)), draw(st.integers(1, 2))
        size[-1] += (more := draw(st.sampled_from([0, 0, 9]))) * options["dilation"][-1] + draw(st.integers(0, 30))
        kernel = (*kernel[:-1], kernel[-1] + more)
    elif algorithm == "thin":
        groups, inputs, kernel = 1, draw(st.integers(1, 3)), (*kernel[:-1], kernel[-1] + 1)
        size[-1] += options["dilation"][-1]
    elif algorithm == "direct_gradient":
        inputs = draw(st.sampled_from([1, 3, inputs]))
        size[-1] += draw(st.sampled_from([0, 0, 70]))
    elif algorithm == "winograd":
        stride = draw(st.integers(1, 2))
        is_thin = stride == 2 and direction in (0, 3) and draw(st.booleans())
        groups, inputs, outputs = 1, draw(st.integers(2, 4)) if is_thin else max(inputs, 8), max(outputs, 8)
        kernel = (*outer, *[draw(st.integers(stride + 1, 5 * stride))] * 2)
        size = [*size[:-2], *(n + draw(st.integers(0, 12)) for n in size[-2:])]
        size = [max(n, k - sum(pads)) for n, k, pads in zip(size, kernel, options["padding"], strict=True)]
        options |= {"stride": (*(1 for _ in outer), stride, stride), "dilation": (*options["dilation"][:-2], 1, 1)}
    elif draw(st.integers(0, 3)) == 3 and rank == 2:
        kernel, options = (1, 1), {}
    x, w = (draw(st.integers(1, 3)), groups * inputs, *size), (groups * outputs, inputs, *kernel)
    too_wide = {"thin": inputs > 1, "narrow": max(inputs, outputs) > 1}.get(algorithm)  # for two lanes of float64
    dtype = draw(st.sampled_from([FLOAT32] if too_wide else [FLOAT32, FLOAT64]))
    problem = with_fused(x, w, dtype, draw(st.booleans()), groups=groups, **options)[direction]
    return Case(problem, draw(st.sampled_from([0, 1, 14])), draw(st.integers(0, 11)))


DIRECTIONS = {  # as `with_fused` numbers them
    "depthwise": (0, 1, 2, 3),
    "narrow": (0, 1, 2, 3),
    "winograd": (0, 1, 2, 3),
    "thin": (1,),
    "gemm_gradient": (2,),
    "direct_gradient": (2,),
    "direct": (0, 1, 3),
}
TIERS = {"avx": pytest.mark.exhaustive, "generic": pytest.mark.thorough}


@pytest.mark.parametrize(
    ("isa", "rank"),
    [
        *(pytest.param(isa, 2, id=isa.name, marks=TIERS.get(isa.name, [])) for isa in runnable()),
        pytest.param(runnable()[0], 3, id="3d", marks=pytest.mark.thorough),
    ],
)
@pytest.mark.parametrize(("algorithm", "direction"), [(a, n) for a in ALGORITHMS for n in DIRECTIONS[a]])
def test_each_algorithm_matches_the_reference(isa, rank, algorithm, direction):
    def test(case):
        solver = solver_for(isa, case.more_threads)
        context = CONTEXT._replace(fixed_sizes=case.number >= 6)
        candidates = offered(solver, case.problem, algorithm, context)
        assert_right(solver, case.problem, [candidates[case.number % len(candidates)]], context)

    strategy, name = cases(algorithm, direction, rank), f"{algorithm} {direction} {isa.name}"
    if thorough():
        for_all(strategy, test, name)
    for case in sample(strategy, 1, name):
        test(case)


@pytest.mark.parametrize(
    ("w", "options"),
    [
        ((20, 12, 3), {"padding": ((1, 1),)}),
        ((12, 1, 4), {"groups": 12, "padding": ((3, 0),)}),
        pytest.param((12, 12, 5), {"stride": (3,), "dilation": (2,), "padding": ((4, 2),)}, marks=pytest.mark.thorough),
    ],
)
def test_one_kernel_serves_a_signal_of_any_length(w, options):
    solver, sources = solver_for(runnable()[0]), []
    for length in (40, 7, 133):
        sources.append(set())
        for problem in with_fused((2, 12, length), w, FLOAT32, **options):
            found = solver.candidates(problem, CONTEXT)
            candidate = next(x for x in found if x.configuration[0] in ("direct", "depthwise", "gemm_gradient"))
            assert_right(solver, problem, [candidate])
            sources[-1].update(solver.sources(problem, CONTEXT, candidate))
    assert sources[0] == sources[2]


@pytest.mark.parametrize(("algorithm", "direction"), [(a, n) for a in ALGORITHMS for n in DIRECTIONS[a]])
def test_a_value_that_is_not_finite_reaches_only_its_own_windows(algorithm, direction):
    inputs, groups = {"depthwise": (9, 9), "narrow": (6, 3), "thin": (3, 1)}.get(algorithm, (9, 1))
    problem = with_fused((2, inputs, 9, 10), (9, inputs // groups, 3, 3), FLOAT32, padding=SAME, groups=groups)
    solver, arrays = solver_for(runnable()[0]), operands(problem := problem[direction])
    arrays[0][0, 0, 0, 0], arrays[0][1, -1, 5, 4] = np.inf, np.nan if direction != 2 else 1
    exact = in_float64(problem, arrays)
    assert 0 < (~np.isfinite(exact)).sum() < exact.size / 2
    for keep_packed in (0, 1):
        got = run(solver, problem, offered(solver, problem, algorithm)[0], arrays, 0, keep_packed)
        np.testing.assert_allclose(got, exact, rtol=1e-5, atol=1e-5, equal_nan=True)


@pytest.mark.parametrize("groups", [1, 9], ids=["winograd", "depthwise"])
def test_an_infinity_in_a_volume_reaches_only_its_own_windows(groups):
    solver = solver_for(runnable()[0])
    for problem in problems((1, 9, 6, 9, 10), (9, 9 // groups, 3, 3, 3), FLOAT32, padding=((1, 1),) * 3, groups=groups):
        arrays = operands(problem)
        arrays[0][0, 1, 2, 4, 4] = np.inf
        exact = in_float64(problem, arrays)
        assert 0 < (~np.isfinite(exact)).sum() < exact.size / 2
        got = run(solver, problem, next(solver.candidates(problem, CONTEXT)), arrays, 0, 0)
        np.testing.assert_allclose(got, exact, rtol=1e-5, atol=1e-4, equal_nan=True)


def test_winograd_falls_back_only_for_the_launches_that_need_it(monkeypatch):
    problem, solver = problems((1, 9, 9, 10), (9, 9, 3, 3), FLOAT32, padding=SAME)[0], solver_for(runnable()[0])
    candidate, launched, run_job = offered(solver, problem, "winograd")[0], [], threads.run
    monkeypatch.setattr(threads, "run", lambda job, keep: launched.append(run_job(job)))
    buffers = [guarded(n, 0) for n in (*(spec.nbytes for spec in (*problem.inputs, *problem.outputs)), 2**20)]
    CPU.write(buffers[1], problem.inputs[1], operands(problem)[1])
    convolve, counts = solver.bind(problem, CONTEXT, candidate, buffers[:2], buffers[2:3], buffers[3]), []
    for value in (1, np.inf, 1):
        CPU.write(buffers[0], problem.inputs[0], np.full(problem.inputs[0].shape, value, FLOAT32))
        launched.clear()
        convolve()
        counts.append(len(launched))
    assert counts[0] == counts[2] < counts[1]


@pytest.mark.parametrize("channels", exhaustive_but(range(1, 71, 5), range(1, 71)))
@pytest.mark.thorough
def test_every_channel_count_is_right(channels):
    cross = list(itertools.product(runnable(), range(4)))
    for isa, direction in cross if thorough() else [cross[channels * 5 % len(cross)]]:
        solver, x = solver_for(isa), (2, channels, 5, 6)
        dense = with_fused(x, (71 - channels, channels, 3, 3), FLOAT32, padding=SAME)[direction]
        depthwise = with_fused(x, (channels, 1, 3, 3), FLOAT32, padding=SAME, groups=channels)[direction]
        firsts = [each for algorithm in ALGORITHMS for each in offered(solver, dense, algorithm)[:1]]
        assert_right(solver, dense, firsts if thorough() else [firsts[channels // 4 % len(firsts)]])
        assert_right(solver, depthwise, [next(solver.candidates(depthwise, CONTEXT))])


LARGE = {  # past the sizes at which the algorithms start to cut their work up
    "deep": ((1, 1100, 3, 4), (20, 1100, 3, 3), {"padding": SAME}),
    "wide": ((1, 20, 4, 3), (1100, 20, 3, 3), {"padding": SAME, "stride": (2, 1)}),
    "pointwise": ((3, 300, 9, 11), (270, 300, 1, 1), {}),
    "stem": ((2, 3, 60, 70), (24, 3, 7, 7), {"padding": ((3, 3), (3, 2)), "stride": (2, 2)}),
    "grey": ((3, 1, 5, 300), (70, 1, 3, 3), {"padding": SAME}),
    "mostly padding": ((5, 20, 7, 6), (24, 20, 3, 3), {"padding": ((6, 6), (6, 7)), "dilation": (6, 5)}),
    "thin and mostly padding": ((5, 2, 3, 4), (9, 2, 2, 3), {"padding": ((5, 4), (3, 6)), "stride": (2, 1)}),
    "narrow groups": ((2, 148, 19, 35), (111, 4, 3, 3), {"padding": SAME, "groups": 37, "stride": (1, 2)}),
    "many taps": ((1, 17, 20, 40), (17, 1, 13, 19), {"padding": ((6, 6), (9, 9)), "groups": 17}),
    "many tiles, some short": ((3, 16, 47, 52), (8, 16, 3, 3), {}),
    "many tiles of four phases": ((3, 9, 45, 56), (8, 9, 3, 3), {"padding": ((1, 1), (0, 1)), "stride": (2, 2)}),
}


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.thorough] * ("groups" in LARGE[name][2])) for name in LARGE]
)
def test_work_that_is_cut_into_blocks_is_right(name):
    (x, w, options), solver = LARGE[name], solver_for(runnable()[0])
    for number, problem in enumerate(with_fused(x, w, FLOAT32, **options)[not thorough() :], len(name)):
        context = CONTEXT._replace(fixed_sizes=number % 2 == 0)
        own = [offered(solver, problem, algorithm, context)[: None if thorough() else 1] for algorithm in ALGORITHMS]
        assert_right(solver, problem, itertools.chain(*own), context)


@pytest.mark.parametrize("isa", exhaustive_but(runnable()[:1], ISAS.values()))
@pytest.mark.thorough
def test_a_transformed_filter_too_large_for_the_cache_is_stored_past_it_in_whole_lines(isa):
    solver = solver_for(isa, more_threads=3)
    for problem in problems((1, 131, 4, 5), (125, 131, 3, 3), FLOAT32, padding=SAME)[:2]:
        candidate = next(each for each in offered(solver, problem, "winograd") if "4x4" in each.algorithm)
        packing = solver.sources(problem, CONTEXT, candidate)[0]
        assert ("nontemporal" in packing) == (isa.vector_bytes == 64)
        assert kernel_cache.machine_code(packing, isa)
        if isa in runnable():
            assert_right(solver, problem, [candidate])


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_step_aligns_the_workspace_that_such_stores_need(precision):
    layer, x = layers.CudnnConvolution(125, 3, padding=1), md.tensor(normal(3, 131, 13, 13), CPU)
    layer.to_device(CPU).setup(x.shape[1:])
    with md.settings(prefer="no_workspace"):
        direct = layer(x).numpy()
    with md.settings(precision=precision):
        step = md.compile(lambda x: layer(x).astype("float32"))
        assert any("winograd F(4x4" in launch.algorithm for launch in step.explain(x).launches)
        for result in (step(x), layer(x).astype("float32")):
            assert (
                np.abs(result.numpy() - direct).max() < (1e-4 if precision == "fp32" else 2e-2) * np.abs(direct).max()
            )


@pytest.mark.parametrize("isa", [isa for isa in ISAS.values() if isa not in runnable()], **by_name)
@pytest.mark.thorough
def test_sets_that_cannot_run_here_compile(isa):
    solver, compiled = solver_for(isa), set()
    shapes = ((9, 9, 3, 3), 1), ((9, 1, 3, 3), 1), ((9, 1, 3, 3), 9)
    for w, groups in shapes:
        for problem in with_fused((2, w[1] * groups, 5, 6), w, FLOAT32, padding=SAME, groups=groups)[1:]:
            for candidate in solver.candidates(problem, CONTEXT):
                if (key := (candidate.configuration[0], type(problem.op))) not in compiled:
                    compiled.add(key)
                    assert all(kernel_cache.machine_code(s, isa) for s in solver.sources(problem, CONTEXT, candidate))
    assert {algorithm for algorithm, _ in compiled} == set(ALGORITHMS)


@pytest.mark.parametrize(
    ("x", "w", "options", "expected"),
    [
        ((32, 64, 56, 56), (64, 64, 3, 3), {}, ["winograd"] * 3),
        ((32, 128, 28, 28), (256, 128, 3, 3), {"stride": (2, 2), "padding": SAME}, ["winograd"] * 3),
        ((32, 256, 14, 14), (512, 256, 3, 3), {"stride": (2, 2), "padding": SAME}, ["direct", "direct", "gemm"]),
        ((32, 3, 224, 224), (32, 3, 3, 3), {"stride": (2, 2)}, ["direct", "col2im", "direct"]),
        ((32, 96, 56, 56), (96, 1, 3, 3), {"groups": 96}, ["depthwise"] * 3),
        ((16, 4, 64, 64), (8, 4, 3, 3), {}, ["direct", "col2im", "gemm"]),
        ((2, 32, 48, 48, 48), (32, 32, 3, 3, 3), {}, ["winograd"] * 3),
        ((2, 1, 48, 48, 48), (32, 1, 3, 3, 3), {}, ["direct", "col2im", "direct"]),
        ((2, 32, 24, 24, 24), (32, 1, 7, 7, 7), {"groups": 32}, ["narrow"] * 3),
        ((8, 96, 56, 56), (96, 1, 31, 31), {"groups": 96}, ["narrow"] * 3),
        ((8, 3, 256, 256), (3, 1, 11, 11), {"groups": 3}, ["narrow"] * 3),
        ((8, 64, 56, 56), (64, 2, 3, 3), {"groups": 32}, ["narrow"] * 3),
        ((8, 64, 4096), (64, 64, 5), {}, ["direct", "direct", "gemm"]),
    ],
)
def test_the_heuristic_takes_the_specialised_algorithm_and_no_workspace_takes_none(x, w, options, expected):
    three = problems(x, w, FLOAT32, **options)
    assert [chosen(CPU, problem).algorithm.split()[0] for problem in three] == expected
    with md.settings(prefer="no_workspace"):
        assert {(chosen(CPU, p).engine, chosen(CPU, p).workspace_bytes) for p in three} == {("jit", 0)}


@pytest.mark.parametrize(
    ("x", "w", "groups"),
    [
        ((1, 3, 224, 224), (64, 3, 7, 7), 1),
        ((1, 64, 56, 56), (64, 64, 3, 3), 1),
        ((1, 512, 7, 7), (512, 512, 3, 3), 1),
        ((1, 960, 7, 7), (160, 960, 1, 1), 1),
        ((1, 384, 14, 14), (384, 1, 3, 3), 384),
    ],
)
def test_a_batch_of_one_gives_most_of_sixteen_threads_work(x, w, groups):
    solver, context = Convolutions(Machine(ISAS["avx512"], 16)), CONTEXT._replace(fixed_sizes=True)
    for problem in with_fused(x, w, FLOAT32, padding=((w[2] // 2,) * 2,) * 2, groups=groups):
        assert solver._plan(problem, context, next(solver.candidates(problem, context))).calls[0].tasks >= 12, problem


REPEATED = """
import hashlib, numpy as np, minidl as md
from minidl import layers
md.seed(0)
model = layers.Sequential(*(layers.Convolution(16, k, groups=g, bias=False) for k, g in [(3, 1), (3, 1), (3, 16)]))
x, dy = (np.random.default_rng(0).standard_normal(shape, np.float32) for shape in [(4, 3, 40, 40), (4, 16, 34, 34)])
def results():
    y, (dx, grads) = model(x), model.backward(dy)
    return [each.numpy() for each in (y, dx, *grads.values())]
assert len({b"".join(each.tobytes() for each in results()) for _ in range(20)}) == 1
ours = results()
model.to_device("reference")
for got, expected in zip(ours, results(), strict=True):
    np.testing.assert_allclose(got, expected, atol=1e-5 * np.abs(expected).max())
"""


@pytest.mark.thorough
def test_sixteen_threads_give_the_same_bits_every_time():
    subprocess.run([sys.executable, "-c", REPEATED], env=os.environ | {"MINIDL_THREADS": "16"}, check=True, timeout=120)


@pytest.mark.parametrize("bias", [False, True], ids=["plain", "fused"])
@pytest.mark.parametrize("prefer", ["fastest", "autotune"])
def test_compiled_inference_packs_a_filter_only_when_it_has_changed(bias, prefer):
    layer, x, runs = layers.Convolution(4, 3, bias=bias, prefer=prefer).eval(), normal(2, 8, 6, 6), []
    bind_packing = Convolutions.bind_packing

    def counted(*arguments):
        launch = bind_packing(*arguments)
        return lambda: runs.append(launch())

    with mock.patch.object(Convolutions, "bind_packing", counted):
        infer = md.compile(layer)
        infer(x)
        for factor in (2, -1):
            runs.clear()
            layer.weight.assign(layer.weight * factor)
            for _ in range(3):
                assert_close(infer(x), layer(x))
            assert len(runs) == 1


def test_a_large_result_is_right_when_it_goes_past_the_cache(monkeypatch):
    monkeypatch.setattr("minidl.devices.cpu.convolution.builder.UNCACHED_BYTES", 0)
    solver = solver_for(runnable()[0])
    for w, groups, algorithm in [((48, 8, 1, 1), 1, "direct"), ((48, 1, 3, 3), 48, "depthwise")]:
        for outputs in (w[0], w[0] - 8):  # Only every other pixel of the second starts on a line.
            channels = (outputs, outputs) if groups > 1 else (w[1], 1)
            problem = with_fused((1, channels[0], 5, 11), (outputs, *w[1:]), FLOAT32, groups=channels[1])[3]
            candidate = offered(solver, problem, algorithm)[0]
            if solver.machine.isa.vector_bytes == 64 and outputs == w[0]:
                assert "nontemporal" in solver.sources(problem, CONTEXT, candidate)[-1]
            assert_right(solver, problem, [candidate])


@pytest.mark.parametrize("algorithm", ["depthwise", "narrow", "winograd", "gemm_gradient", "direct_gradient"])
def test_a_cell_that_only_an_output_beyond_the_edge_would_read_reaches_no_filter(algorithm):
    groups = 9 if algorithm in ("depthwise", "narrow") else 1
    problem = problems((1, 9, 8, 20), (9, 9 // groups, 3, 3), FLOAT32, stride=(2, 2), groups=groups)[2]
    solver, arrays = solver_for(runnable()[0]), operands(problem)
    exact = in_float64(problem, arrays)
    arrays[0][..., -1] = arrays[0][..., -1, :] = np.nan
    got = run(solver, problem, offered(solver, problem, algorithm)[0], arrays, 0, 0)
    np.testing.assert_allclose(got, exact, rtol=1e-5, atol=1e-5)


def test_every_batch_size_shares_one_transformed_filter():
    solver, context, layouts = Convolutions(Machine(runnable()[0], 1)), CONTEXT._replace(fixed_sizes=True), set()
    for batch in (1, 3):
        problem = problems((batch, 16, 12, 12), (16, 16, 3, 3), FLOAT32, padding=SAME)[0]
        candidate = next(x for x in offered(solver, problem, "winograd", context) if "F(4x4" in x.algorithm)
        layouts.add(solver.packed_layout(problem, context, candidate))
    assert len(layouts) == 1
