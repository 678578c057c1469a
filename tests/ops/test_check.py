"""The checker of the op table notices the faults that it is there for."""

import numpy as np
import pytest

import minidl as md
from minidl.compiler import memory, schedule
from minidl.devices.base import HostDevice
from minidl.devices.reference.functions import NumpyFunctions
from minidl.ir.dtypes import FLOAT64, FLOATS
from tests.ops.check import assert_all_match, check, evaluate, forward_and_backward, on_the_reference
from tests.ops.table import BY_NAME, ROWS, case
from tests.support.arrays import assert_close, assert_within_rounding, normal, without_noise
from tests.support.sampling import sample
from tests.support.tiers import exhaustive_but


class Forgetful(NumpyFunctions):
    def run(self, op, inputs, outputs, workspace):
        before = outputs[0].flat[-1]
        super().run(op, inputs, outputs, workspace)
        outputs[0].flat[-1] = before


class Tf32(NumpyFunctions):
    def run(self, op, inputs, outputs, workspace):
        super().run(op, [x.astype(np.float16).astype(x.dtype) for x in inputs], outputs, workspace)


@pytest.mark.parametrize(("solver", "report"), [(Forgetful, "nan"), (Tf32, "Not equal")])
def test_an_unwritten_element_and_lost_precision_are_noticed(mode, solver, report):
    device = HostDevice("faulty", "", "", [solver()])
    with pytest.raises(AssertionError, match=report):
        check(BY_NAME["matmul"], device, mode is md.compile, case(normal(5, 8), normal(8, 3)))


def test_a_read_of_freed_arena_space_is_noticed_even_if_nothing_has_reused_it(monkeypatch):
    def freeing_early(lifetimes):
        plan = memory.plan_memory(lifetimes)
        return plan._replace(lifetimes={name: life._replace(last=life.first) for name, life in lifetimes.items()})

    monkeypatch.setattr(schedule, "plan_memory", freeing_early)
    with pytest.raises(AssertionError, match="nan"):
        check(BY_NAME["exp"], HostDevice("plain", "", "", [NumpyFunctions()]), True, case(normal(4)))


def wrong_versions(right, exact):
    """Zeros, and the values 1% larger and smaller. Whole numbers move to the next, and bools are flipped."""
    if exact.dtype in FLOATS:
        # Rounding to bfloat16 can take a third off the error, unless there are several values for it to even out.
        error = 0.02 if right.dtype.name == "bfloat16" and len(np.unique(abs(exact))) < 8 else 0.01
        return [(exact * factor).astype(right.dtype) for factor in (0, 1 + error, 1 - error)]
    return [np.zeros_like(right), ~right if right.dtype == bool else right + 1]


@pytest.mark.parametrize("row", exhaustive_but(ROWS[::6], ROWS))
@pytest.mark.thorough
def test_zeros_and_an_error_of_one_percent_are_noticed_in_every_result_and_gradient(row):
    tried = 0
    for drawn in sample(row.cases(), 4, row.name):
        expected = on_the_reference(row, drawn)
        results = evaluate(forward_and_backward(row, drawn), drawn.arrays, "reference")
        assert_all_match(results, expected, drawn)
        for number, (right, exact) in enumerate(zip(results, expected, strict=True)):
            if not without_noise(exact).any():
                continue
            for wrong in wrong_versions(right, exact):
                tried += 1
                with pytest.raises(AssertionError):
                    assert_all_match([*results[:number], wrong, *results[number + 1 :]], expected, drawn)
    assert tried


@pytest.mark.parametrize("size", [1e-20, 1e-4, 1, 1e4])
def test_tolerances_are_relative_to_the_right_answer(size):
    exact = normal(16).astype(FLOAT64) * size
    for compare in (assert_close, assert_within_rounding, lambda *pair: assert_within_rounding(*pair, terms=10**6)):
        compare(exact.astype(np.float32), exact)
        for factor in (0, 1.01):
            with pytest.raises(AssertionError):
                compare((exact * factor).astype(np.float32), exact)
