"""Labelled images in memory, and the seeded ways to divide them: into two parts, and into batches."""

from __future__ import annotations

import itertools
from dataclasses import dataclass

import numpy as np

from minidl.core.spec import Array

HELD_OUT_ONE_IN = 10


@dataclass(frozen=True, eq=False)
class Samples:
    """Images as uint8 (count, channels, height, width), and their int64 class numbers."""

    images: Array
    labels: Array

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: Array | slice) -> Samples:
        return Samples(self.images[rows], self.labels[rows])


@dataclass(frozen=True, eq=False)
class Dataset:
    """Samples to train on, and others to measure the result with. `origin` says where both came from."""

    training: Samples
    held_out: Samples
    classes: int
    origin: str


def split(samples: Samples, seed: int) -> tuple[Samples, Samples]:
    """Hold out a tenth of each class, rounded up, but never a class's only sample."""
    shuffled = np.random.default_rng(seed).permutation(len(samples))
    by_class = shuffled[np.argsort(samples.labels[shuffled], kind="stable")]
    held = np.zeros(len(samples), bool)
    for rows in np.split(by_class, np.cumsum(np.bincount(samples.labels))[:-1]):
        held[rows[1::HELD_OUT_ONE_IN]] = True
    return samples.take(~held), samples.take(held)


def batches(count: int, batch_size: int) -> list[slice]:
    """Cover `count` rows. One row left over joins the batch before it, as batch norm cannot train on a lone sample."""
    edges = [*range(0, max(count - 1, 1), batch_size), count]
    return [slice(start, stop) for start, stop in itertools.pairwise(edges)]


def shuffled_batches(count: int, batch_size: int, seed: int, epoch: int) -> list[Array]:
    """The rows of each of an epoch's batches. They depend only on the arguments, so a run can resume anywhere."""
    order = np.random.default_rng(np.random.SeedSequence(seed, spawn_key=[epoch])).permutation(count)
    return [order[rows] for rows in batches(count, batch_size)]
