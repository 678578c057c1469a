import collections
import re

import numpy as np
import onnx
import pytest

import minidl as md
from minidl.onnx import backend
from minidl.onnx.operators import OPERATORS
from tests.onnx import conformance
from tests.onnx.support import model_of
from tests.support.arrays import assert_close, normal

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def cases():
    return conformance.node_cases()


@pytest.mark.exhaustive
def test_onnxs_cases_pass_but_for_the_listed_ones(cases):
    """The expanded cases, which spell an operator out in others, are left to the full run."""
    assert conformance.surprises([case for case in cases if "_expanded" not in case.name], "reference") == {}


@pytest.mark.exhaustive
def test_the_manual_counts_the_cases_and_lists_the_operators(cases):
    rows = conformance.exclusions()
    excluded = collections.Counter(rows.index(row) for case in cases if (row := conformance.excluded_by(case, rows)))
    assert [excluded[n] for n in range(len(rows))] == [count for _, count, _ in rows]
    assert f"{len(cases) - excluded.total():,} of the {len(cases):,} node cases" in conformance.PAGE
    count, listed = re.search(r"^These (\d+) operators.*?\n\n(.*?)\.\n", conformance.PAGE, re.M | re.S).groups()
    assert (int(count), re.findall(r"\w+", listed)) == (len(OPERATORS), sorted(OPERATORS))
    assert len(conformance.NETWORKS) == 9


def test_a_bundled_network_agrees():
    conformance.check_network(conformance.NETWORKS["light_squeezenet"], "reference")


def test_inputs_and_outputs_go_by_position_or_by_name(device):
    model = model_of("(float[n] a, float[n] b) => (float[n] sum, float[n] less) { sum = Add(a, b) less = Sub(a, b) }")
    a, b = normal(2, 3)
    prepared = backend.prepare(model, device.name.upper())
    assert_close(prepared.run([a, b])[1], a - b)
    assert_close(prepared.run({"b": b, "a": a})["less"], a - b)
    with pytest.raises(md.MinidlError, match=r"inputs are \['a', 'b'\]"):
        prepared.run({"a": a})


def test_a_node_runs_at_the_opset_asked_for():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"]), np.zeros((1, 2, 4), "float32")
    assert backend.run_node(node, [x])[0].max() == 1 / 4
    assert backend.run_node(node, [x], opset_version=11)[0].max() == 1 / 8


def test_a_mistake_is_named():
    with pytest.raises(md.MinidlError, match=r"a model from onnx\.load"):
        backend.is_compatible("model.onnx")
    with pytest.raises(md.MinidlError, match="a NodeProto and a list"):
        backend.run_node("Add", [normal(2)])
    with pytest.raises(md.MinidlError, match=r"inputs are \['a', 'b'\], but it was given 1"):
        backend.run_node(onnx.helper.make_node("Add", ["a", "b"], ["c"]), [normal(2)])


def test_it_says_what_it_can_run():
    known, unknown = (model_of(f"(float[2] x) => (float[2] y) {{ y = {name}(x) }}") for name in ("Exp", "Det"))
    assert [backend.is_compatible(known), backend.is_compatible(unknown)] == [True, False]
    assert [backend.supports_device("CPU"), backend.supports_device("CUDA:99")] == [True, False]
