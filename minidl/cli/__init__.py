"""The `minidl` command. Each subcommand is a module with a docstring, `add_arguments(parser)` and `run(arguments)`."""

import argparse
import io
import os
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from typing import NoReturn

from minidl import __version__
from minidl.cli import cache, conv, devices, driver_flags, evaluate, explain, export, predict, train, tune
from minidl.distributed import world
from minidl.support.errors import MinidlError
from minidl.support.text import printable
from minidl.training.checkpointer import Stopped

COMMANDS = {
    "train": train,
    "evaluate": evaluate,
    "predict": predict,
    "export": export,
    "explain": explain,
    "devices": devices,
    "tune": tune,
    "cache": cache,
    **dict.fromkeys(driver_flags.PRECISIONS, conv),
}
EXAMPLE = "Start with `minidl train photos` or `minidl train table.csv --label price`. Each command has a --help."
FAILED, BAD_USAGE = 1, 2
INTERRUPTED, PIPE_CLOSED = 130, 141  # A shell reports SIGINT and SIGPIPE by these.


class _UsageError(Exception):
    pass


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise _UsageError(f"{message}. See `{self.prog} --help`.")


def _parsed(argv: Sequence[str]) -> argparse.Namespace:
    # Without abbreviations, a new flag cannot break a script that shortened an old one.
    parser = _Parser(prog="minidl", description="Train neural networks.", epilog=EXAMPLE, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"minidl {__version__}")
    commands = parser.add_subparsers(title="commands", metavar="COMMAND")
    for name, module in COMMANDS.items():
        precision = driver_flags.PRECISIONS.get(name, "fp32")
        summary = module.__doc__ if precision == "fp32" else f"The same as conv, in {precision}."
        command = commands.add_parser(name, help=summary, description=module.__doc__, allow_abbrev=False)
        module.add_arguments(command)
        command.set_defaults(run=module.run, command=name)
    arguments, left_over = parser.parse_known_args(argv)
    if "command" not in arguments:
        parser.error(f"name a command: {', '.join(COMMANDS)}")
    if not left_over:
        return arguments
    if argv[0] != arguments.command or arguments.command == "cache":
        return parser.parse_args(argv)
    # Only this way of parsing finds a file that comes after a flag, as in `evaluate RUN --json DATA`.
    return commands.choices[arguments.command].parse_intermixed_args(argv[1:])


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command and return its exit status. Whatever a user can cause ends in one line on standard error."""
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A pipe gets each line when it is printed, and a path that the locale cannot spell is no error.
        sys.stdout.reconfigure(line_buffering=True, errors="backslashreplace")
    try:
        arguments = _parsed(sys.argv[1:] if argv is None else argv)
        with warnings.catch_warnings():
            warnings.showwarning = _show_warning
            arguments.run(arguments)
    except _UsageError as error:
        return _fail(BAD_USAGE, str(error))
    except MinidlError as error:
        return _fail(FAILED, str(error))
    except MemoryError:
        return _fail(FAILED, "out of memory. Use a smaller batch, or less data.")
    except Stopped as stopped:
        return _fail(stopped.status, str(stopped))
    except KeyboardInterrupt:
        return _fail(INTERRUPTED, "interrupted.")
    except BrokenPipeError:
        _drop_unwritable_output()
        return _fail(PIPE_CLOSED, "stopped, because the program reading the output has closed it.")
    except OSError as error:
        _drop_unwritable_output()
        return _fail(FAILED, f"stopped by the system: {error}.")
    return 0


def _tell(message: str) -> None:
    print("minidl:", "\n".join(map(printable, message.split("\n"))), file=sys.stderr)


def _show_warning(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
    if world.leads() or category is not UserWarning:  # Every rank reads the same data, and finds the same in it.
        _tell(f"warning: {message}")


def _fail(status: int, message: str) -> int:
    """Print an error, and return the status.

    Of ranks that all fail, the first speaks. One that fails alone ends the others, which may be waiting for it.
    """
    together = world.all_fail()
    with suppress(OSError):
        if not together or world.leads():
            _tell(message)
    if not together:
        world.abort(status)
    return status


def _drop_unwritable_output() -> None:
    """Discard output that cannot be written. Python would report the same failure again as it exits."""
    try:
        print(end="", flush=True)
    except OSError:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
