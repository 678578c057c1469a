"""Measure a trained model's accuracy on labelled data, class by class."""

import argparse
import json

from minidl.cli import options
from minidl.core.text import table
from minidl.training import open_run


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_run(parser)
    options.add_device(parser)
    add = parser.add_argument
    add("data", nargs="?", metavar="DATA", help="as for train; only any held-out part counts (default: the run's own)")
    options.add_reading(parser)
    add("--json", action="store_true", help="print one JSON object")


def run(given: argparse.Namespace) -> None:
    classifier = open_run(given.folder, given.model, device=given.device)
    result = classifier.evaluate(given.data, label=given.label, skip_damaged=bool(given.skip_damaged))
    counts = result.by_class()
    if given.json:
        classes = {name: {"right": right, "samples": count} for name, (right, count) in counts.items()}
        print(json.dumps({"accuracy": result.accuracy, "samples": len(result.labels), "classes": classes}))
        return
    rows = [
        [options.printable(name), f"{right:,}", f"{count:,}", f"{right / count:.2%}" if count else "-"]
        for name, (right, count) in counts.items()
    ]
    print(table([["class", "right", "samples", "accuracy"], *rows]))
    print(f"\naccuracy {result.accuracy:.2%} on {len(result.labels):,} samples: {result.origin}")
