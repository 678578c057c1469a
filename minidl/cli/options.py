"""The flags that say which network runs, where and how."""

import argparse
from contextlib import AbstractContextManager

from minidl import models
from minidl.core.settings import PRECISIONS, PREFERENCES, Settings, settings

DEFAULT = " (default: %(default)s)"


def add_to(parser: argparse.ArgumentParser) -> None:
    add, usual = parser.add_argument, Settings()
    add("--model", choices=list(models.BY_NAME), default="small_cnn", help="the network" + DEFAULT)
    add("--precision", choices=PRECISIONS, default=usual.precision, help="weights stay in fp32" + DEFAULT)
    add("--prefer", choices=PREFERENCES, default=usual.prefer, help="how convolutions are chosen" + DEFAULT)
    add_place(parser)


def add_place(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--device", help="cpu, cuda, cuda:1 or reference (default: the best there is)")
    add("--workspace-limit", metavar="SIZE", help="the most workspace for one convolution: bytes, or such as 64MiB")


def chosen_settings(given: argparse.Namespace) -> AbstractContextManager[Settings]:
    return settings(precision=given.precision, prefer=given.prefer, workspace_byte_limit=given.workspace_limit)
