"""How minidl's own layers and Variables tell the traces that read them of a change.

A large model has thousands of attributes, too many to compare before each replay. Other objects cannot be made to
report their changes, and so are compared.
"""

import weakref
from collections.abc import Callable, Container
from typing import Any

_alarms: set[weakref.ref["Alarm"]] = set()
changes = 0  # It goes up at each report.


class Alarm:
    """Collects in `rung` the identities of those of the `watched` objects that have been changed."""

    def __init__(self, watched: Container[int]) -> None:
        self.watched, self.rung = watched, set[int]()
        _alarms.add(weakref.ref(self, _alarms.discard))


def ring(changed: object) -> None:
    """Report a change that has just been made to a Variable, or to the dict of a layer's attributes."""
    global changes
    changes += 1
    for reference in _alarms.copy():
        alarm = reference()
        if alarm is not None and id(changed) in alarm.watched:
            alarm.rung.add(id(changed))


def _ringing(method: Callable[..., Any]) -> Any:
    def changing(self: dict[str, Any], /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(self, *args, **kwargs)
        finally:
            ring(self)

    return changing


class RingingDict(dict[str, Any]):
    """The dict of a layer's attributes, which reports writes that go straight to it.

    Assigning to an attribute calls none of these methods, so `Layer.__setattr__` reports that.
    """

    __slots__ = ()
    __setitem__, __delitem__, __ior__ = _ringing(dict.__setitem__), _ringing(dict.__delitem__), _ringing(dict.__ior__)
    update, setdefault, clear = _ringing(dict.update), _ringing(dict.setdefault), _ringing(dict.clear)
    pop, popitem = _ringing(dict.pop), _ringing(dict.popitem)
