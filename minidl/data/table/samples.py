"""From a table to samples: which rows count, their labels, and a number for each feature."""

import warnings
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from minidl.data import targets
from minidl.data.dataset import FEATURE_ROLES, Column, Found, Reading, Samples, features
from minidl.data.image_files import is_image
from minidl.data.table import files, image_names
from minidl.data.table.cells import Cells
from minidl.data.table.labels import USUAL_NAMES, label_positions, read_labels, totals_among
from minidl.data.table.layout import SURVEYED, Sheet, name_key, rows_that_are_no_samples
from minidl.data.table.numbers import Numbers
from minidl.data.table.roles import COUNTER, guess_role, role_beside_images
from minidl.data.table.rows import Rows
from minidl.data.table.suffixes import is_frame
from minidl.data.table.values import Format, Reader, Values
from minidl.ir.dtypes import FLOAT32, INT64, Array
from minidl.support.errors import ArgumentError, FileError
from minidl.support.text import listed


def read(source: Any, reading: Reading) -> Found:
    """Return the samples in a table's file, or in a data frame."""
    if is_frame(source):
        path, sheet = Path("table"), files.sheet_of_frame(source, f"the {type(source).__name__}")
    else:
        path, sheet = Path(source), files.read_sheet(Path(source), _wanted_names(reading))
    label_at = _label_positions(path, sheet, reading) if reading.labelled else []
    rows, others = _sample_rows(sheet, reading)
    label_formats: dict[int, Format] = {}
    if label_at:
        labels, present, label_formats = read_labels(Reader(sheet, rows, strict=True), label_at, reading)
        labels, rows = labels[present], rows[present]
        totals = totals_among(labels)
        others |= dict.fromkeys(rows[totals].tolist(), "a total")
        labels, rows = np.delete(labels, totals, 0), np.delete(rows, totals)
    notes = (f"passed over: {_named(sheet, others)}",) * bool(others)
    reader = Reader(sheet, rows, strict=reading.labelled)
    fixed = _fixed_roles(sheet, reading, label_at)
    fixed |= _image_role(path, reader, reading, fixed)
    collected = _Features(reader)
    columns = collected.known(reading.columns, fixed) if reading.columns else collected.guessed(fixed, label_formats)
    records = collected.records(columns)
    position_of = {role: position for position, role in fixed.items()}
    if "image" in position_of:
        names = [name.strip() for name in sheet.columns[position_of["image"]].take(rows).to_pylist()]
        inputs: Any = image_names.images_named(path, names, sheet.row_numbers[rows], reading)
    else:
        inputs = records.values[rows]
    if label_at:
        label_names = [sheet.names[n].strip() for n in label_at]
        name = label_names if len(label_names) > 1 else label_names[0]
        samples = targets.labelled(inputs, labels, sheet.origin, reading, name=name)
    else:
        samples = Samples(inputs, np.zeros(len(rows), INT64))
    groups = _groups(reader, position_of["group"]) if "group" in position_of else None
    return Found(replace(samples, groups=groups, records=records), None, sheet.origin, columns, notes=notes)


def _wanted_names(reading: Reading) -> list[str]:
    """Return the names by which the header is found."""
    names = [column.name for column in reading.columns if column.name]
    if reading.label is not None:
        return [*names, reading.label, *reading.label.split(",")]
    return [*names, *USUAL_NAMES] if reading.labelled else names


def _label_positions(path: Path, sheet: Sheet, reading: Reading) -> list[int]:
    """Of two columns, one of which names images, the other is the label whatever it is called."""
    named = {n for n, name in enumerate(sheet.names) if name.strip()}
    is_open = reading.label is None and not reading.columns and len(named) == 2
    if is_open and {name_key(sheet.names[n]) for n in named}.isdisjoint(USUAL_NAMES):
        reader = Reader(sheet, np.arange(len(sheet)), strict=False)
        if images := _image_role(path, reader, reading, {}):
            return list(named - images.keys())
    return label_positions(sheet, reading)


