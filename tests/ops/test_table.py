"""Every row of the op table: devices against the reference, and the reference against NumPy and finite differences."""

import importlib
import pkgutil
from unittest import mock

import numpy as np
import pytest
from hypothesis import assume

import minidl as md
from minidl.core import dispatch
from minidl.core.elementwise import Elementwise
from minidl.core.movement import Rearrangement, View
from minidl.core.op import Op
from minidl.core.subgraph import Control
from minidl.core.weight_casts import WeightCast
from minidl.ir import expr
from minidl.ir.dtypes import FLOAT32, FLOAT64, FLOATS
from minidl.ops.activations import Activation, Approximated
from minidl.ops.convolution import Convolve
from minidl.ops.normalisation import RowNorm
from minidl.ops.pooling import Pool, PoolBackward
from minidl.ops.products import UsedLines
from tests.ops.check import (
    assert_all_match,
    assert_engines,
    check,
    evaluate,
    in_float64,
    on_the_reference,
    second_derivatives,
    seed_for,
)
from tests.ops.table import ROWS
from tests.support.arrays import assert_within_rounding
from tests.support.sampling import for_all, for_examples, sample
from tests.support.watching import choices_of, poisoned

SECOND_DERIVATIVES_ON_DEVICES = ("conv2d", "max_pool", "gelu", "attention")


def rows(condition=lambda row: True):
    return [pytest.param(row, id=row.name) for row in ROWS if condition(row)]


def _matches(row, device, compiled):
    def test(case):
        assert_engines(check(row, device, compiled, case), device)

    for_examples(row.cases(), test, row.name, device, row.on_gpu)


@pytest.mark.parametrize("row", rows())
def test_eager_ops_match_the_reference(row, device):
    _matches(row, device, compiled=False)


@pytest.mark.parametrize("row", rows(lambda row: row.compiles))
def test_compiled_ops_match_the_reference(row, device):
    _matches(row, device, compiled=True)


@pytest.mark.parametrize("row", rows(lambda row: row.numpy))
def test_the_reference_matches_numpy(row):
    def test(case):
        arrays = in_float64(case.arrays)
        got = row.call(*(md.tensor(array, "reference") for array in arrays), **case.options).numpy()
        expected = np.asarray(row.numpy(*arrays, **case.options))
        assert (got.dtype in FLOATS) == (expected.dtype in FLOATS)
        expected = expected.astype(FLOAT64 if got.dtype in FLOATS else got.dtype)
        assert_within_rounding(got, expected, terms=case.size / max(got.size, 1))

    for_all(row.cases(), test, row.name)


def _seeds_for(y):
    """A gradient for a result, and one of zeros, at which the guards for dropped values must not hide the slope."""
    return [seed_for(y.shape).astype(y.dtype), np.zeros_like(y)]


def _check_second_derivatives(row, cases):
    """Compare them with finite differences of the first, on the largest case that lies on no kink."""
    step = 1e-6

    def is_smooth_and_right(function, arrays):
        generator = np.random.default_rng(0)
        directions = {n: generator.uniform(-1, 1, a.shape) for n, a in enumerate(arrays) if a.dtype in FLOATS}

        def moved(distance):
            moving = [np.asarray(a + distance * directions[n]) if n in directions else a for n, a in enumerate(arrays)]
            return evaluate(function, moving, "reference")[0]

        total, *gradients = evaluate(function, arrays, "reference")
        ahead, behind = (moved(step) - total) / step, (total - moved(-step)) / step
        if abs(ahead - behind) > 1e-3 * (1 + abs(ahead)):  # A value lies on a kink.
            return False
        terms = [gradient * direction for gradient, direction in zip(gradients, directions.values(), strict=True)]
        scale = abs(total) + sum(np.abs(term).sum() for term in terms)
        assert sum(term.sum() for term in terms) == pytest.approx((ahead + behind) / 2, abs=1e-7 * (1 + scale))
        return True

    for case in sorted(cases, key=lambda case: -case.size):
        y, *gradients = on_the_reference(row, case)
        function = second_derivatives(row, case)
        if not gradients or all(is_smooth_and_right(function, [seed, *case.arrays]) for seed in _seeds_for(y)):
            return
    pytest.fail("every example lies on a kink")


