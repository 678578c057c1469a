"""CIFAR-10's binary batches: records of a label byte and 3 × 32 × 32 pixels."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np

from minidl.data.dataset import LARGEST_BYTES, Found, Samples
from minidl.ir.dtypes import INT64, UINT8
from minidl.support.errors import FileError
from minidl.support.sizes import format_bytes

CLASSES = ("airplane", "automobile", "bird", "cat", "deer", "dog", "frog", "horse", "ship", "truck")
RECORD_BYTES = 1 + 3 * 32 * 32


def read_folder(folder: Path) -> Found | None:
    """Return the samples in a folder of CIFAR-10's batches, or None if it has none."""
    if (folder / "data_batch_1").is_file():
        raise FileError(f"{folder} is CIFAR-10's Python version, whose pickles could run code. Use its binary version.")
    training, held_out = sorted(folder.glob("data_batch_*.bin")), list(folder.glob("test_batch.bin"))
    return Found(_read(training), _read(held_out) if held_out else None, str(folder)) if training else None


def _read(paths: Sequence[Path]) -> Samples:
    sizes = [path.stat().st_size for path in paths]
    if sum(sizes) > LARGEST_BYTES:
        raise FileError(f"{paths[0]} and its fellows pass the limit of {format_bytes(LARGEST_BYTES)}. Use fewer.")
    parts = []
    for path, size in zip(paths, sizes, strict=True):
        if not size or size % RECORD_BYTES:
            raise FileError(
                f"{path} has {size:,} bytes, but CIFAR-10's batches are records of {RECORD_BYTES:,}. Copy it again."
            )
        parts.append(np.fromfile(path, UINT8).reshape(-1, RECORD_BYTES))
        if (top := parts[-1][:, 0].max()) >= len(CLASSES):
            raise FileError(f"{path} has the label {top}, but CIFAR-10's run from 0 to 9. Copy it again.")
    pixels = np.concatenate([part[:, 1:] for part in parts]).reshape(-1, 3, 32, 32)
    return Samples(pixels, np.concatenate([part[:, 0] for part in parts], dtype=INT64), CLASSES)
