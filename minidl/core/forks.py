"""What keeps minidl sound when a process forks, or ends, while other threads are at work.

A forked child has only the thread that forked, so a lock that another thread held would stay held for ever. A `Lock` is
freed in the child. A lock inside another library cannot be, so calls into one go inside `undisturbed()`.
"""

import atexit
import os
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

T = TypeVar("T")


def in_forked_child(callback: Callable[[], None]) -> Callable[[], None]:
    """Have every forked child call this first, to forget the threads, processes and devices of its parent."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=callback)
    return callback


class Lock:
    """A re-entrant lock, for `with`, that a forked child finds free.

    The child sees what the lock guards as the holder left it, so publish a result only once it is whole.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _locks.add(self)

    def __enter__(self) -> None:
        self._lock.acquire()

    def __exit__(self, *exception: object) -> None:
        self._lock.release()

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is a new lock."""
        return Lock, ()

    def _free_if_orphaned(self) -> None:
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


_locks: weakref.WeakSet[Lock] = weakref.WeakSet()


class cached_property(Generic[T]):
    """As `functools.cached_property`, which before Python 3.12 holds a lock that a fork can orphan."""

    def __init__(self, compute: Callable[[Any], T]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__

    def __get__(self, instance: object, owner: type | None = None) -> T:
        if instance is None:
            return self  # type: ignore[return-value]
        value: T = vars(instance).setdefault(self._compute.__name__, self._compute(instance))
        return value


class _Gate:
    """Any number of threads may be inside. One that closes the gate waits until the others have left."""

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._inside: set[int] = set()
        self._closed_by: set[int] = set()

    @contextmanager
    def entered(self) -> Iterator[None]:
        thread = threading.get_ident()
        if thread in self._inside:
            yield
            return
        try:
            with self._changed:
                self._changed.wait_for(lambda: not self._closed_by or thread in self._closed_by)
                self._inside.add(thread)
            yield
        finally:
            with self._changed:
                self._inside.discard(thread)
                self._changed.notify_all()

    def close(self) -> None:
        thread = threading.get_ident()
        with self._changed:
            self._closed_by.add(thread)
            self._changed.wait_for(lambda: self._inside <= {thread})

    def open(self) -> None:
        with self._changed:
            self._closed_by.discard(threading.get_ident())
            self._changed.notify_all()

    def forget_other_threads(self) -> None:
        self._changed, self._closed_by = threading.Condition(), set()
        self._inside &= {threading.get_ident()}


_gate = _Gate()


@contextmanager
def undisturbed() -> Iterator[None]:
    """A block, or a decorated function, that a fork and the end of the process wait for.

    Threads inside run side by side. They must not wait for a thread that has yet to come in.
    """
    with _gate.entered():
        yield


class _LastAtExit:
    """Closes the gate for good, so that no daemon thread is in a library while that library is torn down.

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
    _gate.forget_other_threads()
    for lock in list(_locks):
        lock._free_if_orphaned()


atexit.register(_LastAtExit())
in_forked_child(_free_locks)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_gate.close, after_in_parent=_gate.open)
