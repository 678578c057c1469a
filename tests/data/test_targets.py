import numpy as np
import pytest

from minidl.data import targets
from minidl.data.dataset import Reading
from minidl.support.errors import FileError, MinidlError

RANDOM = np.random.default_rng(0)
ROWS = np.arange(600)


def labelled(values, name=None, task=None):
    return targets.labelled(
        np.zeros((len(values), 1, 2, 2), np.float32), values, "a.csv", Reading(task=task), name=name
    )


@pytest.mark.parametrize(
    ("values", "name", "task"),
    [
        (ROWS % 2 * 0.5, "dose", "classification"),
        (ROWS % 7 + 3.0, "quality", "classification"),
        (ROWS % 20, "target", "classification"),
        (ROWS % 100, None, "classification"),
        (ROWS % 100 * 1.0, "class id", "classification"),
        (np.eye(3)[ROWS % 3], None, "classification"),
        (["New York", "York", "New Delhi", "Washington, D.C."] * 5, "city", "classification"),
        (RANDOM.normal(size=600), "label", "regression"),
        (RANDOM.integers(25, 346, 442) * 1.0, "target", "regression"),
        (RANDOM.integers(18, 80, 600) * 1.0, "age", "regression"),
        (RANDOM.normal(size=(60, 2)), None, "regression"),
        (["a;b", "a", "b; c"], "tags", "multilabel"),
        (RANDOM.integers(0, 2, (60, 3)), None, "multilabel"),
        (RANDOM.integers(0, 3, (6, 2, 2)), None, "segmentation"),
    ],
)
def test_the_labels_suggest_the_task(values, name, task):
    assert labelled(values, name).task == task


@pytest.mark.parametrize(
    ("values", "name"),
    [
        (ROWS % 50 * 1.0, "target"),
        (RANDOM.poisson(6, 600) * 1.0, "visits"),
        (RANDOM.geometric(0.05, 600) + 100, None),
        ([f"Ann {n}" for n in range(60)], "name"),
        (["a", "b", "c", "a b", "b c"], "tags"),
    ],
)
def test_a_doubtful_guess_is_an_error_that_lists_the_choices(values, name):
    with pytest.raises(FileError, match=r"Choose .*--task classification"):
        labelled(values, name)
    assert labelled(values, name, "classification").task == "classification"


def test_several_labels_are_split_and_renumbered_by_name():
    samples = labelled(["b; c", "c", "['b', 'c']".replace(",", ";")], task="multilabel")
    assert (samples.class_names, samples.labels.tolist()) == (("b", "c"), [[1, 1], [0, 1], [1, 1]])
    assert targets.relabelled(samples, "multilabel", ("c", "a", "B"), "x").labels.tolist()[:2] == [[1, 0, 1], [1, 0, 0]]
    with pytest.raises(FileError, match="class 'b'"):
        targets.relabelled(samples, "multilabel", ("c", "a"), "x")


@pytest.mark.parametrize(
    ("values", "task"),
    [(ROWS % 3, "classification"), (ROWS % 3 * 2, "custom"), (ROWS % 2 * 1.0, "custom"), (ROWS / 8, "regression")],
)
def test_a_loss_of_the_users_own_gets_the_labels_unchanged(values, task):
    samples = labelled(values, task="custom")
    assert (samples.task, samples.labels.tolist(), samples.labels.dtype.kind) == (task, list(values), values.dtype.kind)


@pytest.mark.parametrize(
    ("values", "task", "message"),
    [
        (np.array([1, np.nan]), None, "NaN or infinite in row 1"),
        (["1", "tall"], "regression", "needs numbers"),
        (np.zeros((2, 3, 3), int), None, "a mask of each image's size"),
        (ROWS, "multilabel", "is neither"),
    ],
)
def test_labels_that_do_not_suit_the_task_are_refused(values, task, message):
    with pytest.raises(MinidlError, match=message):
        labelled(values, task=task)
