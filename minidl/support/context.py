"""Context variables, and the garbage collector, set for the length of a block."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Generic, TypeVar

T = TypeVar("T")


class holding(Generic[T]):
    """Sets a context variable, and gives it its old value back after the block. A generator would be slower."""

    __slots__ = ("_token", "_value", "_variable")

    def __init__(self, variable: ContextVar[T], value: T) -> None:
        self._variable, self._value = variable, value

    def __enter__(self) -> None:
        self._token = self._variable.set(self._value)

    def __exit__(self, *exception: object) -> None:
        self._variable.reset(self._token)


@contextmanager
def without_collecting() -> Iterator[None]:
    """Pause the garbage collector. It takes a sixth of the time of the compiler's passes, which make few circles."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()
