"""Predictions for files: every input gets one or a reason, and one that fails does not stop the rest."""

import itertools
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from minidl.core.errors import FileError
from minidl.core.spec import Array
from minidl.data import image_files
from minidl.data.dataset import Samples
from minidl.training.classifier import Classifier
from minidl.training.preparations import Images
from minidl.training.unlabelled import holds_rows, unlabelled

OVERFLOW = "the model overflows on it. Check that its values are on the scale of the training data"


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
    """Return the paths, with each folder replaced by the images below it."""
    files = []
    for path in paths:
        if not os.path.isdir(path):
            files.append(path)
            continue
        found = list(image_files.files_in(path))
        if not (images := list(filter(image_files.is_image, found))):
            raise FileError(f"{path} holds no images. Give image files, or a folder of them.")
        others = image_files.kinds_of(itertools.filterfalse(image_files.is_image, found))
        image_files.warn_of_passed_over(Path(path), others)
        files += images
    return files


def answers(classifier: Classifier, files: Sequence[str]) -> Iterator[Answer]:
    """Yield an answer for each image, and for each row of any other file, in their order."""
    for are_tables, paths in itertools.groupby(files, holds_rows):
        if are_tables:
            for path in paths:
                samples = unlabelled(path, classifier._description)
                for row, (prediction, remark) in enumerate(_predicted(classifier, samples), 1):
                    yield Answer(path, row, prediction, remark, samples)
        else:
            yield from _for_images(classifier, list(paths))


def _predicted(classifier: Classifier, samples: Samples) -> Iterator[tuple[Array | None, str]]:
    remarks = None
    for batch in classifier._predictions(samples):
        remarks = remarks or iter(classifier._preparation.remarks(samples))
        finite = np.asarray(np.isfinite(batch.reshape(len(batch), -1)).all(1))
        for prediction, defined in zip(batch, finite, strict=True):
            remark = next(remarks)
            yield (prediction, remark) if defined else (None, OVERFLOW)


def _for_images(classifier: Classifier, paths: list[str]) -> Iterator[Answer]:
    """Files are checked one by one only once one has failed, as that decodes each of them twice."""
    preparation, done = classifier._preparation, 0
    try:
        for path, answer in zip(paths, _predicted(classifier, unlabelled(paths, classifier._description)), strict=True):
            yield Answer(path, None, *answer)
            done += 1
    except FileError:
        assert isinstance(preparation, Images)
        errors = image_files.errors_of(rest := paths[done:], preparation.shape[0], preparation.decoding)
        if not any(errors):
            raise
        readable = [path for path, error in zip(rest, errors, strict=True) if not error]
        others = _for_images(classifier, readable)
        for path, error in zip(rest, errors, strict=True):
            yield Answer(path, None, None, error) if error else next(others)
