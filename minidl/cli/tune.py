"""Search ahead of time for the fastest convolutions and products of a network, or of a file of `minidl conv` lines."""

import argparse
from contextlib import suppress
from pathlib import Path

from minidl import models
from minidl.cli import driver_flags, options, step
from minidl.core.device import device as find_device
from minidl.core.settings import current_scope, settings
from minidl.devices.base import SolverDevice
from minidl.ir.scope import PRECISIONS
from minidl.support.errors import ArgumentError, UnavailableError
from minidl.tuning import database
from minidl.tuning.search import Budget


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("file", nargs="?", type=Path, metavar="FILE", help="lines such as `convfp16 -n 32 -c 64 ...`, or MIOpen's log")
    add("--model", choices=models.NETWORKS, help="a network to tune instead, with --input")
    step.add_to(parser, required=False)
    add("--precision", choices=PRECISIONS, help="the network's (default: fp32); a line names its own")
    options.add_device_and_limit(add)


def run(arguments: argparse.Namespace) -> None:
    of_model = arguments.model or arguments.input or arguments.inference or arguments.precision
    if of_model if arguments.file else not (arguments.model and arguments.input):
        raise ArgumentError("tune takes either a FILE alone, or --model with --input, such as --input 256x3x224x224.")
    lines, others = driver_flags.read_lines(arguments.file) if arguments.file else ([], 0)
    device, users = find_device(arguments.device), database.users_database()
    assert isinstance(device, SolverDevice)
    with settings(prefer="autotune", precision=arguments.precision, workspace_byte_limit=arguments.workspace_limit):
        users.add([])  # This fails at once if the results could not be kept.
        budget = device.selector.budget = Budget(bounded=False)
        print(f"device  {device} ({device.describe()})")
        if others:
            print(f"passed over {others} lines that hold no convolution")
        if arguments.model:
            step.explained(arguments)
        for precision, problems in lines:
            for direction, problem in problems:
                harmless = [UnavailableError] if direction == "fused_forward" else []  # A model can do without that.
                with settings(precision=precision), suppress(*harmless):
                    print(device.choose(problem, current_scope()))
    print(f"searched {budget.searches} problems in {budget.spent:.1f} s; the results are in {users.path}")
