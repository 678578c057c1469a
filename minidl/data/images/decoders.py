"""Decoding image files in other processes, as Pillow holds the interpreter's lock too long for threads to scale.

A decoder reads a line of JSON, [shape, paths, decoding], and answers with a line that lists each file's error or null,
and then the pixels, channels last. It ends when its input closes, so none outlives a parent that is killed.
"""

import json
import os
import signal
import subprocess
import sys
import weakref
from collections import deque
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import msgspec
import numpy as np

from minidl.data.images import WHOLE, Decoding, decode
from minidl.ir.dtypes import UINT8, Array
from minidl.ir.spec import Shape
from minidl.support.cores import usable_cores
from minidl.support.errors import FileError
from minidl.support.forks import in_forked_child, undisturbed

USUAL_WORKERS, MOST_WORKERS = 16, 256
FEWEST_FILES = 256  # Fewer files than this do not repay starting processes.
_PIPE_BYTES = 2**19

_started: weakref.WeakSet[subprocess.Popen[bytes]] = weakref.WeakSet()
_idle: deque[subprocess.Popen[bytes]] = deque()


def default_workers() -> int:
    return min(usable_cores(), USUAL_WORKERS)


def decode_here(paths: Sequence[str], out: Array, decoding: Decoding = WHOLE) -> list[str | None]:
    """Fill `out`, (files, channels, height, width), in this process. Return each file's error, or None."""
    errors: list[str | None] = [None] * len(paths)
    for number, path in enumerate(paths):
        try:
            out[number] = decode(path, out.shape[1:], decoding)
        except FileError as error:
            errors[number] = str(error)
    return errors


def decode_elsewhere(paths: Sequence[str], out: Array, decoding: Decoding = WHOLE) -> list[str | None]:
    """Do as `decode_here`, in a decoder that the calling thread has to itself. `out` must be channels-last."""
    try:
        process = _idle.pop()
    except IndexError:
        process = _start()
    assert process.stdin and process.stdout
    with suppress(OSError, ValueError):
        process.stdin.write(json.dumps([out.shape, list(paths), msgspec.to_builtins(decoding)]).encode() + b"\n")
        process.stdin.flush()
        errors: list[str | None] = json.loads(process.stdout.readline())
        if process.stdout.readinto(out.transpose(0, 2, 3, 1)) == out.nbytes:  # type: ignore[attr-defined]
            _idle.append(process)
            return errors
    _end(process)
    raise FileError(
        f"a process ended while it decoded {paths[0]} and {len(paths) - 1} other images. It may have run out of "
        "memory: try fewer workers, or 0 to see the error."
    )


def release() -> None:
    """End the decoders that are not at work."""
    with suppress(IndexError):
        while True:
            _end(_idle.pop())


@undisturbed()
def _start() -> subprocess.Popen[bytes]:
    """Start a decoder."""
    # In a session or a group of its own, it misses the terminal's Ctrl-C while the parent finishes a step and saves.
    process = subprocess.Popen(
        [sys.executable, "-P", "-Wignore", "-c", f"import {__name__} as decoders; decoders.serve()"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)), "OPENBLAS_NUM_THREADS": "1"},
        start_new_session=True,
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    _started.add(process)
    if sys.platform == "linux":
        import fcntl

        assert process.stdout
        with suppress(PermissionError):  # A user's allowance for pipes can run out, and a small pipe is only slower.
            fcntl.fcntl(process.stdout, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return process


def _disown() -> None:
    """Let go of a parent's decoders, without sending them what one of its threads was still writing."""
    for process in list(_started):
        for pipe in (process.stdin, process.stdout):
            pipe.raw.close()  # type: ignore[union-attr]
        process.poll()  # This finds that the process is no child of ours, so that nothing will wait for it or end it.
    _started.clear()
    _idle.clear()


in_forked_child(_disown)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:
        process.kill()


def serve() -> None:
    """Be a decoder: answer requests until the input closes."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A job scheduler sends it to all, and the parent must save.
    for line in sys.stdin.buffer:
        (count, channels, *size), paths, decoding = json.loads(line)
        pixels = np.empty((count, *size, channels), UINT8)
        errors = decode_here(paths, pixels.transpose(0, 3, 1, 2), msgspec.convert(decoding, Decoding))
        sys.stdout.buffer.writelines([json.dumps(errors).encode() + b"\n", pixels.data])
        sys.stdout.buffer.flush()


def thumbnails(
    paths: Sequence[str], shape: Shape, decoding: Decoding, workers: int | None = None
) -> tuple[Array, list[str | None]]:
    """Decode every image at a small `shape`. Return the pixels, and each file's error or None."""
    decode_some = decode_elsewhere if len(paths) >= FEWEST_FILES and workers != 0 else decode_here
    pixels = np.zeros((len(paths), *shape[1:], shape[0]), UINT8).transpose(0, 3, 1, 2)
    runs = [slice(start, start + 32) for start in range(0, len(paths), 32)]
    with ThreadPoolExecutor(default_workers() if workers is None else max(workers, 1)) as pool:
        found = pool.map(lambda rows: decode_some(paths[rows], pixels[rows], decoding), runs)
        errors = [error for some in found for error in some]
    release()
    return pixels, errors


def errors_of(paths: Sequence[str], channels: int = 1, decoding: Decoding = WHOLE) -> list[str | None]:
    """Return for each file why it cannot be decoded to so many channels, or None."""
    return thumbnails(list(paths), (channels, 1, 1), decoding)[1]
