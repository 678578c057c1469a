from dataclasses import replace

import numpy as np
import pytest

import minidl as md
from minidl.data import Samples
from minidl.data.identity import Seen, clusters, identified
from minidl.data.splitting import set_aside
from minidl.support.errors import FileError, ShapeError


def noise(count, seed=0, columns=4):
    random = np.random.default_rng(seed)
    return Samples(random.normal(size=(count, columns)).astype("f4"), random.integers(0, 2, count), ("a", "b"))


def answers(count, seed, columns):
    """Rows of a few small numbers, of which some are equal by chance."""
    return replace(noise(count, seed), inputs=np.random.default_rng(seed).integers(0, 3, (count, columns)).astype("f4"))


def test_copies_and_groups_are_tied_through_any_chain():
    samples = noise(40).take(np.array([0, 1, 2, 1, 3, 3, *range(4, 40)]))
    groups = np.array(["p", "p", "q", "r", "r", "s", *map(str, range(36))])
    assert clusters(replace(samples, groups=groups))[:7].tolist() == [0, 0, 2, 0, 0, 0, 6]


@pytest.mark.parametrize("task", ["classification", "regression"])
def test_a_row_and_its_copies_are_on_one_side(task):
    samples = noise(300).take(np.arange(900) % 300)
    if task == "regression":
        samples = Samples(samples.inputs, samples.inputs[:, 0], task=task)
    aside = set_aside(samples, 0).reshape(3, 300)
    assert (aside == aside[0]).all()
    assert 28 <= aside[0].sum() <= 33


@pytest.mark.parametrize("seed", range(6))
def test_groups_stay_whole_and_a_large_one_is_trained_on(seed):
    groups = np.array(["large"] * 160 + ["b", "c"] * 20)
    aside = set_aside(replace(noise(200), groups=groups), seed)
    assert aside.sum() == 20
    assert len(set(groups[aside])) == 1


def test_one_group_cannot_be_split():
    with pytest.raises(FileError, match="has one group"):
        md.data.load(replace(noise(20), groups=np.array(["a"] * 20)))


def test_rows_that_are_equal_by_chance_are_no_copies():
    few_kinds = answers(1000, 0, columns=2)
    assert len(np.unique(few_kinds.inputs[set_aside(few_kinds, 0)], axis=0)) == 9
    seen = Seen.of(training := answers(1000, 0, columns=9))
    new = answers(500, 1, columns=9)
    assert np.isin(identified(new).digests, seen.samples).sum() > 10
    assert not seen.among(new).any()
    assert seen.among(training.take(slice(1, None))).all()


def test_chance_is_judged_rightly_where_columns_go_together():
    def people(seed):
        random = np.random.default_rng(seed)
        job, age = random.integers(0, 30, 2000), random.integers(18, 80, 2000)
        columns = [age, *((job * n + (random.random(2000) < 0.1)) % 30 for n in (1, 7, 11, 13, 17, 19))]
        return replace(noise(2000), inputs=np.stack(columns, 1, dtype="f4"))

    seen, new = Seen.of(people(0)), identified(people(1))
    assert np.isin(new.digests, seen.samples).mean() > 0.2
    assert not seen.among(new).any()
    assert seen.among(people(0)).all()
    twice = noise(500).take(np.arange(1000) % 500)
    assert (
        Seen.of(twice).among(replace(twice, inputs=np.concatenate([twice.inputs[:20], -twice.inputs[20:]]))).sum() == 20
    )


def test_copies_of_training_samples_leave_a_part_that_the_user_held_out():
    samples = noise(50)
    with pytest.warns(UserWarning, match="left out 5 of 15 held-out samples, as copies"):
        dataset = md.data.load(samples.take(slice(40)), held_out=samples.take(slice(35, None)))
    np.testing.assert_array_equal(dataset.held_out.inputs, samples.inputs[40:])
    assert dataset.held_out.name(0) == "the sample at index 40"


def test_arrays_may_come_with_an_array_of_groups():
    inputs, groups = noise(80).inputs, np.arange(80) // 4
    held_out = md.data.load(Samples(inputs, inputs[:, 0], groups=groups)).held_out
    assert (held_out.task, len(held_out), len(set(held_out.groups))) == ("regression", 8, 2)
    with pytest.raises(ShapeError, match="a name for each of the 80 samples"):
        Samples(inputs, inputs[:, 0], groups=groups[:8])