@pytest.mark.parametrize("row", rows(lambda row: row.smooth and FLOAT64 in row.dtypes))
def test_the_reference_first_and_second_derivatives_match_finite_differences(row):
    step, cases = 1e-7, []

    def test(case):
        cases.append(case)
        y, *gradients = on_the_reference(row, case)
        positions = [n for n, array in enumerate(case.arrays) if array.dtype in FLOATS and y.dtype in FLOATS]
        for position, gradient in zip(positions, gradients, strict=True):
            direction = np.random.default_rng(position).uniform(-1, 1, gradient.shape)

            def moved(distance, position=position, direction=direction):
                arrays = [
                    np.asarray(a + distance * direction) if n == position else a for n, a in enumerate(case.arrays)
                ]
                return evaluate(lambda *inputs: [row.call(*inputs, **case.options)], arrays, "reference")[0]

            ahead, behind = (moved(step) - y) / step, (y - moved(-step)) / step
            assume(np.allclose(ahead, behind, rtol=1e-3, atol=1e-3))  # otherwise a value lies on a kink
            slopes = seed_for(y.shape) * (ahead + behind) / 2
            noise = 64 * np.finfo(FLOAT64).eps / step * np.abs(y).max(initial=1) * np.sqrt(y.size)
            assert (gradient * direction).sum() == pytest.approx(slopes.sum(), rel=1e-6, abs=noise)

    for_all(row.cases(FLOAT64), test, row.name)
    _check_second_derivatives(row, cases)


@pytest.mark.thorough
@pytest.mark.parametrize("row", rows(lambda row: row.name in SECOND_DERIVATIVES_ON_DEVICES))
def test_second_derivatives_match_the_reference(row, device, mode):
    (case,) = sample(row.cases(FLOAT32), 1, row.name)
    arrays = [seed_for(on_the_reference(row, case)[0].shape).astype(FLOAT32), *case.arrays]
    function = second_derivatives(row, case)
    expected = evaluate(function, in_float64(arrays), "reference")
    with poisoned(device):
        assert_all_match(evaluate(mode(function), arrays, device)[1:], expected[1:], case)


@pytest.fixture(scope="module")
def ops_that_ran():
    taped = []
    note = md.Tape._note

    def noting(tape, op, *rest):
        taped.append(op)
        note(tape, op, *rest)

    with (
        mock.patch.object(md.Tape, "_note", noting),
        mock.patch.object(dispatch, "decomposed", wraps=dispatch.decomposed) as decomposed,
        choices_of(md.device("reference")) as choices,
    ):
        for row in ROWS:
            for case in sample(row.cases(row.dtypes[0]), 4, row.name):
                y, *gradients = on_the_reference(row, case)
            if gradients and "pool" in row.name:  # Only there does a second derivative have an op of its own.
                evaluate(second_derivatives(row, case), in_float64([seed_for(y.shape), *case.arrays]), "reference")
    return {*taped, *(call.args[0] for call in decomposed.call_args_list), *(choice.problem.op for choice in choices)}


def _subclasses(cls):
    return {found for subclass in cls.__subclasses__() for found in (subclass, *_subclasses(subclass))}


def test_every_op_has_a_row(ops_that_ran):
    packages = ("minidl.core", "minidl.ops")
    for package in packages:
        for module in pkgutil.iter_modules(importlib.import_module(package).__path__, f"{package}."):
            importlib.import_module(module.name)
    defined = {op for op in _subclasses(Op) if op.__module__.startswith(packages) and not op.__name__.startswith("_")}
    abstract = {Control, Activation, Approximated, Rearrangement, RowNorm, Convolve, Pool, PoolBackward, View}
    abstract.add(WeightCast)  # Only a tape meets it, under a 16-bit precision.
    abstract.add(UsedLines)  # Only a product's gradient applies it, as in test_not_selected.py.
    assert defined - abstract - set(map(type, ops_that_ran)) == set()


def test_every_primitive_has_a_row(ops_that_ran):
    formulas = [op.formula for op in ops_that_ran if isinstance(op, Elementwise)]
    assert {*expr.PRIMITIVES, "where", "cast"} - {node.op for node in expr.walk(formulas)} == set()
