"""Predictions for files: every input gets one or a reason, and one that fails does not stop the rest."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minidl.data import image_files
from minidl.data.dataset import Samples
from minidl.data.formats import archives
from minidl.data.images import decoders
from minidl.ir.dtypes import Array
from minidl.support.errors import FileError
from minidl.training.classifier import OVERFLOW, Classifier, are_finite
from minidl.training.preparations import Images
from minidl.training.unlabelled import holds_rows, unlabelled

_Outcome = tuple[Array | None, str]  # This is an Answer's prediction and its remark.


class Answer(NamedTuple):
    file: str
    row: int | None  # This counts from 1 among the samples of a table or an NPZ file.
    prediction: Array | None
    remark: str  # This says why there is no prediction, or why it may not be trusted.
    samples: Samples | None = None  # All the samples of the row's file.

    @property
    def name(self) -> str:
        if self.row is None or self.samples is None:
            return self.file
        return f"{self.file}, {self.samples.name(self.row - 1) if self.samples.records else f'row {self.row}'}"


def files_at(paths: Sequence[str]) -> list[str]:
    """Return the paths, with each folder or zip file replaced by the images below it."""
    files = []
    for path in paths:
        zipped = path.lower().endswith(".zip") and os.path.isfile(path)
        if not (zipped or os.path.isdir(path)):
            files.append(path)
            continue
        found = list(image_files.files_in(archives.unpacked(Path(path)) if zipped else path))
        if not (images := list(filter(image_files.is_image, found))):
            raise FileError(f"{path} holds no images. Give image files, or a folder of them.")
        others = image_files.kinds_of(itertools.filterfalse(image_files.is_image, found))
        image_files.warn_of_passed_over(Path(path), others)
        files += images
    return files


def answers(classifier: Classifier, files: Sequence[str]) -> Iterator[Answer]:
    """Yield an answer for each image, and for each row of any other file, in their order."""
    for are_tables, group in itertools.groupby(files, holds_rows):
        paths = list(group)
        if are_tables:
            for path in paths:
                samples = unlabelled(path, classifier._description)
                for row, (prediction, remark) in enumerate(_outcomes_of_rows(classifier, samples), 1):
                    yield Answer(path, row, prediction, remark, samples)
        else:
            outcomes = _outcomes(classifier, unlabelled(paths, classifier._description))
            yield from (Answer(path, None, *outcome) for path, outcome in zip(paths, outcomes, strict=True))


def _outcomes_of_rows(classifier: Classifier, samples: Samples) -> Iterator[_Outcome]:
    """Yield each row's outcome. A row that the model cannot take is passed over, with the reason."""
    usable, faults = classifier._usable(samples)
    others = _outcomes(classifier, usable)
    for row in range(len(samples)):
        yield (None, faults[row]) if row in faults else next(others)


def _outcomes(classifier: Classifier, samples: Samples) -> Iterator[_Outcome]:
    """Yield each sample's outcome. Files are checked only once one has failed, as that decodes them twice."""
    preparation, done = classifier._preparation, 0
    try:
        for outcome in _predicted(classifier, samples):
            yield outcome
            done += 1
    except FileError:
        if (rest := samples.take(slice(done, None))).files is None or not isinstance(preparation, Images):
            raise
        errors = decoders.errors_of(rest.files.tolist(), preparation.shape[0], preparation.decoding)
        if not any(errors):
            raise
        others = _outcomes(classifier, rest.take(np.array([not error for error in errors])))
        for error in errors:
            yield (None, error) if error else next(others)


def _predicted(classifier: Classifier, samples: Samples) -> Iterator[_Outcome]:
    remarks, refused, rows = None, dict[int, str](), itertools.count()
    for batch in classifier._predictions(samples, refused):
        remarks = remarks or iter(classifier._preparation.remarks(samples))
        for prediction, defined in zip(batch, are_finite(batch), strict=True):
            remark, row = next(remarks), next(rows)
            yield (prediction, remark) if defined else (None, refused.get(row, OVERFLOW))
