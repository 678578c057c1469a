"""Which of a table's columns holds the label, and what it says for each row."""

import itertools
import math
import unicodedata
import warnings
from collections import Counter

import numpy as np

from minidl.data.counters import FEW
from minidl.data.dataset import Reading
from minidl.data.table.cells import Cells, category_key, matches
from minidl.data.table.layout import Sheet, name_key
from minidl.data.table.numbers import Numbers
from minidl.data.table.roles import holds_numbers
from minidl.data.table.values import Format, Reader, is_mostly
from minidl.data.targets import label_separator
from minidl.ir.dtypes import Array
from minidl.support.errors import FileError
from minidl.support.text import listed, some_of

USUAL_NAMES = ("label", "labels", "target", "class", "species", "category")
_ALSO_OF_FEATURES = USUAL_NAMES[3:]
FEWEST_FOR_TOTALS = 12  # Among fewer rows, one may be the sum of others by chance.


def label_positions(sheet: Sheet, reading: Reading) -> list[int]:
    """Return the columns that the user or a trained model names or, failing that, the one with a usual name."""
    if reading.label is not None:
        names = [reading.label] if sheet.positions(reading.label) else reading.label.split(",")
    else:
        names = [column.name for column in reading.columns if column.role == "label"]
    advice = "Add a header, or name the right column with --label"
    return list(dict.fromkeys(sheet.position(name, advice) for name in names)) or [_guessed(sheet, reading)]


def _guessed(sheet: Sheet, reading: Reading) -> int:
    """Return the column with a usual name for a label, or raise if another could be meant."""
    taken = {n for name in (*reading.ignore, reading.group) if name for n in sheet.positions(name)}
    keys = {n: name_key(name) for n, name in enumerate(sheet.names) if name.strip() and n not in taken}
    found = [n for n, key in keys.items() if key == "label"] or [n for n, key in keys.items() if key in USUAL_NAMES]
    if not found:
        sheet.position("label", "Name the column to be predicted with --label, and add a header if there is none")
    if len(found) == 1 and keys[found[0]] in _ALSO_OF_FEATURES and not reading.columns and reading.version > 1:
        last = max(keys)
        if keys[found[0]] == "category":
            found += [n for n in keys if n != found[0] and (n == last or _may_be_classes(sheet, n))]
        elif found[0] != last and _may_be_classes(sheet, last):
            found.append(last)
    if len(found) != 1:
        choices = listed([sheet.names[n] for n in found or keys])
        raise FileError(f"{sheet.origin} could have its label in any of {choices}. Name one with --label.")
    return found[0]


def _may_be_classes(sheet: Sheet, position: int) -> bool:
    cells = Cells(sheet.columns[position])
    distinct = (~cells.missing).sum()
    return bool(distinct == 2 or (2 < distinct <= min(FEW, len(sheet) / 2) and not holds_numbers(Numbers(cells))))


def read_labels(reader: Reader, positions: list[int], reading: Reading) -> tuple[Array, Array, dict[int, Format]]:
    """Return each row's label, as numbers or texts, which rows have one, and each column's format by its position."""
    columns = [_labels_in(reader, position, reading, alone=len(positions) == 1) for position in positions]
    values, presences, formats = zip(*columns, strict=True)
    labels, present = values[0] if len(values) == 1 else np.stack(values, 1), np.all(presences, 0)
    sheet, name = reader.sheet, listed([reader.sheet.names[n] for n in positions])
    if not present.any():
        raise FileError(f"{sheet.origin} has no row with a value for {name}. Fill them in, or name another --label.")
    if len(absent := sheet.row_numbers[reader.rows[~present]]):
        shown = some_of(absent[:9].tolist(), 8)
        warnings.warn(
            f"left out of {sheet.origin}, for having no {name}: {len(absent):,} of its rows ({shown}).", stacklevel=2
        )
    return labels, present, dict(zip(positions, formats, strict=True))


def totals_among(labels: Array) -> list[int]:
    """Return the rows whose label is the sum of those above or below it, if such sums cover the whole table."""
    if labels.dtype.kind != "f" or len(labels) < FEWEST_FOR_TOTALS:
        return []
    values = labels.reshape(len(labels), -1)[:, 0].tolist()
    return _totals_below(values) or [len(values) - 1 - row for row in _totals_below(values[::-1])][::-1]


