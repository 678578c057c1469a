import numpy as np
import pytest

from minidl import data
from minidl.data import counters

DRAWS = np.random.default_rng(0)
COUNT = 200
ROWS, NOISE, LABELS = np.arange(COUNT), DRAWS.normal(size=(COUNT, 2)), np.arange(COUNT) % 2


def standardised(values):
    return ((values - values.mean()) / values.std()).astype(np.float32)


@pytest.mark.parametrize(
    ("column", "counts"),
    [
        (ROWS, True),
        (ROWS[::-1], True),
        (DRAWS.permutation(ROWS) + 202_400_000_000, True),  # These are all the same in float32.
        (ROWS % 70, True),
        (standardised(DRAWS.permutation(ROWS)), True),
        (DRAWS.integers(18, 90, COUNT), False),
        (DRAWS.choice(10**6, COUNT, replace=False), False),
        (ROWS % 24, False),
        (ROWS / COUNT, False),
        (standardised(np.sort(DRAWS.normal(size=COUNT))), False),
    ],
)
def test_a_counter_is_told_from_a_measurement(column, counts):
    assert data.load((np.insert(NOISE, 1, column, 1), LABELS)).training.counters == (1,) * counts


def test_a_counter_is_a_feature_if_nothing_else_varies():
    assert counters.counters_in(np.column_stack([ROWS, np.ones(COUNT)])) == ()


def test_the_outer_columns_of_a_large_array_are_searched_block_by_block(monkeypatch):
    monkeypatch.setattr(counters, "SEARCHED_VALUES", 1000)
    assert counters.counters_in(np.column_stack([ROWS, np.tile(NOISE, 20), ROWS])) == (0, 41)


@pytest.mark.parametrize("form", ["pair", "items", "mapped", "samples"])
def test_copies_under_other_numbers_stay_on_one_side(form, tmp_path):
    x, y = np.column_stack([ROWS, np.tile(NOISE[:100], (2, 1))]), LABELS
    np.save(tmp_path / "x.npy", x)
    sources = {
        "pair": (x, y),
        "items": list(zip(x, y, strict=True)),
        "mapped": (np.load(tmp_path / "x.npy", mmap_mode="r"), y),
        "samples": data.Samples(x, y, ("a", "b")),
    }
    dataset = data.load(sources[form])
    assert not np.isin(dataset.held_out.images[:, 1], dataset.training.images[:, 1]).any()


def test_a_test_part_has_the_counters_of_the_training_part(tmp_path):
    x = np.column_stack([ROWS, NOISE])
    x[195, 1:] = x[0, 1:]
    np.savez(tmp_path / "a.npz", x_train=x[:190], y_train=LABELS[:190], x_test=x[190:], y_test=LABELS[190:])
    for source, held_out in ((tmp_path / "a.npz", None), ((x[:190], LABELS[:190]), (x[190:], LABELS[190:]))):
        with pytest.warns(UserWarning, match="left out 1 of 10 held-out samples"):
            data.load(source, held_out=held_out)
