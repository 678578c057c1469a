"""Write a trained model, with its normalisation and its classes, as an ONNX file."""

import argparse

from minidl.cli import options
from minidl.training import open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("path", metavar="OUT.onnx", help="the file to write")


def run(given: argparse.Namespace) -> None:
    classifier = open_run(given.folder, given.model, device="cpu")
    classifier.export(given.path)
    task = classifier._task
    values = "pixels in [0, 1]" if task.eight_bit else "values as in the training data"
    print(f"saved   {given.path}")
    print(f"input   float32 (batch, {', '.join(map(str, task.shape))}), {values}")
    print(f"output  logits (batch, {len(task.classes)}); the metadata's `classes` names them")