def _totals_below(values: list[float]) -> list[int]:
    """Return the positions of the sums, if the values are runs that each end with their own."""
    rows, total, largest = [], 0.0, 0.0
    for row, value in enumerate(values):
        if abs(value) > 1.01 * largest and math.isclose(value, total, rel_tol=1e-3):  # A CSV file has them rounded.
            rows.append(row)
            total = largest = 0.0
        else:
            total, largest = total + value, max(largest, abs(value))
    differ = 2 * len({values[row] for row in rows}) > len(rows)  # The classes 1, 2, 3, 1, 2, 3 hold no sums.
    return rows if differ and rows[-1] == len(values) - 1 else []


def _labels_in(reader: Reader, position: int, reading: Reading, alone: bool) -> tuple[Array, Array, Format]:
    """Return one column's labels, which rows have one, and its format. It is `alone` if the label has no others."""
    cells = reader.cells(position)
    if reading.version == 1:  # The first release took each spelling for a class, NA too.
        written = reader.sheet.columns[position].take(reader.rows).to_pylist()
        names = np.array([unicodedata.normalize("NFC", " ".join(text.split())) for text in written], object)
        return names, names != "", Format()
    numbers = Numbers(cells)
    if not alone and not np.isnan((truths := cells.truths())[~cells.gaps]).any():
        values, found = truths, Format()
    elif not alone or _is_numeric(numbers, reading):
        values, found, _ = reader.numbers(position, numbers, _trained_format(reader.sheet.names[position], reading))
        if not is_mostly(cells, ~np.isnan(values)):
            example = reader.example(position, cells, np.isnan(values))
            raise FileError(f"{example}, but this label must be a number in one unit. Correct it, or the --label.")
    else:
        names, present = _class_names(cells, reading)
        return names[cells.codes], present[cells.codes], Format()
    return values[cells.codes], ~np.isnan(values)[cells.codes], found


def _trained_format(name: str, reading: Reading) -> Format:
    """Return how a label's column was written in the training data, where a lone one may have had another name."""
    labels = [column for column in reading.columns if column.role == "label"]
    formats = (column.format for column in labels if len(labels) == 1 or name_key(column.name) == name_key(name))
    return Format.parsed(next(formats, ""))


def _is_numeric(numbers: Numbers, reading: Reading) -> bool:
    """Return whether a label is a number. Classes keep their spelling unless all are bare, unlike `007` or `5 mg`."""
    cells = numbers.cells
    if reading.task in ("regression", "custom", "multilabel"):
        return reading.task != "multilabel"
    if reading.task is None and numbers.readable.sum() > FEW and holds_numbers(numbers):
        return not matches(cells.texts, r"0\d+").any()
    is_bare = numbers.readable & ~matches(cells.texts, r"0\d+|\d{16,}") & (not numbers.units())
    return bool(is_bare.any() and (is_bare | cells.missing | matches(cells.texts, "[-–—.]+")).all())


def _class_names(cells: Cells, reading: Reading) -> tuple[Array, Array]:
    """Return each text as its class is most often spelt, and which texts are classes at all."""
    texts = cells.texts.to_pylist()
    missing = cells.missing & ~np.isin(texts, reading.classes)
    if "+" not in texts and (~missing).sum() > 2:
        missing |= matches(cells.texts, "[-–—.]+") & ~np.isin(texts, reading.classes)
    if reading.task == "multilabel" or (reading.task is None and label_separator(set(texts) - {""}, ";|,")):
        missing &= np.array(texts, object) != ""  # An empty cell says that none of the labels applies.
    counts = Counter[str]()
    for text, count in zip(texts, cells.counts.tolist(), strict=True):
        counts[text] += count
    # Short names such as `Aa` and `AA` may well be two classes, so the user is asked.
    keys = {t: category_key(t) if len(t) > 2 and not t[0].isdigit() else t for t in counts}
    if set(cells.truths()[~missing].tolist()) == {0, 1} or set(cells.keys()) - {""} <= {"m", "male", "f", "female"}:
        keys |= {t: category_key(t)[:1] for t in itertools.compress(texts, ~missing)}  # `No`, `no` and `N` are one.
    spellings = {keys[text]: text for text in sorted(counts, key=lambda text: (counts[text], text))}
    return np.array([spellings[keys[text]] for text in texts], object), ~missing
