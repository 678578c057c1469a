"""Printing values at every call, also from a compiled function."""

import builtins
from typing import Any, NamedTuple, TextIO

from minidl.core.dispatch import untaped
from minidl.core.shapes import snapshot
from minidl.core.tensor import Tensor
from minidl.core.trace import tracing
from minidl.support import tree
from minidl.support.errors import TraceError


class Printer(NamedTuple):
    """How one call prints. A replay writes the values to it, as it would to an attribute."""

    sep: str | None
    end: str | None
    file: TextIO | None
    flush: bool

    def write(self, values: Any) -> None:
        shown = tree.map_leaves(lambda x: _Shown(x) if isinstance(x, Tensor) else x, values)
        builtins.print(*shown, sep=self.sep, end=self.end, file=self.file, flush=self.flush)


class _Shown:
    """A tensor that prints as its bare values, also inside a list or a dict."""

    def __init__(self, x: Tensor) -> None:
        self._x = x

    def __repr__(self) -> str:
        return str(self._x.numpy())


def print(
    *values: Any, sep: str | None = " ", end: str | None = "\n", file: TextIO | None = None, flush: bool = False
) -> None:
    """Python's `print`, which shows tensors' values, and does so at every call of a compiled function.

    Pass a tensor as an argument of its own, or in a list or a dict, and not in an f-string. A compiled function prints
    as it returns, in order, the values that it had at each line.
    """
    printer, trace = Printer(sep, end, file, flush), tracing.get()
    if trace is None:
        printer.write(values)
    elif any(type(value) is str and "Tensor(traced, " in value for value in values):
        raise TraceError('md.print got a tensor as text, before it has a value. Write md.print("loss", loss).')
    else:
        with untaped():
            trace.printed.append((printer, tree.map_leaves(snapshot, values)))
