"""Deciding what to do about a function that changes Python's objects: repeat that, do it once, or refuse.

A function that changes something is run again on stand-ins, from where it left off, until it is seen to settle. It has
settled when it leaves everything as it found it, but for the values of tensors.

- Assignments that settle are repeated by each replay, with their tensors as inputs and outputs of the program. So are
  `self.hidden = self.hidden + x`, a flag that is set on the first call, and `model.eval()`.
- What happens on the first call alone, such as making a layer when it is first needed, makes a trace good for one run.
- What never settles is refused: a counter, a growing list, a draw from NumPy, a new Variable.
"""

from collections.abc import Callable, Hashable
from contextlib import ExitStack
from typing import Any, NamedTuple

from minidl.compiler.guards.locations import Draws, Location, Remaining
from minidl.compiler.guards.side_effects import DRAW_WITH_OPS, PASS_IT_IN, Effect
from minidl.compiler.tracing.arguments import Flat, Input
from minidl.compiler.tracing.changes import Change
from minidl.compiler.tracing.recording import Recording, TracePlan
from minidl.compiler.tracing.replay import Replay

RUNS_TO_SETTLE = 4


class Traced(NamedTuple):
    """`reusable` says whether later calls may be served by it."""

    recording: Recording
    replay: Replay
    reusable: bool


def _effect_of(change: Change) -> Effect:
    location = change.location
    if isinstance(location, Draws):
        return Effect(location.source, f"draws random numbers from `{location.path}`", DRAW_WITH_OPS)
    if isinstance(location, Remaining):
        return Effect(location.source, f"takes items from `{location.path}`", PASS_IT_IN)
    way_out = "Keep the value in an md.Variable and assign to that, or return it and make the change outside."
    return Effect(location.source, f"changes `{location.path}` anew at every call", way_out)


def _once_only(recording: Recording) -> list[Effect]:
    return recording.effects + [_effect_of(change) for change in recording.changes if not change.repeatable]


def _has_settled(change: Change) -> bool:
    """Whether a change differs from the one before only in tensors, whose shapes may differ too."""
    flats = (Flat.of_state([value]) for value in (change.before, change.after))
    before, after = (flat._replace(keys=[None if type(key) is Input else key for key in flat.keys]) for flat in flats)
    return before.matches(after)


def _locations_to_carry(function: Callable[..., Any], plan: TracePlan, first: Recording) -> list[Location]:
    """Run the function on until it settles, and undo those runs. Return every location that it changes."""
    carried: dict[Hashable, Location] = {location.identity: location for location in plan.carried}
    carried |= {each.location.identity: each.location for each in first.changes if each.repeatable}
    with ExitStack() as undoing:
        for _ in range(RUNS_TO_SETTLE):
            try:
                run = Recording(function, plan._replace(carried=tuple(carried.values())))
            except (StopIteration, LookupError) as error:  # The earlier runs have used up what it takes items from.
                raise [*_once_only(first), *map(_effect_of, first.changes)][0].refusal() from error
            undoing.callback(run.undo)
            if effects := _once_only(run):
                raise effects[0].refusal()
            unsettled = [change for change in run.changes if not _has_settled(change)]
            carried |= {change.location.identity: change.location for change in run.changes}
            if not unsettled:
                return list(carried.values())
    raise _effect_of(unsettled[0]).refusal()


def trace(function: Callable[..., Any], plan: TracePlan) -> Traced:
    """Record a call. Its assignments are undone, since the replay makes them; after an error, all is as it was."""
    open_state, plan = plan.open_state, plan._replace(open_state=False)  # Whether it settles depends on the values.
    recording = Recording(function, plan)
    try:
        outcome = recording.outcome()
        once_only = bool(_once_only(recording))
        if recording.changes or once_only:
            carried = _locations_to_carry(function, plan, recording)
            if not once_only:
                recording.undo()
                recording = Recording(function, plan._replace(carried=tuple(carried), open_state=open_state))
                outcome = recording.outcome()
    except BaseException:
        recording.undo()
        raise
    recording.undo(only_repeatable=True)
    return Traced(recording, recording.replay(outcome), not once_only and outcome.repeatable)
