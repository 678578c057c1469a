"""Which samples belong together, as copies of each other or members of one group, and which a model has seen."""

from __future__ import annotations

import hashlib
import math
import os
import zlib
from collections.abc import Container, Iterable, Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data.counters import zeroed
from minidl.data.dataset import Found, Samples
from minidl.data.images import copies
from minidl.ir.dtypes import FLOAT32, UINT8, Array

UINT64 = np.dtype(np.uint64)
MOST_SKETCHES = 100_000  # To sketch more files than this would hold up the start of a run too long.
BLOCK_BYTES = 2**24  # Samples that are read as needed are visited in blocks of this size.
# Where so many rows share each pattern of values, holding patterns out would measure something that never occurs.
ROWS_PER_COMMON_PATTERN = 8
# Columns are correlated, so rows repeat more often than once a column is shuffled. This allows for that.
CORRELATION_ALLOWANCE = 4
MOST_BY_CHANCE = 0.8  # If a larger share of some samples equal training samples, they are those samples.
NEGLIGIBLE = 0.002  # So small a share of equal rows cannot move a score, whether they are copies or not.


def identified(samples: Samples, workers: int | None = None) -> Samples:
    """Return the samples with `digests`: a 64-bit number for each, which is equal where the features are.

    Image files also get `sketches`, which are alike where one was saved again from the other.
    Runs store digests, so the way in which they are computed must never change.
    """
    if samples.digests is not None:
        return samples
    if (cells := _cells(samples)) is not None:
        digests = _combined(cells.T, len(cells))
    elif samples.files is not None:
        digests = np.fromiter(map(_file_digest, samples.files), UINT64, len(samples))
        if len(samples) <= MOST_SKETCHES:
            samples = replace(samples, sketches=copies.sketches(samples.files.tolist(), workers))
    else:
        digests = np.fromiter((_digest(row.tobytes()) for row in _rows(samples)), UINT64, len(samples))
    return replace(samples, digests=digests)


def _digest(data: bytes) -> int:
    return int.from_bytes(hashlib.sha256(data).digest()[:8], "little")


def _file_digest(path: str) -> int:
    try:
        return _digest(Path(path).read_bytes() if Path(path).is_file() else b"")
    except OSError:  # Decoding the file will report this.
        return 0


def _rows(samples: Samples) -> Iterator[Array]:
    step = BLOCK_BYTES // (math.prod(samples.inputs.shape[1:]) * samples.inputs.dtype.itemsize) + 1
    for start in range(0, len(samples), step):
        yield from zeroed(np.asarray(samples.inputs[start : start + step]), samples.counters)


def _cells(samples: Samples) -> Array | None:
    """Return an integer for each feature of each row, or None if the samples are not rows in memory."""
    if len(samples.inputs.shape) != 2:
        return None
    if samples.records is not None:
        return np.asarray(samples.records.hashes())
    if isinstance(samples.inputs, np.ndarray):
        # Adding zero turns -0.0 into 0.0.
        return (zeroed(samples.inputs, samples.counters).astype(FLOAT32) + 0).view(np.uint32)
    return None


def _combined(columns: Iterable[Array], count: int) -> Array:
    """Mix the columns into one number a row, with the finaliser of the SplitMix64 generator."""
    state = np.zeros(count, UINT64)
    for column in columns:
        state += column + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB), (31, 1)):
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
    return state


def _share_with_a_twin(digests: Array) -> float:
    """Return the share of the digests that equal another."""
    counts = np.unique(digests, return_counts=True)[1]
    return float(counts[counts > 1].sum() / len(digests))


def coincidence(samples: Samples) -> float:
    """Return the share of new samples that may be expected to equal one of these by chance.

    Two people can give the same answers to a few questions. Such twins are about as common once the most varied column
    is shuffled, whereas copies vanish. The result is 1 where rows are so few in kind that being equal means nothing.
    """
    digests = identified(samples).digests
    assert digests is not None
    twins = _share_with_a_twin(digests)
    if twins <= NEGLIGIBLE or (cells := _cells(samples)) is None:
        return 0.0
    few_kinds = len(np.unique(digests)) * ROWS_PER_COMMON_PATTERN <= len(digests)
    if few_kinds and _twins_after_shuffling(cells, range(cells.shape[1])) > 0.5:
        return 1.0
    agreement = [np.square(np.unique(column, return_counts=True)[1] / len(column)).sum() for column in cells.T]
    most_varied = int(np.argmin(agreement))
    # Some copies survive the shuffle, as both happen to get the same value.
    by_chance = _twins_after_shuffling(cells, [most_varied]) - twins * agreement[most_varied]
    return float(min(twins, CORRELATION_ALLOWANCE * by_chance, MOST_BY_CHANCE)) if by_chance > NEGLIGIBLE else 0.0


