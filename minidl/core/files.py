"""Where minidl keeps its caches, and how it writes a file."""

import functools
import hashlib
import os
import warnings
from collections.abc import Callable, Hashable
from contextlib import suppress
from pathlib import Path

import platformdirs

CACHED_KERNELS = 20_000  # for each device, in files of up to some tens of KiB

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


@functools.cache
def _trim(folder: Path) -> None:
    """Once a process: drop the older half of a cache that has outgrown its bound."""
    if len(os.listdir(folder)) > CACHED_KERNELS:
        with suppress(OSError):  # another process may be doing the same
            for file in sorted(folder.iterdir(), key=os.path.getmtime)[: CACHED_KERNELS // 2]:
                file.unlink()


def cached_kernel(device: str, identity: bytes, compile: Callable[[], bytes]) -> bytes:
    """Code from the cache, or compiled and put there. `identity` is everything that the code depends on.

    A file is named by a hash of that, and opens with a checksum of its name and its code. One that fails it is a miss.
    """
    name = hashlib.sha256(identity).hexdigest()
    path = cache_folder() / device / name

    def checked(code: bytes) -> bytes:
        return hashlib.sha256(name.encode() + code).digest() + code

    with suppress(OSError):
        stored = path.read_bytes()
        if stored == checked(stored[32:]):
            return stored[32:]
    code = compile()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _trim(path.parent)
        write_atomically(path, checked(code), durable=False)
    except OSError:
        warn_unwritable()
    return code
