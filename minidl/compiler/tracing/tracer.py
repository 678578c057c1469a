"""Choosing how to trace a call, so that the trace gives the plain result and serves as many later calls as it can.

A first trace takes floats as inputs, leaves integers open, and takes all else as fixed.
Where that fails, or did not serve the next call:

- A float whose value the code needs, to branch on or to hand to `math`, is fixed.
- So is an integer that is a size, an axis or an index of a list: see stand_ins/symbols.py.
- A container that the function changes, and has both as an argument and by another way, is passed whole, not copied.
- An argument that differs from call to call but is never looked at, such as a file's name in a batch, is left open.
- A location in which the caller has put another tensor becomes an input.
- A number that the function overwrites unread, as in `self.temperature = temperature`, is left open.
- Only the lines that run are followed, so that what an untaken branch would read may change freely.
"""

from __future__ import annotations

import copy
import threading
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np

from minidl.compiler.guards.locations import Location
from minidl.compiler.stand_ins.symbols import Symbol
from minidl.compiler.tracing.arguments import AnyOf, Flat, Input, Key, constant_key, is_number
from minidl.compiler.tracing.mutations import Traced, trace
from minidl.compiler.tracing.recording import Recording, TracePlan
from minidl.compiler.tracing.replay import Replay
from minidl.support import tree
from minidl.support.errors import TraceError

MOST_OPEN_INTEGERS = 16  # More in one call are data, such as a list of tokens.


def _holds_other_tensors(location: Location) -> bool:
    """Whether a location differs from what a trace saw there only in the values of tensors."""
    if not location.repeatable or tree.mutable_containers(location.seen):
        return False
    before = Flat.of_state([location.seen])
    return any(type(key) is Input for key in before.keys) and before.matches(Flat.of_state([location.read()]))


def _differences(arguments: Flat, earlier: Flat) -> set[int]:
    """The positions of the ints, floats and strings that are not those of an earlier call of the same structure."""
    if len(arguments.keys) != len(earlier.keys) or not arguments._replace(keys=earlier.keys).matches(earlier):
        return set()
    return {
        position
        for position, (leaf, key, old) in enumerate(zip(arguments.leaves, arguments.keys, earlier.keys, strict=True))
        if Symbol.can_stand_for(leaf) and type(key) is not Input and (type(old) is AnyOf or old != key)
    }


def _integers(arguments: Flat) -> set[int]:
    """The positions of the integers that a first trace leaves open. One in a record is a setting."""
    found = {n for n, leaf in enumerate(arguments.leaves) if type(leaf) is int or isinstance(leaf, np.integer)}
    if found and arguments.structure is not None:
        found -= {position for position, inside in enumerate(tree.in_records(arguments.structure)) if inside}
    return found if len(found) <= MOST_OPEN_INTEGERS else set()


def _with_keys(plan: TracePlan, keys: dict[int, Key]) -> TracePlan:
    merged = [keys.get(position, key) for position, key in enumerate(plan.arguments.keys)]
    return plan._replace(arguments=plan.arguments._replace(keys=merged))


def _with_floats_fixed(plan: TracePlan, error: Exception) -> TracePlan | None:
    """The plan with those floats fixed that may have caused an error; None if none can have."""
    floats = [position for position, key in enumerate(plan.arguments.keys) if is_number(key)]
    if isinstance(error, TraceError):
        floats = [position for position in floats if position in error.wanted_inputs]
    elif not isinstance(error, TypeError | AttributeError | ValueError):
        return None
    keys = {position: constant_key(plan.arguments.leaves[position]) for position in floats}
    return _with_keys(plan, keys)._replace(fixed=(*plan.fixed, *floats)) if floats else None


