"""Write a trained model, with its preprocessing and its classes, as an ONNX file."""

import argparse

from minidl.cli import options
from minidl.support.text import headed
from minidl.training import open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser.add_argument)
    parser.add_argument("path", metavar="OUT.onnx", help="the file to write")


def run(given: argparse.Namespace) -> None:
    classifier = open_run(given.folder, given.model, device="cpu")
    classifier.export(given.path)
    taken, given_back = classifier._preparation.explanation(), classifier._task.explanation()
    print(headed([("saved", given.path), ("input", taken), ("output", given_back)]))
