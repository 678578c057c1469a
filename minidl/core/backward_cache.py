"""Backward passes that recur. From the third time on, one is a replay of its launches, and no gradient rule runs.

minidl's rules are functions of their ops, specs and settings alone, as they must be to be traced. So two tapes whose
entries are alike, and are joined alike, have the same backward pass.
"""

from collections.abc import Hashable, Sequence
from itertools import chain

from minidl.core import reordering
from minidl.core.backprop import Entry, GradientSums, propagate
from minidl.core.dispatch import open_tapes, spec_of
from minidl.core.recording import Recording, Replay, recording
from minidl.core.selection import Selection
from minidl.core.settings import current_scope
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing
from minidl.support.context import holding
from minidl.support.forks import Lock

REMEMBERED_PASSES = 32  # When there are more, the oldest goes.

Seeds = Sequence[tuple[int, Tensor]]  # Each output's number, with its gradient.
# Each replay, with the positions of the targets that it reaches. A pass that has only been seen has None.
_replays: dict[Hashable, tuple[Replay, list[int]] | None] = {}
_adding = Lock()


def gradients_of(
    entries: list[Entry], seeds: Seeds, wanted: set[int], targets: Sequence[int], guards_all: bool
) -> dict[int, Tensor]:
    """Return the gradient of each target that the seeds reach, by its number. This empties `entries`.

    With `guards_all`, any value counts as one that may have been dropped: see `Selection`.
    """

    def by_rules() -> dict[int, Tensor]:
        sums, selection = GradientSums(), Selection([] if guards_all else [number for number, _ in seeds])
        for number, seed in seeds:
            sums.add(number, seed)
        propagate(entries, sums, selection, wanted, set(targets))
        return {number: sums.total(number) for number in targets if number in sums}

    if not _may_replay(entries):
        return by_rules()
    moves, scopes = reordering.moves, [*(entry.scope for entry in entries), current_scope()]
    tensors = [*chain.from_iterable([entry.saved.values() for entry in entries]), *(seed for _, seed in seeds)]
    key = _key_of(entries, seeds, targets, tensors), guards_all, scopes[-1].settings
    if known := _replays.get(key):
        replay, reached = known
        # Should another thread reorder a Variable meanwhile, its old buffer serves.
        tensors = [Tensor(x._spec, x._device, x._buffer) if _may_move(x) else x for x in tensors]
        if reordering.moves == moves:
            entries.clear()
            return dict(zip([targets[position] for position in reached], replay(tensors, scopes), strict=True))
    recorded = Recording(tensors, scopes) if not known and key in _replays else None
    del tensors
    with holding(recording, recorded):
        found = by_rules()
    reached = [position for position, number in enumerate(targets) if number in found]
    new = recorded.finished([found[targets[position]] for position in reached]) if recorded else None
    with _adding:
        _replays[key] = (new, reached) if new and reordering.moves == moves else None
        if len(_replays) > REMEMBERED_PASSES:
            del _replays[next(iter(_replays))]
    return found


def _may_replay(entries: Sequence[Entry]) -> bool:
    if tracing.get() is not None or open_tapes.get() or recording.get() is not None:
        return False
    for entry in entries:
        if entry.op.runs_users_code or entry.op.collective or not entry.scope.settings.compile:
            return False
    return True


def _may_move(x: Tensor) -> bool:
    return isinstance(x, Variable) and len(x._spec.shape) > 2


def _key_of(entries: Sequence[Entry], seeds: Seeds, targets: Sequence[int], tensors: Sequence[Tensor]) -> Hashable:
    """Return all that a pass depends on. Which tensors, or scopes, are the same counts, and not which they are."""
    calls = [  # Ops that differ only in `masks` count as equal, but backward guards only one of them.
        (op, getattr(op, "masks", None), specs, len(saved), scope.settings, scope.engine)
        for op, _, _, specs, saved, _, scope in entries
    ]
    numbers = [*chain.from_iterable([entry.inputs + entry.outputs for entry in entries]), *(x._id for x in tensors)]
    numbers += [None, *(number for number, _ in seeds), None, *targets]
    devices = [(seed._device, seed.device.revision) for _, seed in seeds]
    scopes = _pattern([id(entry.scope) for entry in entries])
    return tuple(calls), _pattern(numbers), scopes, tuple(map(spec_of, tensors)), tuple(devices)


def _pattern(items: Sequence[Hashable]) -> tuple[int, ...]:
    """Return for each item the position of the last one that equals it."""
    last = dict(zip(items, range(len(items)), strict=True))
    return tuple(map(last.__getitem__, items))
