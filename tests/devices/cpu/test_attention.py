"""The CPU's attention kernels, against the decomposition."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.devices.cpu.attention.solver import TiledAttention
from minidl.devices.cpu.device import CpuDevice
from minidl.devices.cpu.isa import runnable
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.devices.attention_cases import Case, assert_candidates_match, assert_matches_decomposition, results
from tests.support.tiers import exhaustive_but
from tests.support.watching import choices_of

NAN, INF = np.nan, np.inf
CASES = {
    "everything": (Case(70, 101, 5, 19, 2, 4, 2, "floats", True, 0.25, NAN, 66, (0, 2)), FLOAT32),
    "one group": (Case(141, 150, 20, 3, 1, 3, 1, is_causal=True), FLOAT64),
    "decoding": (Case(2, 101, 20, 9, 2, 4, 2, "padding", filling=INF), BFLOAT16),
    "skipped blocks": (Case(4, 200, mask="band"), FLOAT32),
    "huge masks": (Case(20, 60, mask="huge"), FLOAT32),
}
MORE_CASES = {
    "unmasked": (Case(65, 97, 64, 64, filling=NAN, used=1), FLOAT32),
    "bools": (Case(3, 49, 1, 1, mask="bools", filling=-INF), FLOAT16),
    "band": (Case(150, 300, mask="band"), FLOAT32),
    "one of each": (Case(1, 1, 1, 1, 1, 1, 1, wanted=(2,)), FLOAT32),
    "wide": (Case(17, 9, 300, 130, mask="slopes", dropout_p=0.5), FLOAT64),
    "causal decoding": (Case(4, 60, is_causal=True, filling=NAN), FLOAT32),
}


@pytest.mark.parametrize("name", [*CASES, *(pytest.param(name, marks=pytest.mark.thorough) for name in MORE_CASES)])
def test_each_candidate_matches_the_decomposition(name):
    assert_candidates_match(md.device("cpu"), TiledAttention, *(CASES | MORE_CASES)[name])


@pytest.mark.thorough
@pytest.mark.parametrize("isa", runnable()[1:], ids=lambda isa: isa.name)
@pytest.mark.parametrize("name", exhaustive_but(["everything"], ["everything", "decoding"]))
def test_other_instruction_sets_match_too(name, isa):
    assert_candidates_match(CpuDevice(isa), TiledAttention, *CASES[name])


def test_a_search_measures_attention_and_the_limit_holds(recwarn):
    case, device = CASES["one group"][0], md.device("cpu")
    for settings, sources in (({"prefer": "autotune"}, {"measured"}), ({"workspace_byte_limit": 1000}, set())):
        with md.settings(**settings), choices_of(device) as choices:
            assert_matches_decomposition(case, FLOAT64, results(case, device, FLOAT64))
        assert {choice.source for choice in choices if "Attention" in choice.problem.op.name} == sources
    assert not recwarn


def test_memory_is_linear_in_the_length():
    def gradient(x):
        with md.Tape() as tape:
            loss = ops.scaled_dot_product_attention(tape.watch(x), x, x, np.ones(len(x), bool), 0.1, True).sum()
        return tape.gradients(loss, [x])[x]

    x = np.zeros((16384, 64), np.float32)
    assert md.compile(gradient).explain(md.tensor(x, "cpu")).peak_bytes < 60 * x.nbytes  # The scores would be 256.


@pytest.mark.parametrize("width", [16, 5])
def test_gradients_are_written_straight_into_a_joint_projections(width):
    def step(qkv):
        with md.Tape() as tape:
            parts = md.ops.split(tape.watch(qkv), 3, -1)
            heads = [x.reshape(2, 24, 3, width).transpose(0, 2, 1, 3) for x in parts]
            y = md.ops.scaled_dot_product_attention(*heads, is_causal=True)
            loss = (md.ops.concatenate([y, y.sum(2, keepdims=True)], 2) ** 2).sum()
        return next(iter(tape.gradients(loss, [qkv]).values()))

    qkv = np.random.default_rng(0).standard_normal((2, 24, 9 * width), np.float32)
    expected = step(md.tensor(qkv, "reference", "float64")).numpy()
    np.testing.assert_allclose(md.compile(step)(md.tensor(qkv, "cpu")).numpy(), expected, atol=1e-4)
