"""The folder in which a training run keeps its files, and which only one process at a time may use."""

import itertools
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec
import numpy as np

from minidl.core import tensor_file
from minidl.core.tensor_file import TensorFile, save_file
from minidl.data.formats import fashion_mnist
from minidl.data.identity import Seen
from minidl.support.errors import FileError
from minidl.training.description import Description, Settings
from minidl.training.progress import Progress
from minidl.training.version_1 import OldDescription, OldProgress, OldSettings

VERSION = 2
DEFAULT_PARENT = Path("runs")
SETTINGS, METRICS, REPORT = "settings.json", "metrics.jsonl", "report.html"
BEST, LATEST, CHECKPOINT = "best.safetensors", "weights.safetensors", "checkpoint.safetensors"
SEEN = "seen.safetensors"
_FILES = (SETTINGS, METRICS, REPORT, BEST, LATEST, CHECKPOINT, SEEN)
_LOCK = ".lock"

T = TypeVar("T")


def _parsed(value: Any, version: Any, kind: type[T], old_kind: Any, path: Path) -> T:
    """Return a record from a file's JSON, checked. One of version 1 is read as `old_kind`, and migrated."""
    try:
        if msgspec.convert(version, int) > VERSION:
            raise FileError(f"{path} has version {version}, but this minidl reads up to {VERSION}. Upgrade.")
        record: T = msgspec.convert(value, old_kind).migrated() if version == 1 else msgspec.convert(value, kind)
    except ValueError as error:
        raise FileError(f"{path} is damaged: {error}. Restore it from a copy, or start a new run.") from None
    return record


def write_settings(folder: Path, settings: Settings) -> None:
    save_file(folder / SETTINGS, json.dumps({"version": VERSION, **msgspec.to_builtins(settings)}, indent=2).encode())


def read_settings(folder: Path) -> Settings:
    path = folder / SETTINGS
    try:
        settings = json.loads(path.read_bytes())
        version = settings["version"]
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None
    return _parsed(settings, version, Settings, OldSettings, path)


def header(**parts: Description | Progress) -> dict[str, Any]:
    """Return the metadata for one of a run's safetensors files."""
    return {"run_version": VERSION, **msgspec.to_builtins(parts)}


def read_weights(path: Path) -> TensorFile:
    """Return a run's weights or checkpoint. A run saves no NaN, so a file that has one was damaged afterwards."""
    content = tensor_file.read(path)
    for name, array in content.arrays.items():
        if np.isnan(array).any():
            raise FileError(f"{path} is damaged: {name} holds NaN. Restore it from a copy, or start a new run.")
    return content


def description_in(header: Mapping[str, Any], path: Path) -> Description:
    version = header.get("run_version", 1)
    if (stored := header.get("task" if version == 1 else "description")) is None and version in (1, VERSION):
        raise FileError(f"{path} does not describe its task. Give a run's folder, or its best or latest weights.")
    return _parsed(stored, version, Description, OldDescription, path)


def progress_in(header: Mapping[str, Any], path: Path) -> Progress:
    return _parsed(header.get("progress"), header.get("run_version", 1), Progress, OldProgress, path)


def write_seen(folder: Path, seen: Seen) -> None:
    tensor_file.write(folder / SEEN, TensorFile(seen.arrays(), header()))


def read_seen(folder: Path) -> Seen | None:
    """Return what the run was trained on. A run of version 1 has no record of it."""
    if not (path := folder / SEEN).exists():
        return None
    try:
        return Seen.from_arrays(tensor_file.read(path).arrays)
    except (TypeError, ValueError):
        raise FileError(f"{path} is damaged. Restore it from a copy, or delete it.") from None


def recorded_data(settings: Settings, folder: Path) -> str | None:
    """Return the data that a run began with, or raise if that cannot be found again. None is the slice."""
    if settings.data is None and settings.description.task.classes != fashion_mnist.CLASSES:
        raise FileError(f"{folder} was trained on data that came from Python. Give that data again.")
    if settings.data and os.path.isabs(settings.data) and not os.path.exists(settings.data):
        raise FileError(f"{folder} trained on {settings.data}, which has gone. Name the data where it is now.")
    return settings.data


def holds_run(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _FILES)


@contextmanager
def claimed(path: Path | None, resume: bool) -> Iterator[Path]:
    """Lock and yield a run's folder: `path`, or else the next of runs/1, runs/2 and so on; to resume, the last.

    Only to resume may it hold a run already. A new run that ends before it has saved any weights gives the folder up
    again, so that the command can be repeated.
    """
    import filelock

    try:
        made = not (resume if path is None else path.exists())
        folder = path or (DEFAULT_PARENT / str(_last_number()) if resume else _next_numbered())
        if path is None and resume and not holds_run(folder):
            raise FileError(f"there is no run in {DEFAULT_PARENT}/ to resume. Name the run's folder.")
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _LOCK)  # The system lets go of it however the process ends.
        lock.acquire(timeout=0)
    except filelock.Timeout:
        raise FileError(f"{folder} already holds a run, which is still going. Stop it, or name another.") from None
    except OSError as error:
        raise FileError(
            f"cannot keep a run in {path or DEFAULT_PARENT}: {error.strerror}. Name a folder that you can write to."
        ) from None
    new = not holds_run(folder)
    try:
        if not (new or resume):
            raise FileError(
                f"{folder} already holds a run, which is never overwritten. Go on with --resume, name another "
                "folder, or delete it."
            )
        for left_by_a_kill in () if new else folder.glob(f".{'[0-9a-f]' * 16}.partial"):
            left_by_a_kill.unlink()
        yield folder
    finally:
        with suppress(OSError):
            if new and not any((folder / name).exists() for name in (BEST, CHECKPOINT)):
                for name in _FILES:
                    (folder / name).unlink(missing_ok=True)
                if os.name == "nt":  # Windows deletes no lock that is held, whether by this run or by the next.
                    lock.release()
                (folder / _LOCK).unlink(missing_ok=True)
                if made:
                    folder.rmdir()
        lock.release()


def _last_number() -> int:
    return max((int(path.name) for path in DEFAULT_PARENT.glob("*") if path.name.isdecimal()), default=0)


def _next_numbered() -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    names = itertools.count(_last_number() + 1)
    while True:
        with suppress(FileExistsError):  # Another run has just taken this number.
            (path := DEFAULT_PARENT / str(next(names))).mkdir()
            return path
