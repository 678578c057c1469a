"""Classify images, or the rows of a table, with a trained model."""

import argparse
import itertools
import json
import os
from collections.abc import Iterator
from typing import Any

from minidl.cli import options
from minidl.core.errors import FileError
from minidl.core.spec import Array
from minidl.core.text import printable
from minidl.data.image_files import files_in, is_image
from minidl.training.classifier import Classifier, open_run
from minidl.training.unlabelled import holds_rows, unlabelled

SHOWN = 3  # classes


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    options.add_device(parser)
    add = parser.add_argument
    add("files", nargs="+", metavar="FILE", help="images, folders of them, or CSV or NPZ files")
    add("--json", action="store_true", help="print a JSON object a line, with file, class and probability")


def run(given: argparse.Namespace) -> None:
    classifier = open_run(given.folder, given.model, device=given.device)
    for sample, probabilities in _classified(classifier, given.files):
        likeliest = (-probabilities).argsort(kind="stable")[:SHOWN]
        ranked = [(classifier.classes[n], float(probabilities[n])) for n in likeliest]
        if given.json:
            print(json.dumps(sample | {"class": ranked[0][0], "probability": ranked[0][1]}))
        else:
            best, *others = (f"{name} {probability:.1%}" for name, probability in ranked)
            print(printable(f"{', row '.join(map(str, sample.values()))}: {best} (then {', '.join(others)})"))


def _classified(classifier: Classifier, files: list[str]) -> Iterator[tuple[dict[str, Any], Array]]:
    for tables, paths in itertools.groupby(files, holds_rows):
        if tables:
            for path in paths:
                yield from (({"file": path, "row": n}, row) for n, row in enumerate(classifier.predict(path), 1))
        else:
            images = [image for path in paths for image in _images_at(path)]
            rows = itertools.chain.from_iterable(classifier._predictions(unlabelled(images, classifier._description)))
            yield from zip(({"file": image} for image in images), rows, strict=True)


def _images_at(path: str) -> list[str]:
    if not (images := list(filter(is_image, files_in(path))) if os.path.isdir(path) else [path]):
        raise FileError(f"{path} holds no images. Give image files, or a folder of them.")
    return images
