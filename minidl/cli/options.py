"""The flags that several commands share."""

import argparse

from minidl.ir.scope import PREFERENCES, Settings

DEFAULT = " (default: %(default)s)"


def add_preference(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Settings()
    add("--prefer", choices=PREFERENCES, default=usual.prefer, help="how convolutions are chosen" + DEFAULT)
    add_place(parser)


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="cpu, cuda, cuda:1, hip or reference (default: the best there is)")


def add_place(parser: argparse.ArgumentParser) -> None:
    add_device(parser)
    limit = "the most workspace for one convolution or matrix product: bytes, or such as 64MiB"
    parser.add_argument("--workspace-limit", metavar="SIZE", help=limit)


def add_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="RUN", help="a run's folder, for its best weights, or one of its weights files")
    add("--model", help="file.py:Class, if the run trained one: its code is never run unless it is named here")


def add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--label", metavar="COLUMN", help="a table's column to be predicted (default: label, class, target, ...)")
    add("--skip-damaged", action="store_true", default=None, help="leave out and count unreadable images")
