"""From the labels as a user gives them to a task, and to the numbers that a model is trained on."""

import re
import warnings
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Real
from typing import Any

import numpy as np

from minidl.data.dataset import MOST_CLASSES, Reading, Samples, folded
from minidl.data.images.masks import IGNORED
from minidl.data.lazy import Lazy
from minidl.ir.dtypes import FLOAT32, FLOAT64, INT64, UINT8, Array
from minidl.support.errors import ArgumentError, FileError, MinidlError
from minidl.support.text import listed

# A label with few different whole numbers is taken for classes, and one with more than some for a quantity, unless its
# name or its spread says otherwise.
FEW_CLASSES, SOME_CLASSES = 10, 20
EVENLY = 10  # Numbers are used evenly if none is more than this many times as common as another.
_NAMES_CLASSES = re.compile(r"(^|[\W_])(labels?|class|category|species|digit)([\W_]|id|$)", re.IGNORECASE)


def labelled(
    inputs: Any,
    values: Array | Sequence[str],
    origin: str,
    reading: Reading,
    exact: bool = False,
    name: str | Sequence[str] | None = None,
) -> Samples:
    """Return samples for the task that `reading` names or, failing that, the one that the labels `values` suggest.

    `values` holds a number, a text or a row of numbers for each input. `name` is the name of their column, or of each
    of their columns. Unless texts are `exact`, two that look like one class misspelt are refused.
    """
    array = values if isinstance(values, np.ndarray) else np.array(values, object)
    what = f"the label {name!r} of {origin}" if isinstance(name, str) else f"the label of {origin}"
    if array.shape[:1] != (len(inputs),):
        raise ArgumentError(f"{origin} has {len(inputs):,} samples, but labels of shape {array.shape}. Give one each.")
    if reading.task == "custom" and _is_numeric(array):
        return _as_they_are(inputs, array, origin, name)
    if array.dtype.kind == "f" and not (finite := np.isfinite(array).reshape(len(array), -1).all(1)).all():
        raise ArgumentError(f"{what} is NaN or infinite in row {finite.argmin()}. Fill it in, or remove the row.")
    task = _guessed_task(array, name, what) if reading.task in (None, "custom") else reading.task
    if task == "classification":
        return classified(inputs, _class_names(array, name, what), origin, exact)
    if task == "multilabel":
        present, names = _label_sets(array, name, what)
        return Samples(inputs, present, names, task=task)
    if task == "segmentation":
        masks = _masks(array, inputs, what)
        count = int(masks.max(initial=0, where=masks != IGNORED)) + 1
        return Samples(inputs, masks, tuple(map(str, range(count))), task=task)
    return Samples(inputs, _quantities(array, what), task="regression")


def classified(inputs: Array | Lazy, names: Sequence[str], origin: str, exact: bool = False) -> Samples:
    """Return samples from each one's class name. Unless names are `exact`, two spellings of one are refused."""
    distinct = sorted(
        set(names), key=lambda name: (0, int(name), name) if re.fullmatch(r"-?\d{1,18}", name) else (1, 0, name)
    )
    if len(distinct) > MOST_CLASSES:
        raise FileError(f"{origin} has {len(distinct):,} classes, but the limit is {MOST_CLASSES:,}. Check its labels.")
    spellings: dict[str, str] = {}
    for name in () if exact else distinct:
        if (other := spellings.setdefault(folded(name), name)) != name:
            raise FileError(f"{origin} has both {other!r} and {name!r} as labels. Spell one class in one way.")
    numbers = {name: number for number, name in enumerate(distinct)}
    return Samples(inputs, np.fromiter(map(numbers.__getitem__, names), INT64, len(names)), tuple(distinct))


def _as_they_are(inputs: Any, array: Array, origin: str, name: str | Sequence[str] | None) -> Samples:
    """Return samples for a user's own loss. They have a task, with its scores, if that leaves the labels unchanged."""
    labels = array.astype(FLOAT32 if array.dtype.kind in "bf" else INT64)
    with suppress(MinidlError):  # These say that the labels suit no task.
        guess = labelled(inputs, array, origin, Reading(), name=name)
        if np.array_equal(guess.labels, labels):
            return replace(guess, labels=labels)
    return Samples(inputs, labels, task="custom")


