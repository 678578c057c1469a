"""The flags that several commands share. `add` is the `add_argument` of a parser, or of one of its groups."""

from collections.abc import Callable

from minidl.ir.scope import PREFERENCES, Settings

DEFAULT = " (default: %(default)s)"

Add = Callable[..., object]


def add_device(add: Add) -> None:
    add("--device", help="cpu, cuda, cuda:1, hip or reference (default: the best there is)")


def add_device_and_limit(add: Add) -> None:
    add_device(add)
    limit = "the most workspace for one convolution or matrix product: bytes, or such as 64MiB"
    add("--workspace-limit", metavar="SIZE", help=limit)


def add_preference(add: Add) -> None:
    add("--prefer", choices=PREFERENCES, default=Settings().prefer, help="how convolutions are chosen" + DEFAULT)


def add_run(add: Add) -> None:
    add("folder", metavar="RUN", help="a run's folder, for the weights that it kept, or one of its weights files")
    add("--model", help="file.py:Class, if the run trained one: its code is never run unless it is named here")


def add_reading(add: Add) -> None:
    add("--label", metavar="COLUMN", help="a table's column to be predicted (default: label, class, target, ...)")
    add("--skip-damaged", action="store_true", default=None, help="leave out and count unreadable images")
