"""Recognising copies of a photograph that were saved again, in another format, quality or size."""

from collections.abc import Iterator, Sequence

import numpy as np

from minidl.data.images import Decoding
from minidl.data.images.decoders import thumbnails
from minidl.ir.dtypes import FLOAT64, UINT8, Array

SIDE = 12
SKETCH_BYTES = SIDE**2 + 3
MOST_COPIES = 12  # More images than this that are all alike show one scene, as from a camera that never moves.
NEARNESS = 0.3  # A copy's distance is at most this share of the distance to the nearest images that are no copies.
LEAST_DETAIL = 1  # This is in grey levels.
UNEVENNESS = 4  # Saving changes a whole picture a little. So many times that, in one place, is new content.
LEAF, TREES = 512, 6


def sketches(paths: Sequence[str], workers: int | None = None) -> Array:
    """Return a row of uint8 for each image: a tiny grey copy and its mean colour, or zeros if it cannot be read.

    Runs store sketches, so the way in which they are made must not change.
    """
    pixels, errors = thumbnails(paths, (3, SIDE, SIDE), Decoding("stretch"), workers)
    grey = np.einsum("nchw,c->nhw", pixels, np.array([77, 150, 29], np.uint16)) >> 8  # JPEG keeps this best.
    rows = np.concatenate([grey.reshape(-1, SIDE**2), pixels.sum((2, 3)) // SIDE**2], 1, dtype=UINT8, casting="unsafe")
    rows[np.array([error is not None for error in errors], bool)] = 0
    return rows


def families(sketches: Array) -> Array:
    """Return for each sketch the position of the first that is a copy of it, directly or through others.

    Two images are copies if they are far nearer to each other than to the rest, and agree in detail that covers a good
    part of them. That keeps apart drawings on a plain ground, and scenes in which one thing has visibly changed.
    """
    first = np.arange(len(sketches))
    detailed = np.flatnonzero(np.concatenate([_detail(some) for some in _in_leaves(sketches)]) >= LEAST_DETAIL)
    found = [rows[_pairs(sketches[rows])] for rows in _leaves(sketches, detailed) if len(rows) > 2]
    one, other = np.concatenate([np.empty((0, 2), int), *found]).T
    while (first[one] != first[other]).any():
        np.minimum.at(first, one, first[other])
        np.minimum.at(first, other, first[one])
    return np.where(np.bincount(first)[first] <= MOST_COPIES, first, np.arange(len(first)))


def _in_leaves(rows: Array) -> list[Array]:
    return np.array_split(rows, len(rows) // LEAF + 1)


def _upper_quartile(differences: Array) -> Array:
    flat = np.abs(differences).reshape(len(differences), np.prod(differences.shape[1:]))
    return np.sort(flat, 1)[:, flat.shape[1] * 3 // 4]


def _detail(sketches: Array) -> Array:
    """Return how much each sketch departs from a smooth slope, in at least a quarter of its area."""
    pixels = sketches[:, : SIDE**2].reshape(-1, SIDE, SIDE).astype(np.int16)
    return np.minimum(_upper_quartile(np.diff(pixels, 2, 2)), _upper_quartile(np.diff(pixels, 2, 1))) / 2


def _leaves(sketches: Array, rows: Array) -> Iterator[Array]:
    """Yield small sets of similar sketches, from trees of random projections, so that not all pairs need comparing."""
    bits = np.random.PCG64(0)  # A split must be found again, and NumPy promises to keep only the raw stream.
    waiting = [rows] * (TREES if len(rows) > LEAF else 1)
    while waiting:
        if len(rows := waiting.pop()) <= LEAF:
            yield rows
            continue
        signs = np.asarray(bits.random_raw(sketches.shape[1]) % 2, np.float32) * 2 - 1
        heights = np.concatenate([sketches[some] @ signs for some in _in_leaves(rows)])
        waiting += np.array_split(rows[np.argsort(heights, kind="stable")], 2)


def _pairs(sketches: Array) -> Array:
    """Return the positions of the pairs that are copies. All sums are of integers, and so the same on any machine."""
    values = sketches.astype(FLOAT64)
    lengths = np.square(values).sum(1)
    distances = lengths[:, None] + lengths - 2 * values @ values.T
    rank = min(MOST_COPIES, len(values) - 1)
    near = distances <= NEARNESS**2 * np.partition(distances, rank, 1)[:, rank]
    pairs = np.argwhere(np.triu(near & near.T & (np.count_nonzero(near, 0) <= MOST_COPIES), 1))
    differences = values[pairs[:, 0]] - values[pairs[:, 1]]
    usual = _upper_quartile(differences)
    slight = usual <= _detail(sketches[pairs[:, 0]]) / 2
    return np.asarray(pairs[slight & (np.abs(differences).max(1) <= UNEVENNESS * (usual + 1))])
