"""Where minidl keeps its caches, and how it writes a file."""

import os
import warnings
from collections.abc import Hashable
from pathlib import Path

import platformdirs

_warned: set[Hashable] = set()


def cache_folder() -> Path:
    """The root of every cache. MINIDL_CACHE_DIR moves it."""
    return Path(os.environ.get("MINIDL_CACHE_DIR") or platformdirs.user_cache_dir("minidl"))


def warn_once(subject: Hashable, message: str) -> None:
    """For trouble with a cache, which would otherwise be reported at every use."""
    if subject not in _warned:
        _warned.add(subject)
        warnings.warn(message, stacklevel=2)


def warn_unwritable() -> None:
    folder = cache_folder()
    warn_once(folder, f"kernels and tuning cannot be kept in {folder}. Set MINIDL_CACHE_DIR to a writable folder.")


def write_atomically(path: Path, data: bytes, durable: bool = True) -> None:
    """A reader sees the old file or the new one, never a part. `durable` makes that hold across a power cut too."""
    path = path.resolve()
    partial = path.with_name(f".{os.urandom(8).hex()}.partial")
    try:
        with partial.open("xb") as file:
            file.write(data)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
