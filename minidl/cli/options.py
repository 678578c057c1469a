"""The flags that say which network runs, where and how."""

import argparse
from contextlib import AbstractContextManager

from minidl import models
from minidl.core.settings import PRECISIONS, PREFERENCES, Settings, settings
from minidl.training import Classifier, open_run

DEFAULT = " (default: %(default)s)"
_DEVICE = "cpu, cuda, cuda:1 or reference (default: the best there is)"


def add_to(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Settings()
    add("--model", choices=models.__all__, default="small_cnn", help="the network" + DEFAULT)
    add("--precision", choices=PRECISIONS, default=usual.precision, help="weights stay in fp32" + DEFAULT)
    add_preference(parser)


def add_preference(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Settings()
    add("--prefer", choices=PREFERENCES, default=usual.prefer, help="how convolutions are chosen" + DEFAULT)
    add_place(parser)


def add_place(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help=_DEVICE)
    add("--workspace-limit", metavar="SIZE", help="the most workspace for one convolution: bytes, or such as 64MiB")


def add_run(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("folder", metavar="RUN", help="a run's folder, for its best weights, or one of its weights files")
    add("--model", help="file.py:Class, if the run trained one: its code is never run unless it is named here")
    add("--device", help=_DEVICE)


def opened_run(given: argparse.Namespace) -> Classifier:
    return open_run(given.folder, given.model, device=given.device)


def add_reading(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--label", metavar="COLUMN", help="a CSV file's column of classes (default: label, class, target, ...)")
    add("--skip-damaged", action="store_true", default=None, help="leave out and count unreadable images")


def printable(name: str) -> str:
    """A name from the user's data, without any character that would break a line or command the terminal."""
    return "".join(character if character.isprintable() else ascii(character)[1:-1] for character in name)


def chosen_settings(given: argparse.Namespace) -> AbstractContextManager[None]:
    return settings(precision=given.precision, prefer=given.prefer, workspace_byte_limit=given.workspace_limit)
