"""Checks on values that live on a device.

A failed check sets the device's status word. A compiled step leaves every Variable as it was while the word is set, and
the host raises the error when it next reads from that device, so checking costs the step no synchronisation.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

import numpy as np

from minidl.core import elementwise, expr
from minidl.core import tensor as tensors
from minidl.core.dispatch import untaped
from minidl.core.errors import ArgumentError
from minidl.core.graph import tracing
from minidl.core.spec import INT64

if TYPE_CHECKING:
    from minidl.core.device import Device
    from minidl.core.tensor import Tensor, Variable

# A word that is set holds (the offending value + _BIAS) * _MESSAGES + the number of its message.
_MESSAGES, _BIAS = 2**16, 2**45
_messages: dict[str, int] = {}


@dataclass
class Status:
    word: Variable
    unread: bool = False  # whether a check has been launched since the host last looked


_statuses: dict[Device, Status] = {}


def status_of(device: Device) -> Status:
    if device not in _statuses:
        _statuses[device] = Status(tensors.Variable(np.zeros((), INT64), trainable=False, device=device))
    return _statuses[device]


def forbid(bad: Tensor, values: Tensor, message: str) -> None:
    """Fail if `bad` is true anywhere. The message names one of the integer `values` there as `{value}`."""
    if not bad.size:
        return
    number = _messages.setdefault(message, len(_messages))

    def encoded(bad: expr.Expr, value: expr.Expr) -> expr.Expr:
        bounded = expr.call("maximum", expr.call("minimum", value.cast(INT64), _BIAS), 1 - _BIAS)
        return expr.where(bad, (bounded + _BIAS) * _MESSAGES + number, 0)

    with untaped():
        code = elementwise.compute(encoded, bad, values).max()
        if tracing.get() is None:
            _raise_for(code.item())
        else:
            word = status_of(code.device).word
            word.assign(elementwise.compute(lambda old, new: expr.where(old, old, new), word, code))


def _raise_for(code: int, note: str = "") -> None:
    if code:
        value, number = divmod(code, _MESSAGES)
        raise ArgumentError(list(_messages)[number].format(value=value - _BIAS) + note)


def raise_if_set(device: Device) -> None:
    status = _statuses.get(device)
    if status is not None and status.unread:
        status.unread = False
        buffer, spec = status.word._storage, status.word._spec
        if code := device.read(buffer, spec).item():
            device.write(buffer, spec, np.zeros((), INT64))
            _raise_for(code, " The compiled step that met it, and any since, changed no Variable.")
