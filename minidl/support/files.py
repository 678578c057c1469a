"""Where minidl keeps its caches, and how it writes a file."""

import functools
import hashlib
import itertools
import os
import shutil
import stat
import sys
import time
import warnings
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path

import platformdirs

CACHED_KERNELS = 20_000  # Each device keeps this many files, of up to some tens of KiB.
REMEMBERED_WARNINGS = 4096
SECONDS_FOR_READERS = 10.0  # A write waits this long for other programs to close the file that it replaces.

Content = bytes | Iterable[bytes | memoryview]  # A file's content is given whole or piece by piece.

_CHECKSUM_BYTES = hashlib.sha256().digest_size
_warned: set[Hashable] = set()
_writes: dict[Path, Iterator[int]] = defaultdict(itertools.count)  # By the folder of a cache.


def cache_folder() -> Path:
    """Return the folder that holds every cache. MINIDL_CACHE_DIR moves it."""
    return _cache_folder(os.environ.get("MINIDL_CACHE_DIR"))


@functools.lru_cache(maxsize=1)
def _cache_folder(setting: str | None) -> Path:
    return Path(setting or platformdirs.user_cache_dir("minidl"))


def warn_once(subject: Hashable, message: str) -> None:
    """Warn unless this process has warned of `subject` before. A faulty cache would otherwise warn at every use."""
    if subject not in _warned:
        if len(_warned) >= REMEMBERED_WARNINGS:
            _warned.clear()
        _warned.add(subject)
        warnings.warn(message, stacklevel=2)


def warn_unwritable() -> None:
    """Warn, once for each folder, that the caches cannot be written."""
    folder = cache_folder()
    warn_once(folder, f"kernels and tuning cannot be kept in {folder}. Set MINIDL_CACHE_DIR to a writable folder.")


def write_atomically(path: Path, content: Content, durable: bool = True) -> None:
    """Write a file so that a reader sees the old one or the new one, never a part. The permissions are kept.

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
            everyones_as_groups = (old.st_mode & stat.S_IRWXO) << 3
            target.chmod(stat.S_IMODE(old.st_mode) & ~stat.S_IRWXG | everyones_as_groups)


def is_in_use(error: OSError) -> bool:
    """Return whether an error is Windows's "access denied" or "sharing violation", as for a file that is open."""
    return getattr(error, "winerror", None) in (5, 32)


def _replace(path: Path, replacement: Path) -> None:
    """Move `replacement` over `path`, waiting a while if another program has that open."""
    deadline = time.monotonic() + SECONDS_FOR_READERS
    while True:
        try:
            return os.replace(replacement, path)
        except OSError as error:
            if not is_in_use(error) or time.monotonic() >= deadline:
                raise
        time.sleep(0.05)


def _trim(folder: Path) -> None:
    """Delete the oldest files of a cache that has outgrown its bound. A process checks at every few of its writes."""
    if next(_writes[folder]) % (CACHED_KERNELS // 20 + 1) == 0 and len(os.listdir(folder)) > CACHED_KERNELS:
        with suppress(OSError):  # Another process may be trimming it too.
            for file in sorted(folder.iterdir(), key=os.path.getmtime)[: CACHED_KERNELS // 2]:
                file.unlink()


def cached_kernel(device: str, identity: bytes, compile: Callable[[], bytes]) -> bytes:
    """Return a kernel's code from the cache, or compile and store it. `identity` is all that the code depends on.

    A file is named by a hash of `identity`, and opens with a checksum of its name and its code. A file that fails the
    checksum counts as missing.
    """
    name = hashlib.sha256(identity).hexdigest()
    path = cache_folder() / device / name

    def with_checksum(code: bytes) -> bytes:
        return hashlib.sha256(name.encode() + code).digest() + code

    with suppress(OSError):
        stored = path.read_bytes()
        if stored == with_checksum(stored[_CHECKSUM_BYTES:]):
            return stored[_CHECKSUM_BYTES:]
    code = compile()
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        _trim(path.parent)
        write_atomically(path, with_checksum(code), durable=False)
    except OSError:
        warn_unwritable()
    return code
