"""The `miopen` engine, over a stand-in that convolves and that refuses a wrong descriptor or a short workspace."""

import ctypes
import gc
from unittest import mock

import numpy as np
import pytest

from minidl import layers
from minidl.devices import hip
from minidl.devices.hip.miopen import Miopen
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from minidl.ir.scope import Scope, Settings
from minidl.support import files
from minidl.support.errors import DeviceError, UnavailableError
from minidl.tuning import proof
from minidl.tuning.measure import Bench
from minidl.tuning.solver import Binding
from tests.devices.gpu.candidates import assert_candidates_match, operands, problems, run
from tests.support.arrays import assert_close, normal
from tests.support.watching import choices_of

SAME = {"padding": ((1, 1), (1, 1))}
CASES = {
    "plain": ((4, 5, 9, 8), (6, 5, 3, 3), FLOAT32, SAME),
    "every axis differs": (
        (2, 4, 17, 11),
        (6, 4, 3, 2),
        BFLOAT16,
        {"stride": (3, 1), "padding": ((2, 2), (1, 1)), "dilation": (1, 2)},
    ),
    "groups": ((2, 6, 7, 7), (9, 2, 3, 3), FLOAT16, {"groups": 3}),
    "axes of size 1": ((1, 1, 1, 5), (1, 1, 1, 1), FLOAT32, {}),
    "a signal": ((3, 4, 21), (5, 4, 5), FLOAT32, {"stride": (2,), "padding": ((2, 2),)}),
    "a volume": ((2, 3, 5, 6, 7), (4, 3, 2, 3, 3), FLOAT32, {"stride": (1, 2, 1), "padding": ((1, 1), (0, 0), (2, 2))}),
    "padding that may as well be equal": (
        (2, 3, 8, 8),
        (4, 3, 3, 3),
        FLOAT32,
        {"stride": (2, 2), "padding": ((1, 0), (1, 0))},
    ),
    "unequal padding": ((2, 3, 8, 9), (4, 3, 3, 2), BFLOAT16, {"stride": (2, 1), "padding": ((0, 1), (3, 1))}),
    "a causal signal": ((2, 1, 19), (3, 1, 4), FLOAT32, {"padding": ((6, 0),), "dilation": (2,)}),
}
FORWARD = problems(*CASES["plain"][:3], **SAME)[0]


@pytest.fixture(autouse=True)
def _nothing_is_proven_or_said(monkeypatch, tmp_path):
    monkeypatch.setattr(files, "_warned", set())
    monkeypatch.setattr(proof, "cached_kernel", lambda _, *rest: files.cached_kernel(tmp_path / "proofs", *rest))


def choose(device, problem=FORWARD, **settings):
    return device.choose(problem, Scope(Settings(**settings), engine="cudnn"))


@pytest.mark.parametrize("name", CASES)
def test_every_solution_matches_the_reference_in_every_direction(name, gpu):
    x, w, dtype, options = CASES[name]
    for problem in problems(x, w, dtype, **options):
        assert_candidates_match(gpu, Miopen, problem)


def test_the_stand_in_refuses_a_short_workspace(gpu):
    solver, candidate, context = Binding.of(choose(gpu))
    short = Binding(solver, candidate._replace(workspace_bytes=candidate.workspace_bytes - 1), context)
    with pytest.raises(DeviceError, match="BadParm"):
        run(gpu, FORWARD, short, operands(FORWARD))


def test_the_stand_in_refuses_a_wrong_descriptor(gpu, monkeypatch):
    monkeypatch.setattr("minidl.devices.hip.miopen_calls.channels_last", lambda rank: tuple(range(rank)))
    with pytest.raises(DeviceError, match="miopenSetTensorDescriptor gave BadParm"):
        choose(gpu)


def test_the_choice_follows_the_librarys_order_within_the_limit_and_the_settings(gpu):
    assert (choose(gpu).algorithm, choose(gpu).workspace_bytes) == ("implicit gemm 107", 4 * 6 * 9 * 8 * 4)
    assert choose(gpu, deterministic=True).algorithm == "gemm 91"
    with mock.patch.object(gpu, "allocate", wraps=gpu.allocate) as allocate:
        assert choose(gpu, deterministic=True, prefer="no_workspace").algorithm == "naive 85"
    assert max(call.args[0] for call in allocate.call_args_list) < 4 * 9 * 8 * 512


