"""An activation's derivative, saved for backward in place of its input."""

import pytest

import minidl as md
from minidl import ops
from minidl.ir import expr
from tests.support.arrays import assert_close, normal


def step_with(activation, returns_input=False):
    def step(x, w, bias, v):
        with md.Tape() as tape:
            tape.watch(x)
            tape.watch(w)
            z = ops.linear(x, w, bias)
            loss = (ops.linear(activation(z), v) * x).sum()
        return [*tape.gradients(loss, [x, w]).values(), *[z] * returns_input]

    return step


def costly_epilogues(step, arguments):
    contractions = [node.op for node in step.explain(*arguments).graph.nodes if hasattr(node.op, "epilogue")]
    nodes = [expr.walk(formula.value for formula in op.epilogue) for op in contractions]
    return sum(any(node.op in expr.TRANSCENDENTALS for node in each) for each in nodes)


@pytest.mark.parametrize(
    ("form", "returns_input", "count"), [("none", False, 1), ("tanh", False, 1), ("none", True, 2)]
)
def test_gelu_is_computed_once_unless_its_input_is_stored_anyway(form, returns_input, count):
    arguments = [md.tensor(normal(*shape) / 4, "cpu") for shape in [(2, 40, 40), (48, 40), (48,), (40, 48)]]
    plain = step_with(lambda z: ops.gelu(z, form), returns_input)
    compiled = md.compile(plain)
    assert costly_epilogues(compiled, arguments) == count
    for got, expected in zip(compiled(*arguments), plain(*arguments), strict=True):
        assert_close(got, expected)
