"""Deferring Ctrl-C while several Variables are being changed, so that all of them change or none."""

# The public `signal` wraps these functions to look each handler up in an enum. That raises and catches an error for a
# handler that is a function, and would add half to the time of a small training step. Only this module uses the
# private one, and tests/support/test_interrupts.py fails if the two come to differ.
import _signal as signal  # type: ignore[import-not-found]
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

_STOPPING = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Run the Python handlers of Ctrl-C and SIGTERM only after the block, so that their exceptions cannot split it.

    A second signal is handled at once, which gets a user out of a block that hangs.
    """
    if threading.current_thread() is not threading.main_thread():  # Python runs handlers in the main thread only.
        yield
        return
    handlers: dict[int, Any] = {n: handler for n in _STOPPING if callable(handler := signal.getsignal(n))}
    waiting: list[tuple[int, Any]] = []
    holding = True

    def hold(number: int, frame: Any) -> None:
        if holding and not waiting:
            waiting.append((number, frame))
        else:
            handlers[number](number, frame)

    try:
        for number in handlers:
            signal.signal(number, hold)
        yield
    finally:
        holding = False
        for number, handler in handlers.items():
            if signal.getsignal(number) is hold:  # A handler that has already run may have installed another.
                signal.signal(number, handler)
        for number, frame in waiting:
            handlers[number](number, frame)
