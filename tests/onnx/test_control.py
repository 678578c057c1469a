"""Models with If, Scan and Loop, against ONNX Runtime."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from tests.onnx.support import Function, assert_all_close, in_runtime, model_of, saved
from tests.support.arrays import assert_close, normal

X, WEIGHT = normal(4, 3), normal(3, 3, seed=1)
SIGNATURE = "(float[4,3] x) => (float[?,?] y, float[?,?] z)"
STATIC = {
    "if": """
        zero = Constant<value = float {0}>()
        total = ReduceSum<keepdims = 0>(x)
        positive = Greater(total, zero)
        y, z = If(positive) <
            then_branch = a () => (float[?,?] p, float[?,?] q) { p = MatMul(x, w)  q = Sqrt(x) },
            else_branch = b () => (float[?,?] p, float[?,?] q) <float[1] two = {2}> { p = Mul(x, two)  q = Neg(x) }>""",
    "scan": """
        first = ReduceMean<keepdims = 1>(x, axes)
        y, z = Scan(first, x) <num_scan_inputs = 1, scan_input_directions = [1], scan_output_axes = [-1],
            body = f (float[1,3] h, float[3] row) => (float[1,3] new, float[3] out) {
                product = MatMul(h, w)  sum = Add(product, row)  new = Tanh(sum)  out = Squeeze(new, axes) }>""",
    "for": """
        count = Constant<value = int64 {4}>()
        yes = Constant<value = bool {1}>()
        y, z = Loop(count, yes, x)
            <body = f (int64 n, bool go, float[4,3] h) => (bool on, float[4,3] new, float[3] row) {
            on = Identity(go)  product = MatMul(h, w)  new = Sin(product)  row = Gather(new, n) }>""",
    "while, with a bound": """
        count = Constant<value = int64 {9}>()
        yes = Constant<value = bool {1}>()
        y = Loop(count, yes, x) <body = f (int64 n, bool go, float[4,3] h) => (bool on, float[4,3] new) {
            new = MatMul(h, w)  size = ReduceL1<keepdims = 0>(new)
            most = Constant<value = float {50}>()  on = Less(size, most) }>
        z = Identity(x)""",
}
DYNAMIC = {
    "branches of two shapes": """
        zero = Constant<value = float {0}>()
        total = ReduceSum<keepdims = 0>(x)
        positive = Greater(total, zero)
        y = If(positive) <then_branch = a () => (float[?,?] p) { p = MatMul(x, w) },
                          else_branch = b () => (float[?,?] p) { p = Identity(w) }>
        z = Identity(x)""",
    "a carry that grows": """
        count = Constant<value = int64 {2}>()
        y = Loop(count, , x) <body = f (int64 n, bool go, float[?,3] h) => (bool on, float[?,3] new) {
            on = Identity(go)  new = Concat<axis = 0>(h, w) }>
        z = Identity(x)""",
    "while": """
        yes = Constant<value = bool {1}>()
        y, z = Loop("", yes, x) <body = f (int64 n, bool go, float[4,3] h) => (bool on, float[4,3] new, float[1] size) {
            new = Add(h, h)  total = ReduceL1<keepdims = 0>(new)  size = Unsqueeze(total, axes)
            most = Constant<value = float {50}>()  on = Less(total, most) }>""",
}


def loaded(nodes, folder):
    path = saved(model_of(f"{SIGNATURE} {{ {nodes} }}", w=WEIGHT, axes=np.array([0])), folder / "model.onnx")
    return md.onnx.load(path).to_device("reference"), path


@pytest.mark.parametrize("name", STATIC)
def test_static_shapes_compile_and_train(name, tmp_path):
    model, path = loaded(STATIC[name], tmp_path)
    for x in (np.abs(X), -np.abs(X)):
        assert_all_close(model(x), in_runtime(path, x))
        assert_all_close(md.compile(model)(x), in_runtime(path, x))
    assert any(launch.engine == "control" for launch in md.compile(model).explain(X).launches)
    assert len(list(model.parameters())) == 1
    md.check_gradients(model, np.abs(X))


@pytest.mark.parametrize("name", DYNAMIC)
def test_shapes_that_values_decide_run_but_do_not_compile(name, tmp_path):
    model, path = loaded(DYNAMIC[name], tmp_path)
    for x in (np.abs(X), -np.abs(X)):
        assert_all_close(model(x), in_runtime(path, x))
    with pytest.raises(md.MinidlError, match="cannot be compiled"):
        md.compile(model)(X)


def test_what_a_subgraph_lacks_is_listed(tmp_path):
    with pytest.raises(md.MinidlError, match="lacks: Det"):
        loaded(STATIC["if"].replace("Sqrt", "Det"), tmp_path)


def test_a_subgraph_that_reads_what_nothing_computes_is_damaged(tmp_path):
    with pytest.raises(md.MinidlError, match="damaged"):
        loaded(STATIC["if"].replace("Sqrt(x)", "Sqrt(nothing)"), tmp_path)


def test_a_loop_and_a_branch_are_exported_step_by_step(tmp_path):
    def function(x):
        def step(h, row):
            return md.cond(row.sum() > 0, ops.tanh, ops.sin, h + row), h

        return md.scan(step, x[:, 0], x.transpose(1, 0), reverse=True)[1].transpose(1, 0)

    md.onnx.export(Function(function), (3,), tmp_path / "model.onnx")
    assert_close(in_runtime(tmp_path / "model.onnx", X)[0], function(md.tensor(X, "reference")))
