"""Write a trained model, with its normalisation and its classes, as an ONNX file."""

import argparse

from minidl.cli import options


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    parser.add_argument("path", metavar="OUT.onnx", help="the file to write")
    parser.set_defaults(device="cpu")


def run(given: argparse.Namespace) -> None:
    (classifier := options.opened_run(given)).export(given.path)
    task = classifier._task
    values = "pixels in [0, 1]" if task.eight_bit else "values as in the training data"
    print(f"saved   {given.path}")
    print(f"input   float32 (batch, {', '.join(map(str, task.shape))}), {values}")
    print(f"output  logits (batch, {len(task.classes)}); the metadata's `classes` names them")
