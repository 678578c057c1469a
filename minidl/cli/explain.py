"""Show what a network's compiled step launches, and the memory that it needs."""

import argparse

from minidl.cli import options, step


def add_arguments(parser: argparse.ArgumentParser) -> None:
    step.add_to(parser, required=True)
    options.add_to(parser)
    parser.add_argument("--profile", action="store_true", help="run it, and show each launch's time beside its floor")


def run(arguments: argparse.Namespace) -> None:
    with options.chosen_settings(arguments):
        print(step.explained(arguments, arguments.profile))
