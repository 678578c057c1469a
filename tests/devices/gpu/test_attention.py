"""The tiled kernels and cuDNN's fused attention, against the decomposition."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.codegen.heads import attention_of
from minidl.devices.gpu.attention.decoding import DecodingAttention
from minidl.devices.gpu.attention.flash import FlashAttention
from minidl.devices.gpu.attention.solver import TiledAttention
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.devices.attention_cases import Case, assert_candidates_match, assert_matches_decomposition, results
from tests.devices.gpu.candidates import assert_compiles
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.arrays import assert_close_to_scale, normal
from tests.support.tiers import exhaustive_but, thorough_but
from tests.support.watching import choices_of

NAN, INF = np.nan, np.inf
EVERYTHING = Case(37, 41, 5, 3, 2, 2, 1, "floats", True, 0.25, NAN, 30, (0, 2))
TILED = {
    "everything": (EVERYTHING, FLOAT32),
    "wide": (Case(35, 33, 40, 70, 1, 1, 1, is_causal=True), BFLOAT16),
    "huge masks": (Case(6, 9, mask="huge"), FLOAT32),
    "doubles": (Case(9, 7, 20, 4, mask="bools", filling=INF), FLOAT64),
}
DECODING = {
    "a padded cache": (Case(1, 150, 64, 64, 2, 2, 1, "padding", filling=NAN), BFLOAT16),
    "splits of odd widths": (Case(1, 140, 37, 5, 2, 2, 2, "floats", dropout_p=0.25, filling=INF), FLOAT32),
    "no mask": (Case(1, 9, 24, 136, 1, 3, 3), FLOAT64),
}
FLASH = {
    "odd draws": (Case(70, 75, 24, 8, 2, 2, 1, "floats", True, 0.25), FLOAT16),
    "whole draws": (Case(66, 132, 16, 16, 1, 1, 1, dropout_p=0.5), BFLOAT16),
    "no dropout": (Case(20, 70, 16, 16, 2, 1, 1, "padding", filling=NAN), BFLOAT16),
}
FUSED = {
    "plain": (Case(197, 197, 64, 64), BFLOAT16),
    "one head": (Case(70, 130, 40, 24, 1, 1, 1, wanted=(1,)), FLOAT16),
    "one query": (Case(1, 75, 64, 64, 3, 6, 2, "padding"), BFLOAT16),
    "causal groups": (Case(300, 300, 64, 64, 2, 6, 2, is_causal=True), BFLOAT16),
    "one group": (Case(150, 90, 128, 128, 2, 4, 1, is_causal=True), FLOAT16),
    "later keys": (Case(90, 150, 64, 64, is_causal=True, filling=NAN), BFLOAT16),
    "later queries": (Case(140, 140, 32, 32, is_causal=True, filling=INF, used=70), BFLOAT16),
    "unused queries": (Case(140, 140, 32, 32, filling=NAN, used=1), BFLOAT16),
    "padding": (Case(130, 197, 64, 64, mask="padding"), BFLOAT16),
    "padding of NaN": (Case(130, 197, 64, 64, mask="padding", filling=NAN), BFLOAT16),
    "padding of large values": (Case(130, 197, 64, 64, mask="padding", filling=6e4), FLOAT16),
    "causal after padding": (Case(133, 133, 64, 64, 2, 4, 2, "padding", True), BFLOAT16),
    "bools": (Case(67, 133, 64, 64, mask="bools"), FLOAT16),
    "floats": (Case(67, 133, 64, 64, mask="floats", filling=-INF), BFLOAT16),
    "slopes": (Case(133, 133, 64, 64, mask="slopes", is_causal=True), BFLOAT16),
    "empty rows": (Case(133, 133, 64, 64, mask="float padding", is_causal=True), BFLOAT16),
    "one sample": (Case(256, 256, 128, 128, 1, 4, 4, "padding"), BFLOAT16),
    "large masks": (Case(67, 133, 64, 64, mask="large"), BFLOAT16),
    "huge masks": (Case(67, 133, 64, 64, mask="huge"), BFLOAT16),
}


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
@pytest.mark.parametrize("name", thorough_but(["everything"], TILED))
def test_the_tiled_kernels_match_the_decomposition_in_the_emulator(name):
    device = EmulatedGpu(TiledAttention)
    device.selector.solvers[1:] = md.device("reference").selector.solvers
    assert_candidates_match(device, TiledAttention, *TILED[name])
    assert_compiles(list(device.emulator.libraries))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "dtype"),
    [*TILED.values(), (Case(300, 270, 64, 300, 2, 6, 2, "padding", True, 0.1), FLOAT16)],
    ids=[*TILED, "many blocks"],
)
def test_the_tiled_kernels_match_the_decomposition(case, dtype):
    assert_candidates_match(md.device("cuda"), TiledAttention, case, dtype, md.compile)


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
@pytest.mark.parametrize("name", exhaustive_but(["whole draws"], FLASH))
@pytest.mark.thorough
def test_flash_attention_matches_the_decomposition_in_the_emulator(name):
    device = EmulatedGpu(FlashAttention)
    device.selector.solvers[1:] = md.device("reference").selector.solvers
    assert_candidates_match(device, FlashAttention, *FLASH[name])
    assert_compiles(list(device.emulator.libraries), ("sm_80", "sm_120"))


@pytest.mark.gpu
@pytest.mark.parametrize("name", [*FLASH, *FUSED])
def test_flash_attention_matches_the_decomposition(name):
    case, dtype = FLASH.get(name) or (FUSED[name][0]._replace(dropout_p=0.1), FUSED[name][1])
    assert_candidates_match(md.device("cuda"), FlashAttention, case, dtype, md.compile)


@pytest.mark.skipif(COMPILER is None, reason="needs g++")
@pytest.mark.parametrize("name", list(DECODING)[:2])
@pytest.mark.thorough
def test_one_query_matches_the_decomposition_in_the_emulator(name):
    device = EmulatedGpu(DecodingAttention)
    device.selector.solvers[1:] = md.device("reference").selector.solvers
    assert_candidates_match(device, DecodingAttention, *DECODING[name])
    assert_compiles(list(device.emulator.libraries))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("case", "dtype"),
    [*DECODING.values(), (Case(1, 5000, 128, 128, 3, 8, 2, "bools", filling=NAN), FLOAT16)],
    ids=[*DECODING, "a long cache"],
)
def test_one_query_matches_the_decomposition(case, dtype):
    assert_candidates_match(md.device("cuda"), DecodingAttention, case, dtype, md.compile)


@pytest.mark.gpu
@pytest.mark.parametrize(("case", "dtype"), FUSED.values(), ids=FUSED)
def test_each_plan_of_cudnn_matches_the_decomposition(case, dtype):
    from minidl.devices.cuda.cudnn_attention import CudnnAttention

    assert_candidates_match(md.device("cuda"), CudnnAttention, case, dtype, md.compile)


def checked_run(case, mode, **settings):
    """Check a case in bfloat16, and return the choices for its attention, and its results."""
    device = md.device("cuda")
    with md.settings(**settings), choices_of(device) as choices:
        found = results(case, device, BFLOAT16, mode)
    assert_matches_decomposition(case, BFLOAT16, found)
    return [choice for choice in choices if attention_of(choice.problem)], found


@pytest.mark.gpu
@pytest.mark.parametrize(
    "case",
    [
        Case(5, 7, 8, 8, mask="padding"),
        Case(9, 1, is_causal=True),
        Case(1, 1),
        Case(1, 40, is_causal=True),
        Case(70, 70, 256, 256, is_causal=True),
        Case(70, 70, 192, 128, mask="bools"),
        Case(33, 33, 320, 320),
    ],
    ids=lambda case: "x".join(map(str, case[:4])),
)
def test_attention_at_the_edges_of_what_cudnn_takes_is_right(case):
    checked_run(case, lambda function: function)


@pytest.mark.gpu
@pytest.mark.parametrize("length", [200, 300])
def test_the_gradients_of_one_projection_are_written_and_mended_where_they_belong(length):
    values = normal(24, length, 3 * 4 * 64)
    values[-1, -1] = np.nan  # No query that counts may see this position.

    def gradient(x):
        with md.Tape() as tape:
            heads = (part.reshape(24, length, 4, 64).transpose(0, 2, 1, 3) for part in ops.split(tape.watch(x), 3, -1))
            loss = (ops.scaled_dot_product_attention(*heads, is_causal=True)[:, :, :-1] ** 2).sum()
        return tape.gradients(loss, [x])[x]

    x, compiled = md.tensor(values, "cuda", BFLOAT16), md.compile(gradient)
    assert "AttentionBackward" in compiled.explain(x).launches[-1].op
    assert_close_to_scale(compiled(x), gradient(x.astype(FLOAT32)), 2e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("length", "dropout_p"), [(200, 0), (300, 0), (200, 0.5)])
def test_under_a_causal_mask_alone_a_value_that_is_not_finite_reaches_only_what_meets_it(length, dropout_p):
    @md.compile
    def attend(q, k, v, dy):
        with md.Tape() as tape:
            y = ops.scaled_dot_product_attention(*map(tape.watch, (q, k, v)), dropout_p=dropout_p, is_causal=True)
            loss = (y * dy).sum()
        return y, tape.gradients(loss, [k])[k]

    def results_with(position, value):
        arrays = clean.copy()
        arrays[position, 5, 2, 100, 7] = value
        md.seed(0)
        return [x.numpy().astype(FLOAT32)[5, 2] for x in attend(*(md.tensor(x, "cuda", BFLOAT16) for x in arrays))]

    clean = normal(4, 18, 4, length, 64)
    y, dk = results_with(0, 1)
    for value in (NAN, INF, -INF):
        for position in range(3):
            assert_close_to_scale(results_with(position, value)[0][:100], y[:100], 2e-2)
        for position in (0, 3):
            assert_close_to_scale(results_with(position, value)[1][101:], dk[101:], 2e-2)


@pytest.mark.gpu
def test_deterministic_attention_gives_the_same_bits(mode):
    case = Case(1024, 1024, 64, 64, 1, 4, 2, is_causal=True)
    (choices, first), (_, second) = (checked_run(case, mode, deterministic=True) for _ in range(2))
    assert {choice.engine for choice in choices} == {"cudnn"}
    assert all(np.array_equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.gpu
def test_attention_keeps_to_the_workspace_limit(mode):
    choices, _ = checked_run(FUSED["causal groups"][0], mode, workspace_byte_limit=2**16)
    assert 0 < max(choice.workspace_bytes for choice in choices) <= 2**16


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["causal after padding", "slopes"])
def test_a_search_rejects_no_candidate(name, recwarn):
    choices, _ = checked_run(FUSED[name][0], md.compile, prefer="autotune")
    assert {choice.source for choice in choices} == {"measured"}
    assert not [each for each in recwarn if "rejected" in str(each.message)]
