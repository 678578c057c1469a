"""Make predictions for images, or for the rows of a table, with a trained model."""

import argparse
import itertools
import json
import os
import warnings
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from minidl.cli import options
from minidl.data import image_files, table
from minidl.data.dataset import Samples
from minidl.data.formats import archives, table_folder, unzipped
from minidl.data.images import masks
from minidl.data.table.rows import Rows
from minidl.ir.dtypes import Array
from minidl.support.errors import ArgumentError, FileError
from minidl.support.text import headed, printable
from minidl.training import run_folder
from minidl.training.classifier import Classifier, open_run
from minidl.training.preparations import Images
from minidl.training.tasks import Task
from minidl.training.unlabelled import holds_rows, unlabelled


class Answer(NamedTuple):
    """What one sample gets."""

    file: str
    row: int | None  # This counts from 1 among the samples of a table or an NPZ file.
    prediction: Array | None
    remark: str  # This says why there is no prediction, or why it may not be trusted.
    samples: Samples | None = None  # These are all the samples of the row's file.

    @property
    def name(self) -> str:
        file = archives.as_named(self.file)
        if self.row is None or self.samples is None:
            return file
        return f"{file}, {self.samples.name(self.row - 1) if self.samples.records else f'row {self.row}'}"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_run(add)
    options.add_device(add)
    add("files", nargs="+", metavar="FILE", help="images, folders or zip files of them, tables, or NPY or NPZ files")
    add("--out", type=Path, metavar="PATH", help="a table to write the predictions to, or a folder for masks")
    add("--json", action="store_true", help="print a JSON object for each sample")


def run(given: argparse.Namespace) -> None:
    classifier = open_run(given.folder, given.model, device=given.device)
    files = _files_at(given.files)
    answers = _answers(classifier, files)
    if classifier.task == "segmentation":
        answers = _as_masks(answers, classifier, _mask_paths(files, given.out) if given.out else {})
    elif given.out:
        table.check_destination(given.out, [*files, *_training_tables(classifier)])
        if len(files) > 1 and any(map(table.is_table, files)):
            raise ArgumentError("--out writes a table back with its predictions, so it takes one table at a time.")
        answers = _written(list(answers), classifier._task, given.out)
    count, remarked, failed = 0, [], []
    for answer in answers:
        if given.json or not given.out:
            print(_line(answer, classifier._task, given.json))
        count += 1
        if answer.prediction is None:
            failed.append(answer)
        elif answer.remark:
            remarked.append(answer._replace(prediction=None))
    if given.out and not given.json:
        made = count - len(failed)
        rows = answer.samples and answer.samples.records
        source = f" for {archives.as_named(rows.sheet.origin)}" if isinstance(rows, Rows) else ""
        print(headed([("saved", f"{given.out}, with {made:,} prediction{'s' * (made != 1)}{source}")]))
    if remarked:
        warnings.warn(
            f"{len(remarked):,} of {count:,} predictions may not be reliable. {_first(remarked)}", stacklevel=1
        )
    if failed:
        raise FileError(f"{len(failed):,} of {count:,} samples got no prediction. {_first(failed)}")


def _files_at(paths: Sequence[str]) -> list[str]:
    """Return the paths, with each folder or zip file replaced by the images below it, or by a zipped table."""
    files = []
    for path in paths:
        content = str(unzipped(Path(path))) if path.lower().endswith(".zip") and os.path.isfile(path) else path
        if not os.path.isdir(content):
            files.append(content)
            continue
        found = list(image_files.files_in(content))
        if not (images := list(filter(image_files.is_image, found))):
            raise FileError(f"{path} holds no images. Give image files, or a folder of them.")
        others = image_files.kinds_of(itertools.filterfalse(image_files.is_image, found))
        image_files.warn_of_passed_over(Path(path), others)
        files += images
    return files


def _training_tables(classifier: Classifier) -> list[str]:
    """Return the table that the run was trained on or, if that lay in a folder of images, the tables there."""
    try:
        source = run_folder.read_settings(classifier.run).data
    except FileError:  # Weights can be used without their run's folder.
        return []
    if source and classifier._description.columns and os.path.isdir(source):
        return [str(path) for paths in table_folder.tables_in(Path(source)).values() for path in paths]
    return [source] if source else []