def relabelled(samples: Samples, task: str, classes: tuple[str, ...], origin: str) -> Samples:
    """Return the samples with their labels numbered by a model's `classes`, which must have all that occur here."""
    if task == "custom" and not (classes and samples.task == "classification"):
        return samples
    if task not in (samples.task, "custom"):
        raise ArgumentError(f"the task is {task}, but {origin} has labels for {samples.task}. Name the task.")
    if samples.class_names == classes:
        return samples
    if samples.task == "segmentation":  # A mask holds positions, and may lack the last few classes.
        if len(samples.class_names) > len(classes):
            raise FileError(f"{origin} has the classes {listed(samples.class_names)}, which are too many.")
        return replace(samples, class_names=classes)
    numbers = {folded(name): number for number, name in enumerate(classes)} | {n: i for i, n in enumerate(classes)}
    table = np.array([numbers.get(name, numbers.get(folded(name), -1)) for name in samples.class_names], INT64)
    occurring = np.flatnonzero(samples.labels.any(0)) if samples.task == "multilabel" else np.unique(samples.labels)
    if unknown := [samples.class_names[number] for number in occurring if table[number] < 0]:
        codes = unknown[0].isdecimal() and not any(name.isdecimal() for name in classes)
        advice = (
            "Replace the codes with the names that they stand for"
            if codes
            else "Correct its name, or remove those samples"
        )
        raise FileError(
            f"{origin} has samples of the class {unknown[0]!r}, but the training data has only "
            f"{listed(classes)}. {advice}."
        )
    if samples.task == "classification":
        return replace(samples, labels=table[samples.labels], class_names=classes)
    labels = np.zeros((len(samples), len(classes)), samples.labels.dtype)
    labels[:, table[occurring]] = samples.labels[:, occurring]
    return replace(samples, labels=labels, class_names=classes)


def unboxed(array: Array) -> Array:
    """Return an array of Python's numbers, as a data frame of mixed columns gives, in one of NumPy's types."""
    if array.dtype == object and all(isinstance(each, Real) for each in array.flat):
        return np.array(array.tolist())
    return array


def _is_numeric(array: Array) -> bool:
    return array.dtype.kind in "buif"


def _is_whole(array: Array) -> bool:
    return array.dtype.kind != "f" or bool(((np.abs(array) < 2**53) & (array == np.floor(array))).all())


def _is_binary(array: Array) -> bool:
    return _is_numeric(array) and bool(((array == 0) | (array == 1)).all())


def _texts(array: Array) -> list[str]:
    return [
        value.decode(errors="surrogateescape") if isinstance(value, bytes) else str(value) for value in array.tolist()
    ]


def _guessed_task(array: Array, name: str | Sequence[str] | None, what: str) -> str:
    """Return the task that labels suggest by their shape and values, or raise if they suit two."""
    array = unboxed(array)
    if array.ndim > 2:
        return "segmentation"
    if array.ndim == 2 and array.shape[1] > 1:
        if not _is_binary(array):
            return "regression"
        return "classification" if (array.sum(1) == 1).all() else "multilabel"
    column = array.reshape(-1)
    if _is_numeric(column):
        return _task_of_numbers(column, name if isinstance(name, str) else None, what)
    texts = set(_texts(column))
    if label_separator(texts, ";|,"):
        return "multilabel"
    if label_separator(texts, " "):
        raise FileError(
            f"{what} may be one class or several labels, as in {listed(sorted(texts, key=len)[-2:])}. "
            "Choose with --task classification or --task multilabel."
        )
    if len(texts) > max(len(column) / 2, SOME_CLASSES) and isinstance(name, str):
        raise FileError(
            f"{what} has {len(texts):,} different texts in {len(column):,} rows, such as {listed(sorted(texts)[:3])}, "
            "and so seems to name rows rather than classes. Choose another --label, or --task classification."
        )
    return "classification"


def _task_of_numbers(column: Array, name: str | None, what: str) -> str:
    """Return whether a column of numbers is for a classification or a regression, or raise if it could be either."""
    distinct, counts = np.unique(column, return_counts=True)
    if len(distinct) <= 2:
        return "classification"
    if not _is_whole(column) or len(distinct) > max(len(column) / 2, 5):
        return "regression"
    consecutive = distinct[0] in (0, 1) and distinct[-1] - distinct[0] < len(distinct)
    evenly_used = counts.min() > 1 and counts.max() <= EVENLY * counts.min()
    like_classes = consecutive or evenly_used
    meant_as_classes = column.dtype.kind != "f" if name is None else bool(_NAMES_CLASSES.search(name))
    if len(distinct) <= FEW_CLASSES or (meant_as_classes and (like_classes or len(distinct) <= SOME_CLASSES)):
        return "classification"
    if len(distinct) <= SOME_CLASSES and consecutive and evenly_used:
        return "classification"
    if meant_as_classes or len(distinct) <= SOME_CLASSES or (consecutive and evenly_used):
        raise FileError(
            f"{what} has {len(distinct):,} different whole numbers from {distinct[0]:g} to {distinct[-1]:g}, which may "
            "be classes or a quantity. Choose with --task classification or --task regression."
        )
    return "regression"


