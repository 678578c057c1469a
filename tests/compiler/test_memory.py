"""The memory plan."""

import itertools

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import minidl as md
from minidl.compiler import aliasing
from minidl.compiler.memory import Lifetime, plan_memory
from minidl.compiler.passes.fusion import stages
from tests.compiler import random_programs
from tests.devices.gpu.emulator import COMPILER, EmulatedGpu
from tests.support.arrays import assert_close, normal

LIFETIMES = st.builds(
    lambda first, length, nbytes: Lifetime(first, first + length, nbytes),
    *(st.integers(-1, 12), st.integers(0, 6), st.integers(0, 3000)),
)


@settings(max_examples=200)
@given(st.lists(LIFETIMES, max_size=20))
def test_buffers_that_live_together_never_overlap(lives):
    plan = plan_memory(dict(enumerate(lives)))
    spans = [(plan.offsets[n], plan.offsets[n] + life.nbytes, life) for n, life in enumerate(lives)]
    assert all(start % 256 == 0 and end <= plan.nbytes for start, end, _ in spans)
    for (start, end, a), (other_start, other_end, b) in itertools.combinations(spans, 2):
        assert a.last < b.first or b.last < a.first or max(start, other_start) >= min(end, other_end)


def test_a_chain_needs_only_two_buffers():
    assert plan_memory({n: Lifetime(n, n + 1, 1024) for n in range(50)}).nbytes == 2048


@pytest.mark.parametrize(("reads_again", "saved"), [(False, 1), (True, 0)])
def test_a_result_takes_the_buffer_of_an_operand_that_nothing_reads_afterwards(device, monkeypatch, reads_again, saved):
    x, weight = md.tensor(normal(256, 4), device), md.tensor(normal(4, 512), device)

    def scaled(x):
        y = x @ weight
        return [y / y.max(), *[y.T] * reads_again]

    apart = md.compile(scaled).explain(x).arena_bytes
    monkeypatch.setattr(aliasing, "LARGE_VALUE", 0)
    step = md.compile(scaled)
    assert round((apart - step.explain(x).arena_bytes) / (256 * 512 * 4)) == saved
    for found, right in zip(step(x), scaled(x), strict=True):
        assert_close(found, right.numpy())


@pytest.mark.parametrize("name", ["emulated", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_loss_and_its_gradient_are_one_pass_that_writes_over_the_logits(name, monkeypatch):
    if name == "emulated" and COMPILER is None:
        pytest.skip("needs g++")
    device = EmulatedGpu() if name == "emulated" else md.device(name)
    monkeypatch.setattr(device, "overwrites_rows", True)
    arrays = normal(32, 4), normal(4, 1031), np.arange(32) * 33
    inputs = [md.tensor(array, device) for array in arrays]

    def step(x, weight, labels):
        with md.Tape() as tape:
            loss = md.ops.cross_entropy(x @ tape.watch(weight), labels)
        return loss, tape.gradients(loss, [weight])[weight]

    monkeypatch.setattr(aliasing, "LARGE_VALUE", 0)
    monkeypatch.setattr(stages, "LARGE_LOOP", 2**15)
    compiled, logit_bytes = md.compile(step), 32 * 1031 * 4
    explained = compiled.explain(*inputs)
    assert sum(launch.bytes_moved >= logit_bytes and not launch.operations for launch in explained.launches) == 1
    assert explained.arena_bytes - max(launch.workspace_bytes for launch in explained.launches) < 1.5 * logit_bytes
    for found, right in zip(compiled(*inputs), step(*(md.tensor(x, "reference") for x in arrays)), strict=True):
        assert_close(found, right.numpy())


@pytest.mark.parametrize("seed", range(3))
def test_donated_buffers_change_no_result(device, seed, monkeypatch):
    apart = random_programs.run(seed, device, "float32", md.compile)
    monkeypatch.setattr(aliasing, "LARGE_VALUE", 0)
    np.testing.assert_equal(random_programs.run(seed, device, "float32", md.compile), apart)
