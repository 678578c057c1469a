"""Setting samples aside, so that a score measured on them says how a model does on new ones."""

import warnings

import numpy as np

from minidl.data.dataset import Samples
from minidl.data.identity import Seen, clusters, identified
from minidl.ir.dtypes import INT64, Array
from minidl.support.errors import FileError
from minidl.support.text import listed

HELD_OUT_ONE_IN = 10
BANDS = 5  # A quantity's range is cut into this many bands, and each gives its share.


def set_aside(samples: Samples, seed: int, version: int = 2) -> Array:
    """Return which samples to hold out: about one in ten of each class, but never a class's only sample.

    Copies of a sample go to one side together, and so do the members of a group. In runs of version 1 they did not.
    """
    first = np.arange(len(samples)) if version == 1 else clusters(samples)
    leaders, cluster_of, sizes = np.unique(first, return_inverse=True, return_counts=True)
    strata = _strata(samples, first)[leaders]
    # A stored run finds its held-out samples again this way, and NumPy promises to keep only the raw stream.
    shuffled = np.argsort(np.random.PCG64(seed).random_raw(len(leaders)), kind="stable")
    by_stratum = shuffled[np.argsort(strata[shuffled], kind="stable")]
    aside = np.zeros(len(leaders), bool)
    for members in np.split(by_stratum, np.cumsum(np.bincount(strata))[:-1]):
        # One large group must not take most samples.
        if 2 * sizes[members[1::HELD_OUT_ONE_IN]].sum() > sizes[members].sum():
            members = members[np.argsort(sizes[members] < sizes[members].max(), kind="stable")]
        aside[members[1::HELD_OUT_ONE_IN]] = True
    return aside[cluster_of]


def _strata(samples: Samples, first: Array) -> Array:
    """Return a number for each sample, such that each number should be equally common on both sides."""
    if samples.task == "classification":
        strata = samples.labels.astype(INT64)
        strata[first[strata != strata[first]]] = len(samples.class_names)  # These clusters hold several classes.
        return np.asarray(strata)
    if samples.task == "regression" and samples.groups is None and len(samples) >= 2 * BANDS * HELD_OUT_ONE_IN:
        order = np.argsort(samples.labels.reshape(len(samples), -1)[:, 0], kind="stable")
        return np.asarray(np.argsort(order) * BANDS // len(samples))
    return np.zeros(len(samples), INT64)


def split(samples: Samples, seed: int, origin: str, version: int = 2) -> tuple[Samples, Samples]:
    """Return the samples to train on and those to hold out."""
    aside = set_aside(samples, seed, version=version)
    if not aside.any():
        unit = "sample" if samples.groups is None else "group"
        raise FileError(
            f"{origin} has one {unit}{' a class' * (samples.task == 'classification')}, not counting copies, which "
            "leaves none to hold out. Check its labels, or add data."
        )
    training, held_out = samples.take(~aside), samples.take(aside)
    if samples.task == "classification" and len(lost := np.setdiff1d(held_out.labels, training.labels)):
        names = listed([samples.class_names[number] for number in lost])
        warnings.warn(f"the classes {names} occur only in held-out groups, so they cannot be learnt.", stacklevel=2)
    return training, held_out


def described(samples: Samples, seed: int) -> str:
    """Return what `split` does with such samples, in words."""
    share = "the groups" if samples.groups is not None else "each class" if samples.task == "classification" else "it"
    return f"about a tenth of {share} is held out (seed {seed})"


def without_copies(
    training: Samples, validation: Samples | None, held_out: Samples
) -> tuple[Samples | None, Samples | None]:
    """Return the parts that the user set aside, less their copies of earlier parts, or None where nothing is left."""
    validation = validation and _without_seen(validation, Seen.of(training), "validation")
    if validation and Seen.of(validation).among(held_out).all():
        warnings.warn("the held-out samples repeat the validation samples, so those choose no epoch.", stacklevel=2)
        validation = None
    return validation, _without_seen(held_out, Seen.of(training, validation), "held-out")


def _without_seen(samples: Samples, seen: Seen, part: str) -> Samples | None:
    """Return the samples that were not seen, with a warning of any others, or None if all were."""
    samples = identified(samples)
    copies = seen.among(samples)
    tied = "copies of training samples" + " or in their groups" * (samples.groups is not None)
    if copies.all():
        warnings.warn(f"all the {part} samples are {tied}, so their score would say nothing of new data.", stacklevel=2)
        return None
    if copies.any():
        some = listed([samples.name(int(number)) for number in np.flatnonzero(copies)[:13]])
        warnings.warn(f"left out {copies.sum():,} of {len(copies):,} {part} samples, as {tied}: {some}.", stacklevel=2)
        return samples.take(~copies)
    return samples
