"""What `explain` says of a step's graph and of its traffic."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.compiler.explain import PROFILE_RUNS
from minidl.devices.reference.functions import run
from minidl.ops.gathering import Gather
from tests.support.arrays import normal


def test_the_graph_prints_a_node_a_line_with_dtypes_shapes_and_layouts(device):
    w = md.Variable(normal(4, 3, 3, 3), device=device)
    step = md.compile(lambda x: ops.conv2d(x, w)[:, 1:].sum(0))
    graph = step.explain(md.tensor(normal(2, 3, 6, 6), device)).graph
    assert len(str(graph).splitlines()) == len(graph.nodes)
    assert str(graph).splitlines()[0] == (
        "%0: float32[2×4×4×4] channels-last = "
        "ConvForward(x0: float32[2×3×6×6] channels-last, v0: float32[4×3×3×3] channels-last)"
    )
    assert "float32[3×4×4] order (1, 2, 0) -> result = view Reshape(" in str(graph)


@pytest.mark.parametrize(
    ("function", "elements"),
    [
        (lambda table, rows: ops.take(table, rows, 0), 2 * 4 * 64),
        (lambda table, rows: ops.embedding(rows, table) * 2, 2 * 4 * 64),
        (lambda table, rows: table[::100] + 1, 2 * 10 * 64),
        (lambda table, rows: ops.broadcast_to(table[0], (50, 64)) + 1, 51 * 64),
        (lambda table, rows: table[:16] @ table[16:24].T, 24 * 64 + 16 * 8),
    ],
    ids=["take", "embedding", "slice", "broadcast", "product of slices"],
)
def test_a_launch_is_charged_only_for_what_it_reads(function, elements, device):
    table, rows = md.tensor(normal(1000, 64), device), md.tensor(np.arange(4), device)
    moved = sum(launch.bytes_moved for launch in md.compile(function).explain(table, rows).launches)
    assert 4 * elements <= moved <= 4 * elements + 200  # The indices and their check are the rest.


def test_a_profile_takes_the_arguments_own_indices():
    seen, gather = [], run.dispatch(Gather)
    run.register(Gather, lambda op, x, indices, y: seen.append(indices.ravel().tolist()))
    try:
        md.compile(lambda x, rows: x[rows]).explain(md.tensor(normal(9), "reference"), np.array([8, 5]), profile=True)
    finally:
        run.register(Gather, gather)
    assert seen == [[8, 5]] * PROFILE_RUNS
