"""List, export, import or clear what autotune has measured."""

import argparse
import shutil
from contextlib import suppress
from pathlib import Path

from minidl.core.tensor_file import save_file
from minidl.support.files import cache_folder
from minidl.support.sizes import format_bytes
from minidl.support.text import printable, table
from minidl.tuning import database
from minidl.tuning.records import Record

KERNEL_FOLDERS = ("cpu", "cuda", "hip", "proofs")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    actions = parser.add_subparsers(title="actions", required=True)
    parsers = {}
    for name, action in {"list": _list, "export": _export, "import": _import, "clear": _clear}.items():
        parsers[name] = actions.add_parser(name, help=action.__doc__, description=action.__doc__, allow_abbrev=False)
        parsers[name].set_defaults(action=action)
    parsers["export"].add_argument("file", nargs="?", type=Path, metavar="FILE", help="(default: standard output)")
    parsers["import"].add_argument("file", type=Path, metavar="FILE")
    parsers["clear"].add_argument("--kernels", action="store_true", help="delete the compiled kernels too")


def run(arguments: argparse.Namespace) -> None:
    arguments.action(arguments)


def _stored() -> list[Record]:
    users = database.users_database()
    return users.records() if users.path.exists() else []


def _list(arguments: argparse.Namespace) -> None:
    """Show each problem with its fastest algorithm."""
    records, by_context = _stored(), dict[str, list[list[str]]]()
    for record in records:
        best = min((trial for trial in record.candidates if trial.proven), key=lambda t: t.seconds, default=None)
        winner = [f"{1e3 * best.seconds:.4f}", format_bytes(best.workspace_bytes), best.algorithm] if best else [""] * 3
        context = f"{record.hardware}; {record.libraries}; {record.precision}"
        by_context.setdefault(context, []).append(
            list(map(printable, [record.problem, str(len(record.candidates)), *winner]))
        )
    for context, rows in by_context.items():
        print(printable(context), table([["problem", "candidates", "ms", "workspace", "fastest"], *rows]), "", sep="\n")
    print(f"{len(records)} records in {database.users_database().path}")


def _export(arguments: argparse.Namespace) -> None:
    """Write every record as JSON."""
    records = _stored()
    if arguments.file is None:
        print(database.to_json(records).decode(), end="")
    else:
        save_file(arguments.file, database.to_json(records))
        print(f"exported {len(records)} records to {arguments.file}")


def _import(arguments: argparse.Namespace) -> None:
    """Merge in the records of an exported file: all of them or, if any is malformed, none."""
    records = database.from_json(arguments.file)
    database.users_database().add(records)
    print(f"imported {len(records)} records from {arguments.file}")


def _clear(arguments: argparse.Namespace) -> None:
    """Delete the tuning database."""
    path = database.users_database().path
    for file in (path, path.with_suffix(".damaged")):
        file.unlink(missing_ok=True)
    for name in KERNEL_FOLDERS if arguments.kernels else ():
        with suppress(FileNotFoundError):
            shutil.rmtree(cache_folder() / name)
    print(f"cleared {path}" + " and the compiled kernels" * arguments.kernels)
