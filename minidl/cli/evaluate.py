"""Measure a trained model's score on labelled samples that it was not trained on."""

import argparse
import json

from minidl.cli import options
from minidl.support.text import headed, printable, table
from minidl.training import open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    options.add_run(add)
    options.add_device(add)
    add("data", nargs="?", metavar="DATA", help="as for train; only any held-out part counts (default: the run's own)")
    options.add_reading(add)
    add("--json", action="store_true", help="print one JSON object")


def run(given: argparse.Namespace) -> None:
    classifier = open_run(given.folder, given.model, device=given.device)
    result = classifier.evaluate(given.data, label=given.label, skip_damaged=bool(given.skip_damaged))
    if given.json:
        print(json.dumps(result._record()))
        return
    if counts := result._class_counts():
        counted = "pixels" if classifier.task == "segmentation" else "samples"
        heading = ["class", "right", counted, "recall", "precision"]
        rows = [
            [printable(name), f"{right:,}", f"{count:,}", _share(right, count), _share(right, predicted)]
            for name, right, predicted, count in counts
        ]
        print(table([heading, *rows]), end="\n\n")
    print(headed([line for line in result._lines() if line[0] != "recall"]))


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.2%}" if whole else "-"
