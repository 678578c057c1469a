"""A cross-entropy of most rows of the logits, which is taken of them all."""

import numpy as np
import pytest

import minidl as md
from minidl import ops
from minidl.core.movement import Unslice
from tests.support.arrays import assert_close, normal

SHAPE = (4, 5, 4)  # Axes of one size would hide a mix-up from the shape rules.
TOKENS = np.random.default_rng(0).integers(4, size=SHAPE[:2])


def flattened(x, **options):
    return ops.cross_entropy(x[:, :-1].reshape(-1, 4), TOKENS[:, 1:].reshape(-1), **options)


def transposed(x, **options):
    return ops.cross_entropy(x[:, :-1].transpose(0, 2, 1), TOKENS[:, 1:], **options)


def time_first(x, **options):
    return ops.cross_entropy(x[:, 3::-1].astype("float64").transpose(1, 2, 0), TOKENS[:, 1:].T, **options)


def also_returned(x):
    kept = x[:, :-1].transpose(0, 2, 1)
    return ops.cross_entropy(kept, TOKENS[:, 1:]) + ops.stop_gradient(kept).max() + x[:, 0].sum()


def pads_its_gradient(function, device="reference"):
    """Whether the compiled step does, once its results have been found to be the plain ones."""

    def step(x):
        with md.Tape() as tape:
            loss = function(tape.watch(x))
        return loss, tape.gradients(loss, [x], seed=normal(*loss.shape, seed=1).astype(loss.dtype))[x]

    values, compiled = normal(*SHAPE), md.compile(step)
    values[:, -1] = np.nan, np.inf, -np.inf, 0
    for got, wanted in zip(compiled(md.tensor(values, device)), step(md.tensor(values, "reference")), strict=True):
        assert np.isfinite(wanted.numpy()).all()
        assert_close(got, wanted)
    nodes = compiled.explain(md.tensor(values, device)).graph.nodes
    return any(isinstance(node.op, Unslice) and node.inputs[0].size >= 48 for node in nodes)


@pytest.mark.parametrize("loss", [flattened, transposed, time_first])
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"reduction": "none", "ignore_index": 0},
        {"reduction": "sum", "label_smoothing": 0.1},
        {"weight": np.float32([1, 2, 0, 3])},
    ],
    ids=str,
)
def test_the_rows_that_are_left_out_count_for_nothing(loss, options):
    assert not pads_its_gradient(lambda x: loss(x, **options))


def test_other_readers_of_the_logits_keep_their_values_and_gradients(device):
    assert not pads_its_gradient(also_returned, device)


@pytest.mark.parametrize(
    "loss",
    [
        lambda x: ops.cross_entropy(x[:, :-1], TOKENS[:, 1:]),
        lambda x: ops.cross_entropy(x[:, :-1].reshape(-1, 8), TOKENS[:, :2].reshape(-1)),
        lambda x: ops.cross_entropy(x[:, :-1, :3].reshape(-1, 3), TOKENS[:, 1:].reshape(-1) % 3),
        lambda x: ops.cross_entropy(x[:, :-1].transpose(0, 2, 1).reshape(-1, 4), TOKENS[:, 1:].reshape(-1)),
    ],
    ids=["along the slice", "two rows in one", "some classes", "rows of a transpose"],
)
def test_a_loss_whose_classes_are_not_whole_rows_stays_as_it_is(loss):
    assert pads_its_gradient(loss)