def _sample_rows(sheet: Sheet, reading: Reading) -> tuple[Array, dict[int, str]]:
    """Return the positions of the rows that are samples, and what each of the others is."""
    others = {} if reading.version == 1 and reading.labelled else rows_that_are_no_samples(sheet)
    rows = np.delete(np.arange(len(sheet)), list(others))
    if not len(rows):
        raise FileError(f"{sheet.origin} has the header {listed(sheet.names)} but no rows. Give a header, and samples.")
    if reading.labelled and (row := min(sheet.faults.keys() - others.keys(), default=None)) is not None:
        raise FileError(
            f"{sheet.where(row)} {sheet.faults[row]}. Name every column, and put quotes round any value that contains "
            f"{sheet.separator!r}."
        )
    if others and not reading.labelled:
        warnings.warn(f"in {sheet.origin}, these rows get no prediction: {_named(sheet, others)}.", stacklevel=2)
    return rows, others


def _named(sheet: Sheet, others: dict[int, str]) -> str:
    """Return the first few rows that are no samples, in words."""
    first = [f"row {sheet.row_numbers[row]}, {others[row]}" for row in sorted(others)[:8]]
    return "; ".join(first) + "; …" * (len(others) > len(first))


def _fixed_roles(sheet: Sheet, reading: Reading, label_at: list[int]) -> dict[int, str]:
    """Return the roles that the user has given. A trained model's data may lack the columns that were ignored."""
    asked = [(name, "ignored") for name in reading.ignore] + [(reading.group, "group")] * (reading.group is not None)
    roles = dict.fromkeys(label_at, "label")
    for given, role in asked:
        assert given is not None
        for name in [given] if sheet.positions(given) or role == "group" else given.split(","):
            positions = sheet.positions(name)
            if role == "group" or not (positions or reading.columns):
                positions = [sheet.position(name, f"Correct --{role.removesuffix('d')}")]
            if not set(positions).isdisjoint(label_at):
                raise ArgumentError(f"{name!r} is the label, so it cannot also be given to --{role.removesuffix('d')}.")
            roles |= dict.fromkeys(positions, role)
    return roles


def _image_role(path: Path, reader: Reader, reading: Reading, fixed: dict[int, str]) -> dict[int, str]:
    """Return the role of the column that names images, by its position, if there is one."""
    sheet = reader.sheet
    if reading.columns:
        return {sheet.position(column.name): "image" for column in reading.columns if column.role == "image"}
    free = (n for n, name in enumerate(sheet.names) if n not in fixed and name.strip())
    start = {sheet.names[n]: sheet.columns[n].take(reader.rows[:SURVEYED]).to_pylist() for n in free}
    name = image_names.image_column(path, {name: list(map(str.strip, cells)) for name, cells in start.items()})
    if name is not None and is_image(name.strip()) and reading.version > 1:
        raise FileError(f"{sheet.origin} starts with the image {name!r:.80}. Add a header, such as file,label.")
    return {} if name is None else {sheet.position(name): "image"}


def _groups(reader: Reader, position: int) -> Array:
    """Return each row's group. A row with none is a group of its own."""
    cells = reader.cells(position)
    groups = np.array(cells.keys(), object)[cells.codes]
    alone = np.flatnonzero(groups == "")
    groups[alone] = [f"(row {number})" for number in reader.sheet.row_numbers[reader.rows[alone]]]
    return groups


