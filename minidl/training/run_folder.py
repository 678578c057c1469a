"""The folder in which a training run leaves its metrics and weights."""

import itertools
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from minidl.core.errors import FileError
from minidl.core.files import write_atomically
from minidl.layers import Layer
from minidl.training.saving import save
from minidl.training.trainer import Metrics

DEFAULT_PARENT = Path("runs")


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path
        self.metrics = path / "metrics.jsonl"
        self.weights = path / "weights.safetensors"
        self._lines: list[str] = []

    def record(self, metrics: Metrics, model: Layer) -> None:
        """Keep a finished epoch. Both files are replaced whole, so neither is ever left half written."""
        save(model, self.weights)
        self._lines.append(json.dumps(metrics._asdict(), allow_nan=False) + "\n")
        try:
            write_atomically(self.metrics, "".join(self._lines).encode())
        except OSError as error:
            raise FileError(f"cannot write {self.metrics}: {error.strerror}. Check that its disk has room.") from None


@contextmanager
def new_run(path: Path | None) -> Iterator[RunFolder]:
    """Claim a folder that holds no run: `path`, or else the next of runs/1, runs/2 and so on.

    A run that ends before it has recorded anything gives the folder up again, so that the command can be repeated.
    """
    try:
        run = RunFolder(_next_numbered() if path is None else path)
        made = path is None or not run.path.exists()
        run.path.mkdir(parents=True, exist_ok=True)
        if not _claim(run):
            raise FileError(f"{run.path} already holds a run, which is never overwritten. Name another, or delete it.")
    except OSError as error:
        raise FileError(
            f"cannot keep a run in {path or DEFAULT_PARENT}: {error.strerror}. Name a folder that you can write to."
        ) from None
    try:
        yield run
    finally:
        with suppress(OSError):
            if not run.weights.exists():
                run.metrics.unlink()
                if made:
                    run.path.rmdir()


def _claim(run: RunFolder) -> bool:
    """Making the metrics file is the claim, so that of two runs started at once only one gets the folder."""
    if os.path.lexists(run.weights):
        return False
    try:
        run.metrics.touch(exist_ok=False)
    except FileExistsError:
        return False
    return True


def _next_numbered() -> Path:
    DEFAULT_PARENT.mkdir(exist_ok=True)
    numbers = [int(path.name) for path in DEFAULT_PARENT.iterdir() if path.name.isdecimal()]
    names = itertools.count(max(numbers, default=0) + 1)
    while True:
        with suppress(FileExistsError):  # another run has just taken this number
            (path := DEFAULT_PARENT / str(next(names))).mkdir()
            return path
