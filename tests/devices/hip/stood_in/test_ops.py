"""The op table on the `hip` device, at both widths of wavefront."""

import pytest

from tests.ops.check import check
from tests.ops.table import ROWS
from tests.support.sampling import sample


@pytest.mark.parametrize("row", [pytest.param(row, id=row.name) for row in ROWS])
def test_ops_match_the_reference(row, device, pytestconfig):
    for case in sample(row.cases(), pytestconfig.getoption("--examples") or 1, row.name):
        choices = check(row, device, row.compiles, case)
        assert {choice.engine for choice in choices} <= {"hip", "miopen", "control"}
