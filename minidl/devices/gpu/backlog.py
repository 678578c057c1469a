"""Work for a GPU's stream that waits for a kernel to be compiled.

A plain call does not wait for its own kernels. It joins the backlog, as does all that follows it, and the host goes on
to the next calls, whose kernels then compile on the other cores meanwhile. To the rest of minidl this is no more than
a stream that is slow to start.
"""

from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, wait
from typing import Any

from minidl.support.forks import Lock
from minidl.support.interrupts import uninterrupted


class Backlog:
    """The work that has yet to be put on the stream, in order.

    As a context manager it gives a thread the stream to itself, with nothing left waiting. Code that can add to the
    backlog, or that leaves the stream alone, takes only `lock`.
    """

    def __init__(self, activate: Callable[[], None]) -> None:
        self.lock, self._activate = Lock(), activate
        self.waiting: deque[tuple[Callable[[], None], Sequence[Future[Any]]]] = deque()
        self._catching_up = False

    def __enter__(self) -> None:
        self.lock.acquire()
        if self.waiting:
            try:
                self.catch_up()
            except BaseException:
                self.lock.release()
                raise

    def __exit__(self, *exception: object) -> None:
        self.lock.release()

    def add(self, work: Callable[[], None], compiling: Sequence[Future[Any]] = ()) -> None:
        """Do some work after all that is waiting, once these kernels are compiled. That may be at once."""
        with self.lock:
            if self._catching_up or not (self.waiting or compiling):
                return work()
            self.waiting.append((work, compiling))
            self.catch_up(patiently=False)

    def catch_up(self, patiently: bool = True) -> None:
        """Do the work that is waiting, or only as much as needs no patience. The caller holds `lock`."""
        while self.waiting and not self._catching_up:
            work, compiling = self.waiting[0]
            if not all(each.done() for each in compiling):
                if not patiently:
                    return
                wait(compiling)
            with uninterrupted():  # Its caller has been told that it will run, and it must run only once.
                self._catching_up = True
                try:
                    self._activate()
                    work()
                except Exception as error:
                    error.add_note("This comes from an earlier op, whose results hold no values.")
                    raise
                finally:
                    self._catching_up = False
                    self.waiting.popleft()