def test_a_large_workspace_is_cut_by_slices_of_the_batch(gpu):
    for problem in problems((16, 2, 32, 32), (2, 2, 1, 1), FLOAT32):
        choice = choose(gpu, problem, deterministic=True, workspace_byte_limit=5 * 2**20, prefer="fastest")
        (sliced,) = (
            s
            for s in gpu.selector.searchable(problem, choice.binding.context, Scope(engine="cudnn"))
            if "slices" in s.name
        )
        candidate = next(sliced.candidates(problem, choice.binding.context))
        assert sliced.needs_proof and candidate.workspace_bytes <= 5 * 2**20
        assert Bench(gpu, problem).check(choice.binding._replace(solver=sliced, candidate=candidate))[1] is None


@pytest.mark.parametrize(("fault", "told"), [("wrong_solution", "off by"), ("failing_solution", "UnknownError")])
def test_a_faulty_solution_is_found_before_its_first_use(fault, told, gpu, switch):
    switch(fault, 107)
    with pytest.warns(UserWarning, match=f"implicit gemm 107 is not used.*{told}"):
        choice = choose(gpu)
    assert choice.algorithm == "gemm 91" and told in choice.passed_over[-1]


def test_a_solution_is_compared_once_for_each_problem(gpu):
    with mock.patch.object(Bench, "check", autospec=True, side_effect=Bench.check) as check:
        choose(gpu), choose(hip.open_device(0))
        assert check.call_count == 1
        choose(gpu, problems(*CASES["plain"][:3], padding=((0, 0), (1, 1)))[0])
        assert check.call_count == 2


def test_a_search_rejects_a_wrong_solution_and_stores_its_winner(gpu, switch):
    switch("wrong_solution", 85)
    with pytest.warns(UserWarning, match="naive 85"):
        measured = choose(gpu, prefer="autotune")
    assert (measured.engine, measured.source) == ("miopen", "measured") and measured.algorithm != "naive 85"
    stored = choose(hip.open_device(0))
    assert (stored.algorithm, stored.source) == (measured.algorithm, "database")


def test_a_cudnn_convolution_requires_miopen(gpu, stand_in, mode):
    layer, x = layers.CudnnConvolution(4, 3, groups=4).to_device("reference"), normal(2, 4, 6, 6)
    expected = layer(x)
    with choices_of(gpu) as choices:
        assert_close(mode(layer.to_device(gpu))(x), expected, 1e-5)
    assert {choice.engine for choice in choices if choice.problem.op.direction} == {"miopen"}
    assert ctypes.c_int.in_dll(stand_in, "last_solution").value == 107
    with pytest.raises(UnavailableError, match=r"miopen: it has no convolution in float64.*requires miopen"):
        choose(gpu, problems(*CASES["plain"][:2], FLOAT64)[0])


def test_what_miopen_declines_or_may_not_run_goes_to_a_generated_kernel(gpu, switch):
    assert gpu.choose(FORWARD, Scope(Settings(engines=(("miopen", ()),)))).engine == "hip"
    switch("declines", 1)
    assert gpu.choose(FORWARD, Scope()).engine == "hip"


def test_no_handle_or_descriptor_is_leaked(stand_in):
    gc.collect()
    before = stand_in.live_miopen_objects(), stand_in.live_rocblas_handles()
    device = hip.open_device(0)
    bindings = [Binding.of(choose(device, problem)) for problem in problems(*CASES["plain"][:3], **SAME)]
    assert stand_in.live_miopen_objects() == before[0] + 1 + 3 * 4
    assert np.isfinite(run(device, FORWARD, bindings[0], operands(FORWARD))).all()
    del device, bindings
    gc.collect()
    assert (stand_in.live_miopen_objects(), stand_in.live_rocblas_handles()) == before
