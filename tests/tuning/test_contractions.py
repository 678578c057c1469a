"""Matrix products and fused problems in the selector, the search and the database."""

import shutil
from pathlib import Path

import msgspec
import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from minidl.codegen.contraction import Contraction, StandardEpilogue
from minidl.devices.base import as_array
from minidl.devices.reference.contraction import WithEpilogue
from minidl.devices.reference.convolution import TapByTap
from minidl.support.errors import UnavailableError
from minidl.tuning import database
from minidl.tuning.solver import Candidate
from tests.support.arrays import assert_close, normal
from tests.support.watching import choices_of
from tests.tuning.fakes import MEDIUM, NONE, Fake, FakeDevice, problem

FIRST_RELEASE = Path(__file__).parents[1] / "fixtures" / "tuning-v1-fused.json"
SECOND_RELEASE = FIRST_RELEASE.with_name("tuning-v1-fused.sqlite")
FUSED = StandardEpilogue(bias=True, relu=True).attached_to(problem())
LOSING = Candidate("loses NaN", 0, 1.0)


class FakeFusing(Fake):
    """It takes epilogues too, though only with the candidates in `fusing`."""

    ops = (*Fake.ops, Contraction)

    def __init__(self, *offered, fusing=None):
        super().__init__(*offered)
        self.fusing = fusing or offered

    def candidates(self, problem, context):
        return iter(self.fusing if isinstance(problem.op, Contraction) else self.offered)

    def may_lose_nan(self, problem):
        return isinstance(problem.op, Contraction)

    def bind(self, problem, context, candidate, inputs, outputs, workspace):
        solver = WithEpilogue(TapByTap()) if isinstance(problem.op, Contraction) else TapByTap()
        run, y = (
            solver.bind(problem, context, candidate, inputs, outputs, workspace),
            as_array(*outputs, *problem.outputs),
        )

        def launch():
            run()
            if candidate == LOSING:
                np.nan_to_num(y, copy=False)
            return candidate.configuration

        return launch


def test_a_product_is_searched_once_and_then_found(device):
    # Sums of whole numbers are exact in any order.
    x, weight, bias = (md.tensor(normal(*shape).round(), device) for shape in [(197, 300), (150, 300), (150,)])

    def sources():
        device.selector.forget()
        with md.settings(prefer="autotune"), choices_of(device) as choices:
            assert_close(md.compile(lambda *inputs: ops.relu(ops.linear(*inputs)))(x, weight, bias), expected)
        return {choice.problem.op.name: choice.source for choice in choices}

    expected = ops.relu(ops.linear(x, weight, bias))
    assert sources() == {"Matmul+add+relu": "measured"}
    assert sources() == {"Matmul+add+relu": "database"}
    device.selector.forget()


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_product_keeps_within_the_workspace_limit(device, precision):
    a, b = normal(4096, 64).round(), normal(4096, 48, seed=1).round()  # Whole numbers are exact in 16 bits.
    dtype = "bfloat16" if precision == "bf16" else "float32"

    def multiplied(**settings):
        with md.settings(precision=precision, **settings), choices_of(device) as choices:
            y = md.compile(lambda a, b: a.T @ b)(md.tensor(a, device, dtype), md.tensor(b, device, dtype))
        assert_close(y, a.T @ b, 2**-8)
        return next(choice for choice in choices if choice.problem.op.contraction)

    lean = multiplied(prefer="no_workspace")
    assert multiplied().workspace_bytes > lean.workspace_bytes == 0
    assert not lean.binding.solver.last_resort


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("prefer", ["fastest", "autotune"])
def test_a_candidate_whose_relu_loses_nan_is_never_taken(prefer):
    assert FakeDevice(FakeFusing(LOSING, NONE)).pick(of=FUSED, prefer=prefer).algorithm == "none"
    with pytest.raises(UnavailableError, match="turns NaN into 0"):
        FakeDevice(FakeFusing(LOSING)).pick(of=FUSED, prefer=prefer)


def test_an_older_record_whose_best_loses_nan_is_mended_by_one_search():
    unaware = FakeFusing(LOSING, NONE)
    unaware.may_lose_nan = lambda problem: False
    assert FakeDevice(unaware).tune(of=FUSED).algorithm == "loses NaN"
    choices = [FakeDevice(FakeFusing(LOSING, NONE)).tune(of=FUSED) for _ in range(2)]
    assert [(each.algorithm, each.source) for each in choices] == [("none", "measured"), ("none", "database")]


def test_fusing_keeps_what_was_measured_for_the_core():
    assert FakeDevice(FakeFusing(MEDIUM, NONE)).pick(of=FUSED).algorithm == "medium"
    FakeDevice(FakeFusing(MEDIUM, NONE)).tune()
    device = FakeDevice(FakeFusing(MEDIUM, NONE))
    choice = device.tune(of=FUSED)
    assert (choice.algorithm, choice.source, device.timings) == ("none", "database", 0)
    with pytest.raises(UnavailableError, match="takes no epilogue"):
        FakeDevice(FakeFusing(MEDIUM, NONE, fusing=[MEDIUM])).pick(of=FUSED)


def test_a_database_of_the_second_release_serves_a_fused_problem(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_TUNING_DB", str(shutil.copy(SECOND_RELEASE, tmp_path)))
    device = FakeDevice(FakeFusing(MEDIUM, NONE))
    choice = device.tune(of=FUSED)
    assert (choice.algorithm, choice.source, device.timings) == ("none", "database", 0)


def test_nothing_is_fused_at_the_price_of_the_cores_first_solver():
    with pytest.raises(UnavailableError):
        FakeDevice(Fake(NONE, engine="own"), FakeFusing(NONE)).pick(of=FUSED)


class Block(layers.Layer):
    def __init__(self):
        super().__init__()
        self.first, self.norm = layers.Convolution(8, 3, padding=1, bias=False), layers.BatchNorm()
        self.second, self.third = layers.Convolution(8, 1), layers.Convolution(8, 3, padding=1)

    def forward(self, x):
        return ops.relu6(self.third(ops.relu(self.second(ops.relu(self.norm(self.first(x)))) + x)))


@pytest.mark.parametrize(("precision", "dtype"), [("fp32", "float32"), ("bf16", "bfloat16")])
def test_the_first_releases_records_of_fused_convolutions_are_found(precision, dtype, tuning_database):
    device, model = md.device("reference"), Block()
    records = database.from_json(FIRST_RELEASE)
    tuning_database.add([msgspec.structs.replace(record, libraries=device.libraries) for record in records])
    device.selector.forget()
    model.setup((8, 6, 6))
    with md.settings(precision=precision, prefer="autotune"), choices_of(device) as choices:
        md.compile(model.to_device(device).eval())(md.tensor(normal(2, 8, 6, 6), device, dtype))
    device.selector.forget()
    fused = {choice.problem: choice.source for choice in choices if choice.problem.op.contraction}
    assert list(fused.values()) == ["database"] * 3
