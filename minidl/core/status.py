"""Checks on values that live on a device.

A failed check sets a status word. A compiled step leaves every Variable as it was while its word is set.

On a device that runs each launch before it returns, every program has a word of its own, which is read after each run.
An asynchronous device has one word. The main thread raises the error when it next reads from that device, so checking
costs its steps no synchronisation. Any other thread may hand its results on, so it waits and raises at once.
"""

from __future__ import annotations

import threading
from dataclasses import dataclass

import numpy as np

from minidl.core import elementwise
from minidl.core.device import Device, Launch
from minidl.core.dispatch import untaped
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import Trace, tracing
from minidl.ir import expr
from minidl.ir.dtypes import INT64
from minidl.ir.graph import Graph
from minidl.support.errors import ArgumentError
from minidl.support.forks import Lock

# A word that is set holds (the offending value + _BIAS) * _MESSAGES + the number of its message.
_MESSAGES, _BIAS = 2**16, 2**45
_messages: dict[str, int] = {}
_CLEAR = np.zeros((), INT64)


@dataclass
class _Status:
    """The word of an asynchronous device."""

    word: Variable
    unread: bool = False  # Whether the main thread has launched a check since it last looked.


_statuses: dict[Device, _Status] = {}
_registering = Lock()


def word_in(graph: Graph, device: Device) -> Variable:
    """The Variable that a graph's checks set."""
    if graph.status_word is None:
        with _registering:
            known = _statuses.get(device)
            graph.status_word = known.word if known else Variable(_CLEAR, trainable=False, device=device)
            if device.asynchronous:
                _statuses.setdefault(device, _Status(graph.status_word))
    return graph.status_word


def forbid(bad: Tensor, values: Tensor, message: str) -> None:
    """Fail if `bad` is true anywhere. The message names one of the integer `values` there as `{value}`."""
    if not bad.size:
        return
    with _registering:
        is_full = len(_messages) >= _MESSAGES - 1 and message not in _messages  # Each may name another size.
        number = _messages.setdefault("the value {value} is out of range." if is_full else message, len(_messages))

    def encoded(bad: expr.Expr, value: expr.Expr) -> expr.Expr:
        bounded = expr.call("maximum", expr.call("minimum", value.cast(INT64), _BIAS), 1 - _BIAS)
        return expr.where(bad, (bounded + _BIAS) * _MESSAGES + number, 0)

    with untaped():
        report(elementwise.compute(encoded, bad, values).max())


def report(code: Tensor) -> None:
    """Fail if a status word is set: at once or, in a compiled function, by setting that function's own."""
    if (trace := tracing.get()) is None:
        _raise_for(code.item())
        return
    if trace.takes_check(code):
        return
    trace.waiting_checks.append(code)
    if trace.device is not None or not trace.checks_may_wait:
        record_checks(trace)


def record_checks(trace: Trace) -> None:
    """Have the checks that are waiting set the trace's word, which fixes its device. The first that fails counts."""
    with untaped():
        while trace.waiting_checks:
            code = trace.waiting_checks.pop(0)
            word = word_in(trace.graph, code.device)
            word.assign(first_failure(word, code))


def first_failure(earlier: Tensor, later: Tensor) -> Tensor:
    """Return the first of two status words that is set, or else 0."""
    return elementwise.compute(lambda old, new: expr.where(old, old, new), earlier, later)


def _raise_for(code: int, note: str = "") -> None:
    if code:
        value, number = divmod(code, _MESSAGES)
        raise ArgumentError(list(_messages)[number].format(value=value - _BIAS) + note)


def _take(word: Variable) -> int:
    """Read a word, and clear it."""
    code: int = word.device.read(word._storage, word._spec).item()
    if code:
        word.device.write(word._storage, word._spec, _CLEAR)
    return code


def _is_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def launch_checked(launch: Launch, word: Variable, sets_word: bool) -> None:
    """Run a program that reads this word and, if `sets_word`, has checks. The caller holds `device.exclusive`."""
    shared = _statuses.get(word.device)
    if shared is not None and _is_main_thread():
        shared.unread |= sets_word
        launch()
        return
    set_aside = _take(word) if shared is not None and shared.unread else 0  # The main thread has yet to hear of this.
    try:
        launch()
    finally:
        code = _take(word) if sets_word else 0
        if set_aside:
            word.device.write(word._storage, word._spec, np.array(set_aside, INT64))
    _raise_for(code, " The compiled step that met it changed no Variable.")


def raise_if_set(device: Device) -> None:
    """Raise the error, if any, that a compiled step of this thread's has met on the device."""
    status = _statuses.get(device)
    if status is not None and status.unread and _is_main_thread():
        with device.exclusive:
            code, status.unread = _take(status.word), False
        _raise_for(code, " The compiled step that met it, and any since, changed no Variable.")
