"""Context variables that have a value for the length of a block."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import TypeVar

T = TypeVar("T")


@contextmanager
def holding(variable: ContextVar[T], value: T) -> Iterator[None]:
    """Set a context variable, and give it its old value back after the block."""
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
