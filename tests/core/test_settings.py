"""Settings, and the precision policy that they select."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import minidl as md
from minidl import optim
from minidl.core import loss_scale
from minidl.core.settings import current_scope
from minidl.ir.scope import Settings
from minidl.support.sizes import parse_bytes
from tests.support.arrays import assert_close
from tests.support.training import batch, step_of, tiny_cnn
from tests.support.watching import choices_of


def test_settings_nest_keep_the_smaller_limit_and_end_with_their_block():
    with (
        md.settings(precision="bf16", workspace_byte_limit="1KiB"),
        md.settings(prefer="autotune", workspace_byte_limit="1MiB"),
    ):
        assert current_scope().settings == Settings("bf16", prefer="autotune", workspace_byte_limit=1024)
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(current_scope).result().settings == Settings()
    assert current_scope().settings == Settings("fp32", False, "fastest", None)


@pytest.mark.parametrize(
    ("size", "expected"), [(8, 8), ("64MiB", 2**26), ("1.5 GB", 15 * 10**8), (1e3, 1000), ("0", 0)]
)
def test_a_limit_is_bytes_or_text(size, expected):
    assert parse_bytes(size) == expected


@pytest.mark.parametrize(("precision", "dtype"), [("tf32", "float32"), ("bf16", "bfloat16"), ("fp16", "float16")])
def test_mixed_precision_runs_products_in_its_type_and_follows_fp32(device, mode, precision, dtype, monkeypatch):
    model, exact = tiny_cnn(device), tiny_cnn("reference")
    step, exact_step = (step_of(each, optim.SGD(each.parameters(), 0.05)) for each in (model, exact))
    monkeypatch.setattr(loss_scale, "INITIAL_SCALE", 1024)  # low enough that no step is skipped
    step, expected = mode(step), [exact_step(*batch()).item() for _ in range(3)]
    with md.settings(precision=precision), choices_of(device) as choices:
        losses = [step(*batch()).item() for _ in range(3)]
    assert {str(c.problem.inputs[0].dtype) for c in choices if c.problem.op.contraction} == {dtype}
    assert {str(variable.dtype) for variable in model.variables()} == {"float32"}
    assert expected[0] - expected[2] > 0.2
    assert_close(losses, expected, 4 * 2**-8)  # four roundings to bfloat16


def test_one_object_serves_many_blocks(mode):
    in_bf16, x = md.settings(precision="bf16"), md.tensor([[1.0]], "reference")

    @mode
    def products(x):
        with in_bf16:
            with in_bf16:
                inner = x @ x
            outer = x @ x
        return inner, outer, x @ x

    for _ in range(2):
        assert [y.dtype.name for y in products(x)] == ["bfloat16", "bfloat16", "float32"]