class Tracer:
    """Traces the calls of one function, and keeps what they have shown about it."""

    def __init__(self) -> None:
        self.whole: dict[int, Any] = {}  # The containers that are not taken apart, by identity.
        self._needed: set[tuple[int, int]] = set()  # The values known to matter, by structure's hash and position.
        self._inputs: dict[Hashable, Location] = {}
        self._by_line = self._state_is_needed = False

    def trace(
        self, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any], earlier: Sequence[Replay]
    ) -> Traced:
        """Trace a call that none of the `earlier` traces, the latest first, has served."""
        plan = TracePlan(Flat.of_arguments(args, kwargs, self.whole))
        traced = self._trace_widely(function, plan, earlier) or self._trace_somehow(function, plan)
        if shared := self._shared_containers(traced.recording, (args, kwargs)):
            traced.recording.undo()
            self.whole = {id(container): container for container in shared}
            return self._trace_somehow(function, TracePlan(Flat.of_arguments(args, kwargs, self.whole)))
        return traced

    def _trace_somehow(self, function: Callable[..., Any], plan: TracePlan) -> Traced:
        """Trace by a plan or, where that fails, with floats fixed or with only the lines that run followed."""
        doubted: TraceError | None = None
        while True:
            try:
                return trace(function, plan)
            except Exception as error:
                if doubted and isinstance(error, StopIteration):  # So the iterator was in use after all.
                    raise doubted from None
                if narrower := _with_floats_fixed(plan, error):
                    plan = narrower
                elif isinstance(error, TraceError) and error.perhaps_not_run and not plan.by_line:
                    plan, doubted = plan._replace(by_line=True), error
                else:
                    raise

    def _trace_widely(self, function: Callable[..., Any], plan: TracePlan, earlier: Sequence[Replay]) -> Traced | None:
        """A trace that is indifferent to what kept the earlier ones from serving, if there is one."""
        arguments, structure = plan.arguments, hash(plan.arguments.structure)
        self._learn_from(arguments, earlier)
        symbolic = _integers(arguments) | (_differences(arguments, earlier[0].arguments) if earlier else set())
        has_state = any(each.carried and each.arguments.matches(arguments) for each in earlier)
        plan = plan._replace(carried=tuple(self._inputs.values()), by_line=self._by_line)
        while True:
            symbolic = {position for position in symbolic if (structure, position) not in self._needed}
            plan = plan._replace(open_state=has_state and not self._state_is_needed)
            if not (symbolic or plan.carried or plan.by_line or plan.open_state):
                return None
            keys: dict[int, Key] = {position: AnyOf(type(arguments.leaves[position])) for position in symbolic}
            try:
                traced = self._trace_somehow(function, _with_keys(plan, keys))
            except Exception as error:  # If the fault is the function's own, an ordinary trace will raise it.
                used = symbolic & error.wanted_inputs if isinstance(error, TraceError) else set()
                if not used:
                    self._needed |= {(structure, position) for position in symbolic}
                    self._inputs.clear()
                    self._state_is_needed |= plan.open_state
                    return None
            else:
                if not (used := traced.recording.symbols_used()):
                    return traced
                traced.recording.undo()
            self._needed |= {(structure, position) for position in used}
            self._state_is_needed |= max(used) >= len(arguments.leaves)

    def _learn_from(self, arguments: Flat, earlier: Sequence[Replay]) -> None:
        """Note which guards kept an earlier trace of the same arguments from serving, for the next to do without."""
        # A location that is an input holds a stand-in during the trace, which the other workers of a pool would meet.
        is_worker = threading.current_thread() is not threading.main_thread()
        replay = next((each for each in earlier if each.arguments.matches(arguments)), None)
        if is_worker:
            self._inputs.clear()
        for location in replay.guards.broken() if replay else ():
            if not is_worker and _holds_other_tensors(location):
                unread = self._inputs[location.identity] = copy.copy(location)
                unread.seen = None
            elif location.is_users:
                self._by_line = True

    def _shared_containers(self, recording: Recording, arguments: Any) -> list[Any]:
        """The containers for which a copy will not do, as a change by one way must show by the other."""
        if not recording.changes and not recording.changes_arguments():
            return []
        containers = tree.mutable_containers(arguments)
        counts = Counter(map(id, containers))
        shared = [each for each in containers if counts[id(each)] > 1 or recording.reaches(each)]
        written = {id(change.location.owner) for change in recording.changes}
        owners = {id(owner) for each in shared for owner in (each, getattr(each, "__dict__", each))}
        changed = recording.changes_arguments() or not written.isdisjoint(owners)
        return shared if changed and any(id(each) not in self.whole for each in shared) else []