class _Features:
    """Collects the features of a sheet, one column at a time."""

    def __init__(self, reader: Reader) -> None:
        self.reader, self.sheet = reader, reader.sheet
        self.values: list[Array] = []
        self.categories: list[tuple[str, ...]] = []
        self.remarks = defaultdict[int, list[str]](list)
        for row, fault in self.sheet.faults.items():
            self.remarks[row].append(f"the row {fault}")

    def guessed(self, fixed: dict[int, str], label_formats: dict[int, Format]) -> tuple[Column, ...]:
        """Take each column that has no fixed role for what it seems to be."""
        columns, has_images, grouped = [], "image" in fixed.values(), "group" in fixed.values()
        for position, name in enumerate(map(str.strip, self.sheet.names)):
            if position in fixed:
                columns.append(Column(name, fixed[position], format=str(label_formats.get(position, ""))))
                continue
            cells = self.reader.cells(position)
            if has_images:
                role, detail, values = role_beside_images(self.sheet.origin, name, cells, grouped)
            else:
                role, detail, values = guess_role(self.reader, position, cells, grouped)
            if values is not None:
                self.sheet.position(name)  # A feature's name must be its own, or a later file could not be matched.
                self._add(position, cells, role, values)
                detail = ", ".join(filter(None, [detail, *_summary(cells, values)]))
            if name or detail != "empty":
                columns.append(Column(name, role, detail, str(values.format) if values else ""))
        counters = [n for n, column in enumerate(columns) if column.detail == COUNTER]
        if counters and not self.values:  # With nothing else to learn from, this is a function sampled at 1, 2, 3.
            cells = self.reader.cells(position := self.sheet.position(name := columns[counters[-1]].name))
            self._add(position, cells, "number", values := self.reader.numbers(position, Numbers(cells)))
            columns[counters[-1]] = Column(name, "number", f"though {COUNTER}", str(values.format))
        if not (self.values or has_images):
            roles = "; ".join(f"{each.name!r:.40}: {each.detail or each.role}" for each in columns[:12])
            raise FileError(f"{self.sheet.origin} has no column to learn from ({roles}). Add some measurements.")
        return tuple(columns)

    def known(self, columns: tuple[Column, ...], fixed: dict[int, str]) -> tuple[Column, ...]:
        """Take the features of a trained model, in its order and its roles."""
        if absent := [name for name in features(columns) if not self.sheet.positions(name)]:
            self.sheet.position(absent[0], f"The model needs {listed(absent)}")
        for column in columns:
            if column.role in FEATURE_ROLES:
                position = self.sheet.position(column.name)
                if fixed.get(position) == "label":
                    raise ArgumentError(f"{column.name!r} is one of the model's features, so it cannot be the label.")
                cells = self.reader.cells(position)
                if len(cells.codes) > 1 and cells.missing.all() and "missing" not in column.detail:
                    empty = f"the column {column.name!r} of {self.sheet.origin} is empty, so every row gets its average"
                    warnings.warn(f"{empty}. If it has formulas, open and save the file again.", stacklevel=2)
                values = self.reader.values(position, cells, column.role, Format.parsed(column.format))
                self._add(position, cells, column.role, values)
        return columns

    def _add(self, position: int, cells: Cells, role: str, values: Values) -> None:
        """Keep a feature's values. Cells that cannot be read get a warning or, in prediction, a remark each."""
        self.values.append(values.numbers.astype(FLOAT32)[cells.codes])
        self.categories.append(values.categories)
        if not (unread := np.isnan(values.numbers) & ~cells.gaps).any():
            return
        kind = f"a {role}" + f" in {values.format.unit}" * bool(values.format.unit)
        if self.reader.strict:
            example = self.reader.example(position, cells, unread)
            message = (
                f"{example}, which is not {kind}. Such cells count as missing, and there are {cells.rows(unread):,}."
            )
            warnings.warn(message, stacklevel=2)
            return
        rows = np.flatnonzero(unread[cells.codes])
        for row, text in zip(
            self.reader.rows[rows].tolist(), cells.texts.take(cells.codes[rows]).to_pylist(), strict=True
        ):
            self.remarks[row].append(f"{self.sheet.names[position].strip()}: {text!r:.40} is not clearly {kind}")

    def records(self, columns: tuple[Column, ...]) -> Rows:
        sheet, rows = self.sheet, self.reader.rows
        values = np.full((len(sheet), len(self.values)), np.nan, FLOAT32)
        if self.values:
            values[rows] = np.transpose(self.values)
        naming = [column.name for role in ("identifier", "group") for column in columns if column.role == role]
        identifiers = tuple(position for name in naming for position in sheet.positions(name))
        remarks = {row: "; ".join(each) for row, each in self.remarks.items()}
        taken = tuple(column for column in columns if column.role in FEATURE_ROLES)
        return Rows(sheet, rows, taken, values, tuple(self.categories), identifiers, remarks)


def _summary(cells: Cells, values: Values) -> list[str]:
    missing = np.isnan(values.numbers)
    if (count := cells.rows(missing)) == 0:
        return ["the same in every row"] if np.ptp(values.numbers) == 0 else []
    return [f"{count:,} missing"]
