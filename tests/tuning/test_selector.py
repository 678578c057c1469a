"""The selector, with solvers whose speed and workspace the test dictates."""

import numpy as np
import pytest

import minidl as md
from minidl import layers
from minidl.tuning import selector
from tests.support.arrays import normal
from tests.tuning.fakes import HUGE, MEDIUM, MIB, NONE, Fake, FakeDevice


@pytest.fixture
def fake():
    return FakeDevice()


@pytest.mark.parametrize(
    ("prefer", "limit", "algorithm"),
    [
        ("fastest", None, "huge"),
        ("fastest", 8 * MIB, "medium"),
        ("limited_workspace", None, "medium"),
        ("limited_workspace", 8 * MIB - 1, "none"),
        ("no_workspace", 2**40, "none"),
    ],
)
def test_the_heuristic_takes_the_first_that_fits_and_times_nothing(fake, prefer, limit, algorithm):
    choice = fake.pick(prefer=prefer, workspace_byte_limit=limit)
    assert (choice.algorithm, choice.source, fake.timings, fake.largest_allocation) == (algorithm, "heuristic", 0, 0)


def test_autotune_takes_the_fastest_that_fits_and_never_allocates_over_the_limit(fake):
    choice = fake.pick(prefer="autotune", workspace_byte_limit=16 * MIB)
    assert (choice.algorithm, choice.source, fake.largest_allocation // MIB) == ("none", "measured", 8)


def test_autotune_searches_once_after_a_heuristic_choice_and_others_then_use_its_result(fake):
    assert fake.pick(prefer="limited_workspace").algorithm == "medium"
    assert fake.pick(prefer="autotune").source == "measured"
    timings = fake.timings
    assert [fake.pick(prefer=prefer).algorithm for prefer in ("autotune", "limited_workspace")] == ["none"] * 2
    assert fake.timings == timings


def test_fastest_uses_a_measurement_that_covers_its_candidates(fake):
    fake.pick(prefer="autotune")
    assert fake.pick(workspace_byte_limit=16 * MIB).algorithm == "none"
    assert fake.pick().algorithm == "huge"


def test_a_deterministic_choice_ignores_what_was_measured(fake):
    fake.pick(prefer="autotune")
    assert fake.pick(workspace_byte_limit=16 * MIB).algorithm == "none"
    assert fake.pick(workspace_byte_limit=16 * MIB, deterministic=True).algorithm == "medium"


def test_when_nothing_fits_the_error_names_the_smallest_limit_that_would():
    with pytest.raises(md.MinidlError, match=f"would work is {8 * MIB}"):
        FakeDevice(Fake(HUGE, MEDIUM)).pick(prefer="no_workspace")


@pytest.mark.parametrize(
    ("first", "settings", "reason"),
    [
        (Fake(NONE, refusal="no odd sizes"), {}, "no odd sizes"),
        (Fake(NONE), {"engines": (("cudnn", ("matmul",)),)}, "engines setting"),
        (Fake(MEDIUM), {"prefer": "no_workspace"}, "over the limit"),
    ],
)
def test_the_next_engine_is_taken_with_a_reason_unless_the_first_is_required(first, settings, reason):
    device = FakeDevice(first, Fake(NONE, engine="cuda"))
    choice = device.pick(**settings)
    assert choice.engine == "cuda"
    assert reason in choice.passed_over[0]
    with pytest.raises(md.MinidlError, match="requires cudnn"):
        device.pick(engine="cudnn", **settings)


def test_what_is_remembered_is_bounded(fake, monkeypatch):
    monkeypatch.setattr(selector, "REMEMBERED_PROBLEMS", 10)
    for width in range(1, 100):
        fake.pick(width)
    assert len(fake.selector._known) == 10


def test_the_reference_takes_im2col_whole_then_in_slices_then_not_at_all():
    def plans(limit):
        layer = layers.Convolution(4, 3, workspace_byte_limit=limit).to_device("reference")
        layer(normal(2, 3, 7, 9))
        return {(plan.algorithm, plan.workspace_bytes) for plan in layer.plans().values()}

    needed = np.prod([2, 3, 3, 3, 5, 7, 4])
    assert plans(needed) == {("im2col", needed)}
    assert {algorithm for algorithm, _ in plans(needed - 1)} == {"im2col, in slices of 1"}
    assert plans(needed // 2 - 1) == {("tap_by_tap", 0)}
