"""List the devices that were found, and say why any cannot be used."""

import argparse

from minidl.core.device import Device, device, survey


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "A * marks the device that is used when none is named."


def run(arguments: argparse.Namespace) -> None:
    found, default = survey(), device()
    width = max(map(len, found))
    for name, each in found.items():
        description = each.describe() if isinstance(each, Device) else f"unusable: {each}"
        print(f"{'*' if each is default else ' '} {name:<{width}}  {description}")
