"""Where minidl keeps its caches, and how it writes a file."""

import functools
import hashlib
import os
import shutil
import stat
import sys
import time
import warnings
from collections.abc import Callable, Hashable, Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

CACHED_KERNELS = 20_000  # for each device, in files of up to some tens of KiB
SECONDS_FOR_READERS = 10.0  # how long a write waits for another program to close the file that it replaces

Content = bytes | Iterable[bytes | memoryview]  # whole, or piece by piece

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


def write_atomically(path: Path, content: Content, durable: bool = True) -> None:
    """Write so that a reader sees the old file or the new one, never a part, and the old one's permissions stay.

    `durable` makes that hold across a power cut too.
    """
    path = path.resolve()
    partial, replaces = path.with_name(f".{os.urandom(8).hex()}.partial"), path.exists()
    try:
        # What replaces a private file must be private from its first moment.
        with open(partial, "xb", opener=functools.partial(os.open, mode=0o600 if replaces else 0o666)) as file:
            if replaces:
                _copy_permissions(path, partial)
            file.writelines([content] if isinstance(content, bytes) else content)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        _replace(path, partial)
    finally:
        partial.unlink(missing_ok=True)


def _copy_permissions(source: Path, target: Path) -> None:
    """Give `target` the owner, group, mode and access list of `source`, as far as the user and the disk allow."""
    if sys.platform == "win32":  # There a file takes its folder's permissions.
        return
    with suppress(OSError):
        old = source.stat()
        for owner, group in ((-1, old.st_gid), (old.st_uid, -1)):
            with suppress(OSError):
                os.chown(target, owner, group)
        if target.stat().st_gid == old.st_gid:
            shutil.copystat(source, target)
        else:  # The old group's rights must not pass to another group, which gets only what everyone has.
            target.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG | (old.st_mode & stat.S_IRWXO) << 3)


def is_in_use(error: OSError) -> bool:
    """Whether this is Windows refusing to replace a file that is open: its "access denied" or "sharing violation"."""
    return getattr(error, "winerror", None) in (5, 32)


def _replace(path: Path, replacement: Path) -> None:
    deadline = time.monotonic() + SECONDS_FOR_READERS
    while True:
        try:
            return os.replace(replacement, path)
        except OSError as error:
            if not is_in_use(error) or time.monotonic() >= deadline:
                raise
        time.sleep(0.05)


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
