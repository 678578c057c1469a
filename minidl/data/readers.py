"""Threads that read ahead, for a loop that may go on in a forked child, which has none of its parent's threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor


class Readers:
    """A pool of threads. In a forked child it starts anew, and a read that the parent began is done again."""

    def __init__(self, threads: int) -> None:
        self._threads, self._pools = threads, dict[int, ThreadPoolExecutor]()

    def start(self, read: Callable[[], None]) -> Callable[[], None]:
        """Begin a read, and return the function that waits for it."""
        if (process := os.getpid()) not in self._pools:
            self._pools = {process: ThreadPoolExecutor(self._threads, "minidl-loader")}
        try:
            future = self._pools[process].submit(read)
        except RuntimeError:  # Python starts no work once the main thread has ended, though other threads go on.
            return read
        return lambda: future.result() if os.getpid() == process else read()

    def stop(self) -> None:
        """Drop the reads that have not begun, and wait for the others."""
        if pool := self._pools.get(os.getpid()):
            pool.shutdown(cancel_futures=True)
