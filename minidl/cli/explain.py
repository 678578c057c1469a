"""Show what a network's compiled step launches, and the memory that it needs."""

import argparse

from minidl import models
from minidl.cli import options, step
from minidl.core.settings import settings
from minidl.ir.scope import PRECISIONS


def add_arguments(parser: argparse.ArgumentParser) -> None:
    step.add_to(parser, required=True)
    add, default = parser.add_argument, options.DEFAULT
    add("--model", choices=models.NETWORKS, default="small_cnn", help="the network" + default)
    add("--precision", choices=PRECISIONS, default="fp32", help="weights stay in fp32" + default)
    options.add_device_and_limit(add)
    options.add_preference(add)
    add("--profile", action="store_true", help="run it, and show each launch's time beside its floor")


def run(given: argparse.Namespace) -> None:
    with settings(precision=given.precision, prefer=given.prefer, workspace_byte_limit=given.workspace_limit):
        print(step.explained(given, given.profile))
