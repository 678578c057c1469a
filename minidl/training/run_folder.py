"""The folder in which a training run keeps its files, and which only one process at a time may use."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

import msgspec

from minidl.core.errors import FileError
from minidl.core.tensor_file import save_file
from minidl.training.recipe import Recipe
from minidl.training.task import Task

VERSION = 1
DEFAULT_PARENT = Path("runs")
SETTINGS, METRICS, REPORT = "settings.json", "metrics.jsonl", "report.html"
BEST, LATEST, CHECKPOINT = "best.safetensors", "weights.safetensors", "checkpoint.safetensors"
_FILES = (SETTINGS, METRICS, REPORT, BEST, LATEST, CHECKPOINT)
_LOCK = ".lock"

T = TypeVar("T")


class Settings(msgspec.Struct, frozen=True):
    """A run's settings.json."""

    data: str | None  # None for the slice, and for data from Python
    recipe: Recipe
    task: Task

    def __post_init__(self) -> None:
        if None in (self.recipe.model, self.recipe.epochs, self.recipe.batch_size, self.recipe.lr):
            raise ValueError("its recipe needs a model, epochs, a batch size and a rate")


def parsed(value: Any, kind: type[T], path: Path) -> T:
    try:
        return msgspec.convert(value, kind)
    except ValueError as error:
        raise FileError(f"{path} is damaged: {error}. Restore it from a copy, or start a new run.") from None


def write_settings(folder: Path, settings: Settings) -> None:
    save_file(folder / SETTINGS, json.dumps({"version": VERSION, **msgspec.to_builtins(settings)}, indent=2).encode())


def read_settings(folder: Path) -> Settings:
    path = folder / SETTINGS
    try:
        settings = json.loads(path.read_bytes())
        newer = settings["version"] > VERSION
    except (OSError, ValueError, LookupError, TypeError, RecursionError) as error:
        raise FileError(f"{path} is missing or damaged ({error}). Restore it from a copy.") from None
    if newer:
        raise FileError(f"{path} has version {settings['version']}, but this minidl reads up to {VERSION}. Upgrade.")
    return parsed(settings, Settings, path)


def recorded_data(settings: Settings, folder: Path) -> str | None:
    if settings.data and os.path.isabs(settings.data) and not os.path.exists(settings.data):
        raise FileError(f"{folder} trained on {settings.data}, which has gone. Name the data where it is now.")
    return settings.data


def holds_run(folder: Path) -> bool:
    return any(os.path.lexists(folder / name) for name in _FILES)


@contextmanager
def claimed(path: Path | None, resume: bool) -> Iterator[Path]:
    """`path`, or else the next of runs/1, runs/2 and so on; to resume, the last. Only then may it hold a run already.

    A new run that ends before it has saved any weights gives the folder up again, so that the command can be repeated.
    """
    import filelock

    try:
        made = not (resume if path is None else path.exists())
        folder = path or (DEFAULT_PARENT / str(_last_number()) if resume else _next_numbered())
        if path is None and resume and not holds_run(folder):
            raise FileError(f"there is no run in {DEFAULT_PARENT}/ to resume. Name the run's folder.")
        folder.mkdir(parents=True, exist_ok=True)
        lock = filelock.FileLock(folder / _LOCK)  # the system lets go of it however the process ends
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
        with suppress(FileExistsError):  # another run has just taken this number
            (path := DEFAULT_PARENT / str(next(names))).mkdir()
            return path