def label_separator(texts: set[str], candidates: str) -> str | None:
    """Return the mark that joins several labels in these texts, if their parts combine as labels do."""
    for mark in candidates:
        sets = {frozenset(_parts(text, mark)) for text in texts}
        uses = Counter(part for parts in sets for part in parts)
        shared = {part for part, count in uses.items() if count > 1}
        # Commas and spaces also stand in ordinary names, so they need more combinations than there are parts.
        alone = any(frozenset([part]) in sets for part in shared)
        if shared and (mark in ";|" or (alone and len(sets) > len(uses))):
            return mark
    return None


def _parts(text: str, mark: str) -> list[str]:
    return [part for piece in text.split(mark) if (part := piece.strip(" []'\""))]


def _class_names(array: Array, name: str | Sequence[str] | None, what: str) -> list[str]:
    """Return each sample's class as a text, from texts, numbers or one-hot rows."""
    if array.ndim == 2 and array.shape[1] > 1 and _is_binary(array) and (array.sum(1) == 1).all():
        array = array.argmax(1) if name is None else np.array(name, object)[array.argmax(1)]
    if array.size != len(array):
        raise ArgumentError(f"classes need one label each, but {what} has shape {array.shape}. Try another task.")
    column = array.reshape(-1)
    return _texts(column.astype(INT64) if column.dtype.kind == "f" and _is_whole(column) else column)


def _label_sets(array: Array, name: str | Sequence[str] | None, what: str) -> tuple[Array, tuple[str, ...]]:
    """Return a matrix with a 1 for each label that a sample has, and the labels' names."""
    if array.ndim == 2 and _is_binary(array):
        names = map(str, range(array.shape[1])) if name is None or isinstance(name, str) else name
        return array.astype(UINT8), tuple(names)
    if array.ndim != 1 or _is_numeric(array):
        raise ArgumentError(f"several labels are texts such as 'a;b', or columns of 0 and 1, but {what} is neither.")
    texts, rows = np.unique(_texts(array), return_inverse=True)
    mark = next((mark for mark in ";|," if any(mark in text for text in texts)), " ")
    sets = [_parts(text, mark) for text in texts.tolist()]
    spellings: dict[str, str] = {}
    for part in sorted({part for parts in sets for part in parts}):
        if (first := spellings.setdefault(part.casefold(), part)) != part:
            warnings.warn(f"{what} has both {first!r} and {part!r}, which are taken for one label.", stacklevel=2)
    if len(spellings) > MOST_CLASSES or len(spellings) * len(array) > 2**32:
        raise FileError(f"{what} has {len(spellings):,} different labels, which is too many. Check the label.")
    numbers = {key: number for number, key in enumerate(spellings)}
    present = np.zeros((len(sets), len(numbers)), UINT8)
    for row, parts in zip(present, sets, strict=True):
        row[[numbers[part.casefold()] for part in parts]] = 1
    return present[rows], tuple(spellings.values())


def _masks(array: Array, inputs: Any, what: str) -> Array:
    """Return the labels as uint8 (samples, height, width), having checked that they are masks of the inputs."""
    masks = array[:, 0] if array.ndim == 4 and array.shape[1] == 1 else array
    fits = masks.ndim == 3 and masks.shape[1:] == inputs.shape[2:] and _is_numeric(masks) and _is_whole(masks)
    if not fits or masks.min() < 0 or masks.max() > IGNORED:
        raise ArgumentError(
            f"{what} is {array.dtype} of shape {array.shape}. Segmentation needs a mask of each image's size, with "
            "classes from 0 to 254: in a folder, as images/ and masks/. For any other target, give fit a loss."
        )
    if set(np.unique(masks).tolist()) == {0, IGNORED}:  # A black-and-white mask has no pixels to ignore.
        masks = masks > 0
    return masks.astype(UINT8)


def _quantities(array: Array, what: str) -> Array:
    try:
        numbers = array.astype(FLOAT64)
    except (ValueError, TypeError) as error:
        raise FileError(f"a regression needs numbers, but {what} has others ({error}). Correct them.") from None
    if numbers.ndim > 2 or not (np.abs(numbers) <= np.finfo(FLOAT32).max).all():
        raise ArgumentError(f"a regression needs one finite number or one row of them a sample. Check {what}.")
    return numbers.astype(FLOAT32)
