"""Locks and guards for when a process forks, or ends, while other threads are at work.

A forked child has only the thread that forked, so a lock that another thread held would stay held for ever. A `Lock` is
freed in the child. A lock inside another library cannot be, so calls into one go inside `undisturbed()`.
"""

import _thread
import atexit

# This module and `logging`, which it imports, take locks before a fork, and a thread inside `undisturbed` may need
# those. Fork handlers run in reverse order of registration, so importing these first lets such threads leave in time.
import concurrent.futures.thread  # noqa: F401
import os
import threading
import time
import weakref
from collections.abc import Callable
from contextlib import ContextDecorator
from typing import Any, Generic, TypeVar

T = TypeVar("T")
_POLL_SECONDS = 0.001


def in_forked_child(callback: Callable[[], None]) -> Callable[[], None]:
    """Register a callback that every forked child calls first, to forget its parent's threads, processes or devices."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)
    return callback


class Lock(_thread.RLock):  # type: ignore[misc]
    """A re-entrant lock, for `with`, that a forked child finds free. Taking it runs no Python.

    The child sees what the lock guards as the holder left it, so publish a result only once it is whole.
    """

    def __init__(self) -> None:
        _locks.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new lock."""
        return Lock, ()

    def _free_if_orphaned(self) -> None:
        """Reset the lock if a thread that the fork left behind was holding it, as `logging` does with its own.

        Python has no public way. tests/support/test_forks.py fails if this one changes.
        """
        if self.acquire(blocking=False):
            self.release()
        else:
            self._at_fork_reinit()  # type: ignore[attr-defined]


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class cached_property(Generic[T]):
    """A `functools.cached_property` with no lock. Before Python 3.12, that holds one which a fork can orphan."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


class _Gate(ContextDecorator):
    """A shared lock: any number of threads may be inside, and one that closes it waits until the others have left.

    Passing is frequent and closing is rare, so there is no lock. Each side first announces itself and then looks for
    the other, so at least one of them sees that it must wait.
    """

    def __init__(self) -> None:
        self._depths: dict[int, int] = {}  # This says how many times each thread that is inside has entered.
        self._closed_by: set[int] = set()

    def __enter__(self) -> None:
        thread = threading.get_ident()
        depth = self._depths[thread] = self._depths.get(thread, 0) + 1
        while self._closed_by and depth == 1 and thread not in self._closed_by:
            del self._depths[thread]
            while self._closed_by:
                time.sleep(_POLL_SECONDS)
            self._depths[thread] = 1

    def __exit__(self, *exception: object) -> None:
        thread = threading.get_ident()
        if self._depths[thread] > 1:
            self._depths[thread] -= 1
        else:
            del self._depths[thread]

    def close(self) -> None:
        """Keep other threads out, and wait for those inside to leave."""
        self._closed_by.add(thread := threading.get_ident())
        while self._depths.copy().keys() - {thread}:
            time.sleep(_POLL_SECONDS)

    def open(self) -> None:
        self._closed_by.discard(threading.get_ident())

    def forget_other_threads(self) -> None:
        self._closed_by = set()
        self._depths = {thread: depth for thread, depth in self._depths.items() if thread == threading.get_ident()}


_gate = _Gate()


def undisturbed() -> _Gate:
    """Return a context manager, also a decorator, whose block a fork and the end of the process wait for.

    Threads inside run side by side. They must not wait for a thread that has yet to come in.
    """
    return _gate


class _LastAtExit:
    """An exit handler that closes the gate for good, so that no daemon thread is in a library as that is torn down.

    Other exit handlers may still need those threads. Python drops the handlers only once it has called them all, so
    this one acts when it is dropped.
    """

    called = False

    def __call__(self) -> None:
        self.called = True

    def __del__(self) -> None:
        if self.called:
            _gate.close()


def _free_locks() -> None:
    """Release, in a forked child, whatever the parent's other threads held."""
    _gate.forget_other_threads()
    for lock in list(_locks):
        lock._free_if_orphaned()


atexit.register(_LastAtExit())
in_forked_child(_free_locks)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_gate.close, after_in_parent=_gate.open)