def _twins_after_shuffling(cells: Array, shuffled: Container[int]) -> float:
    """Return the share of rows that equal another, once each `shuffled` column has a random order of its own."""
    bits = np.random.PCG64(0)  # A split must be found again, and NumPy promises to keep only the raw stream.
    order = np.argsort(bits.random_raw(len(cells)))
    columns = (
        column[np.roll(order, bits.random_raw() % len(cells))] if number in shuffled else column
        for number, column in enumerate(cells.T)
    )
    return _share_with_a_twin(_combined(columns, len(cells)))


def clusters(samples: Samples) -> Array:
    """Return for each sample the first of its cluster: those tied to it through any chain of copies and groups."""
    samples = identified(samples)
    equal = samples.digests if coincidence(samples) < 1 else None
    alike = None if samples.sketches is None else copies.families(samples.sketches)
    ties = [np.unique(key, return_inverse=True)[1] for key in (equal, samples.groups, alike) if key is not None]
    first = np.arange(len(samples))
    while True:
        before = first
        for tie in ties:
            lowest = np.full(len(samples), len(samples))
            np.minimum.at(lowest, tie, first)
            first = lowest[tie]
        if np.array_equal(first := first[first], before):
            return first


def _group_digests(samples: Samples) -> Array:
    """Return a digest of each sample's group, or none if the samples have no groups."""
    if samples.groups is None:
        return np.empty(0, UINT64)
    names, positions = np.unique(samples.groups, return_inverse=True)
    return np.array([_digest(str(name).encode(errors="backslashreplace")) for name in names], UINT64)[positions]


@dataclass(frozen=True, eq=False)
class Seen:
    """The samples and the groups that have influenced a model, as digests."""

    samples: Array
    groups: Array
    sketches: Array
    coincidence: Array  # This is one number, from the function of that name.

    @classmethod
    def of(cls, training: Samples, validation: Samples | None = None) -> Seen:
        """Return what a model has seen once it is trained on these parts."""
        parts = [identified(part) for part in (training, validation) if part is not None]
        digests = np.unique(np.concatenate([part.digests for part in parts if part.digests is not None]))
        groups = np.unique(np.concatenate([_group_digests(part) for part in parts]))
        sketches = [part.sketches for part in parts if part.sketches is not None]
        return cls(
            digests,
            groups,
            np.concatenate([np.empty((0, copies.SKETCH_BYTES), UINT8), *sketches]),
            np.array(coincidence(parts[0])),
        )

    def arrays(self) -> dict[str, Array]:
        return dict(vars(self))

    @classmethod
    def from_arrays(cls, arrays: Mapping[str, Array]) -> Seen:
        seen = cls(**arrays)
        has_digests = seen.samples.dtype == seen.groups.dtype == UINT64
        if not has_digests or seen.sketches.shape[1:] != (copies.SKETCH_BYTES,) or seen.coincidence.shape:
            raise ValueError("its arrays have other types or shapes")
        return seen

    def among(self, samples: Samples) -> Array:
        """Return which of the samples were seen, or are of a group that was.

        Rows that equal seen ones no more often than chance would have it are new rows, and do not count.
        """
        samples = identified(samples)
        digests, chance = samples.digests, float(self.coincidence)
        assert digests is not None
        seen = np.isin(digests, self.samples)
        plausible = 1.25 * chance + 3 * math.sqrt(chance * (1 - chance) / len(seen))  # Both shares are estimates.
        if chance == 1 or seen.mean() <= min(plausible, MOST_BY_CHANCE):
            seen[:] = False
        if samples.sketches is not None and (count := len(self.sketches)):
            seen[~seen] = copies.families(np.concatenate([self.sketches, samples.sketches[~seen]]))[count:] < count
        return seen if samples.groups is None else seen | np.isin(_group_digests(samples), self.groups)


def fingerprint(found: Found, version: int = 2) -> str:
    """Return a checksum of the labels, and of the values or the files' names. It is the same for a moved folder."""
    checksum = 0
    for samples in filter(None, (found.training, found.held_out, found.validation)):
        names = [] if samples.files is None else map(os.path.basename, samples.files)
        checksum = zlib.crc32(os.fsencode("\0".join([*samples.class_names, *names])), checksum)
        for array, dtype in _checked_arrays(samples, version):
            for part in np.array_split(array, array.nbytes // 2**24 + 1):
                checksum = zlib.crc32(part.astype(dtype, copy=False).tobytes(), checksum)
    return f"{checksum:08x}"


def _checked_arrays(samples: Samples, version: int) -> list[tuple[Array, Any]]:
    """Return the arrays that a fingerprint covers, each with the type in which it does."""
    in_memory = isinstance(samples.inputs, np.ndarray)
    if version == 1:
        return [(samples.labels, "<i8"), *([(samples.images, samples.inputs.dtype)] if in_memory else [])]
    # A damaged file may be replaced before a run resumes, as long as the split stays the same.
    arrays = [(samples.digests if in_memory else None, "<u8"), (clusters(samples), "<i8"), (samples.labels, "<f4")]
    return [(array, dtype) for array, dtype in arrays if isinstance(array, np.ndarray)]
