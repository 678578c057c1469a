"""A table's samples as the user wrote them, by which they are named, compared and written back."""

import hashlib
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

import numpy as np

from minidl.data.dataset import Column, Samples
from minidl.ir.dtypes import Array

if TYPE_CHECKING:
    from minidl.data.table.layout import Sheet

UNKNOWN = -1  # This is the code of a category that a vocabulary lacks.


@dataclass(frozen=True, eq=False)
class Rows:
    """Some rows of a sheet. It is a table's `Records`."""

    sheet: "Sheet"
    positions: Array  # These are the rows' positions in the sheet.
    features: tuple[Column, ...]
    values: Array  # This is float32 (rows of the sheet, features), with a category as its position in `categories`.
    categories: tuple[tuple[str, ...], ...]  # Each feature has its own, or none.
    identifiers: tuple[int, ...]  # These columns help a user to find a row.
    remarks: Mapping[int, str]  # These say what could not be read, by position in the sheet.

    def __getitem__(self, rows: Array | slice) -> "Rows":
        return replace(self, positions=self.positions[rows])

    def name(self, row: int) -> str:
        position, sheet = int(self.positions[row]), self.sheet
        cells = ((sheet.names[n], sheet.columns[n][position].as_py()) for n in self.identifiers[:2])
        known_as = ", ".join(f"{name} {cell.strip():.60}".strip() for name, cell in cells if cell.strip())
        return f"row {sheet.row_numbers[position]}" + f" ({known_as})" * bool(known_as)

    def codes(self, feature: int, vocabulary: Mapping[str, int]) -> Array:
        """Return a column of categories in the codes of a `vocabulary`, rather than in those of its own file."""
        codes = np.array([*(vocabulary.get(name, UNKNOWN) for name in self.categories[feature]), np.nan], np.float32)
        return np.asarray(codes[np.nan_to_num(self.values[self.positions, feature], nan=-1).astype(int)])

    def hashes(self) -> Array:
        values = self.values[self.positions]
        hashes = np.where(np.isnan(values), np.float32(np.inf), values + 0).view(np.uint32).astype(np.uint64)
        for n, categories in enumerate(self.categories):
            if categories:
                digests = [hashlib.blake2b(name.encode(), digest_size=8).digest() for name in categories]
                present = ~np.isnan(values[:, n])
                hashes[present, n] = np.frombuffer(b"".join(digests), "<u8")[values[present, n].astype(int)]
        return hashes


def coded_like(samples: Samples, others: Samples) -> Samples:
    """Return samples whose inputs have the codes that `others`, from another file, have for the same categories."""
    if not (isinstance(samples.records, Rows) and isinstance(others.records, Rows)):
        return samples
    inputs = np.array(samples.inputs)
    for feature, names in enumerate(others.records.categories):
        if names:
            inputs[:, feature] = samples.records.codes(feature, {name: code for code, name in enumerate(names)})
    return replace(samples, inputs=inputs)
