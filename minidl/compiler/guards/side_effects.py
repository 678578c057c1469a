"""What a function can do that leaves no mark in Python's objects and that a replay cannot repeat, and the error."""

import io
import linecache
import os
import sys
import time
from collections.abc import Iterator
from typing import Any, NamedTuple

from minidl.compiler.guards.locations import Source
from minidl.compiler.guards.roles import is_users
from minidl.support.errors import TraceError

PASS_IT_IN = "Do that outside the function, and pass the result as an argument."
DRAW_WITH_OPS = "Use ops.random_uniform or ops.random_normal, or draw outside the function and pass the array."

_CLOCKS = ("time", "perf_counter", "monotonic", "process_time", "thread_time")
_OUTSIDE_WORLD = {
    **{id(getattr(time, name + unit)): "reads the clock" for name in _CLOCKS for unit in ("", "_ns")},
    id(input): "asks for input",
}
# The objects of these modules keep their state where no guard can see it.
_CHANNELS = {"_queue": "uses a queue", "socket": "uses a socket", "sqlite3": "uses a database"}
# These count even when a library calls them for the user, as `np.load` and `Path.exists` do.
FILE_SYSTEM = {
    id(open): "opens a file",
    id(os.read): "reads a file or a pipe",
    **dict.fromkeys(map(id, (os.stat, os.lstat, os.listdir, os.scandir)), "looks for a file"),
}


class Effect(NamedTuple):
    """Something that a function did, and that a replay would not."""

    source: Source
    what: str
    way_out: str
    certain: bool = True  # False where the code only mentions something, perhaps on a branch that was not taken.

    def refusal(self) -> TraceError:
        text = linecache.getline(*self.source).strip()
        error = TraceError(
            f"{self.source.file}, line {self.source.line}{f' (`{text}`)' if text else ''} {self.what} inside a "
            f"compiled function, which a replay cannot repeat. {self.way_out}"
        )
        error.perhaps_not_run = not self.certain
        return error


def is_opaque_iterator(thing: object) -> bool:
    """Whether it is an iterator whose position cannot be guarded. A file may be there only to be printed to."""
    return isinstance(thing, Iterator) and not isinstance(thing, io.IOBase) and not is_users(type(thing).__module__)


def _writes_file(builtin: Any) -> bool:
    """Whether a method writes to a file other than the terminal, which is there to be printed to."""
    file = builtin.__self__
    is_file = isinstance(file, io.IOBase) or type(file).__module__ == "_csv"
    return is_file and builtin.__name__.startswith("write") and file is not sys.stdout and file is not sys.stderr


def effect_of_builtin(builtin: Any) -> tuple[str, str] | None:
    """What a call of a function written in C does, with the way out; None if it does nothing that matters."""
    if isinstance(builtin.__self__, io.IOBase) and builtin.__name__.startswith("read"):
        return "reads a file", PASS_IT_IN
    if _writes_file(builtin):
        return "writes to a file", "Return the value, and write it outside the function."
    if getattr(builtin, "__qualname__", "") in ("datetime.now", "datetime.today", "date.today"):
        return "reads the clock", PASS_IT_IN
    what = _OUTSIDE_WORLD.get(id(builtin)) or _CHANNELS.get(type(builtin.__self__).__module__)
    return (what, PASS_IT_IN) if what else None