def _answers(classifier: Classifier, files: Sequence[str]) -> Iterator[Answer]:
    """Yield an answer for each image, and for each row of any other file, in their order."""
    for have_rows, group in itertools.groupby(files, holds_rows):
        paths = list(group)
        if have_rows:
            for path in paths:
                samples = unlabelled(path, classifier._description)
                for row, (prediction, remark) in enumerate(classifier._predictor.each(samples), 1):
                    yield Answer(path, row, prediction, remark, samples)
        else:
            outcomes = classifier._predictor.each(unlabelled(paths, classifier._description))
            yield from (Answer(path, None, *outcome) for path, outcome in zip(paths, outcomes, strict=True))


def _first(answers: Sequence[Answer]) -> str:
    return f"The first is {answers[0].name}: {answers[0].remark.removesuffix('.')}."


def _line(answer: Answer, task: Task, as_json: bool) -> str:
    place: dict[str, Any] = {"file": archives.as_named(answer.file)} | (
        {} if answer.row is None else {"row": answer.row}
    )
    if answer.prediction is None:
        record, words = {"error": answer.remark}, f"no prediction: {answer.remark}"
    else:
        record, words = task.answer(answer.prediction)
        if answer.remark:
            record, words = record | {"remark": answer.remark}, f"{words}; but {answer.remark}"
    return json.dumps(place | record) if as_json else printable(f"{answer.name}: {words}")


def _written(answers: list[Answer], task: Task, out: Path) -> Iterator[Answer]:
    """Write the answers as a table: the user's own, if they came from one, with more columns."""
    source = answers[0].samples.records if answers[0].samples else None
    added: dict[str, Sequence[Any]] = {}
    if source is None:
        added["file"] = [archives.as_named(answer.file) for answer in answers]
        if any(answer.row for answer in answers):
            added["row"] = [answer.row for answer in answers]
    if predictions := [answer.prediction for answer in answers if answer.prediction is not None]:
        for name, column in task.columns(np.stack(predictions)).items():
            values = iter(column)
            added[name] = [None if answer.prediction is None else next(values) for answer in answers]
    if any(answer.remark for answer in answers):
        added["remark"] = [answer.remark or None for answer in answers]
    table.write_predictions(out, added, source)
    return iter(answers)


def _mask_paths(files: Sequence[str], out: Path) -> dict[str, Path]:
    """Return where each image's mask goes. The images' subfolders are kept, and no file is ever replaced."""
    if any(map(holds_rows, files)) or out.suffix.lower() in table.WRITTEN:
        raise ArgumentError("for segmentation, --out is a folder, which gets a mask for each image file.")
    root = os.path.commonpath([os.path.dirname(os.path.abspath(file)) for file in files])
    beneath = {file: out / os.path.relpath(file, root) for file in files}
    stems = Counter(str(path.with_suffix("")).casefold() for path in beneath.values())
    paths = {}
    for file, path in beneath.items():
        shares_its_stem = stems[str(path.with_suffix("")).casefold()] > 1
        paths[file] = path.with_name(f"{path.name if shares_its_stem else path.stem}.png")
        if os.path.lexists(paths[file]):
            raise FileError(f"{paths[file]} is there already, and may be a mask that you drew. Name another folder.")
    return paths


def _as_masks(answers: Iterator[Answer], classifier: Classifier, paths: dict[str, Path]) -> Iterator[Answer]:
    """Yield the answers with a mask of each image's own size as the prediction, and write those that have a path."""
    assert isinstance(classifier._preparation, Images)
    for answer in answers:
        if answer.prediction is not None:
            mask = classifier._preparation.mask(answer.prediction, answer.file if answer.row is None else None)
            answer = answer._replace(prediction=mask)
            if path := paths.get(answer.file):
                path.parent.mkdir(parents=True, exist_ok=True)
                masks.write_mask(path, mask, classifier.classes)
        yield answer
