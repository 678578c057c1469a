"""Backward passes that recur. From the third time on, one is a replay of its launches, and no gradient rule runs.

minidl's rules are functions of their ops, specs and settings alone, as they must be to be traced. So two tapes whose
entries are alike, and are joined alike, have the same backward pass.
"""

import operator
from collections.abc import Hashable, Sequence
from itertools import chain, repeat

from minidl.core import reordering
from minidl.core.backprop import Entry, GradientSums, propagate
from minidl.core.dispatch import open_tapes, spec_of
from minidl.core.dropped_values import Selection
from minidl.core.recording import Recording, Replay, recording
from minidl.core.settings import current_scope
from minidl.core.tensor import Tensor, Variable, new_tensor
from minidl.core.trace import tracing
from minidl.support.context import holding
from minidl.support.forks import Lock

REMEMBERED_PASSES = 32  # When there are more, the oldest goes.

Seeds = Sequence[tuple[int, Tensor]]  # Each output's number, with its gradient.
# Each replay, with the positions of the targets that it reaches. A pass that has only been seen has None.
_replays: dict[Hashable, tuple[Replay, list[int]] | None] = {}
_adding = Lock()
# A tape has thousands of entries, and `map` goes through them several times as fast as a loop does.
_id_of, _scope_of, _saved_of, _runs_users_code, _is_collective, _may_compile = map(
    operator.attrgetter, ("_id", "scope", "saved", "op.runs_users_code", "op.collective", "scope.settings.compile")
)
_request_of = operator.attrgetter("settings", "engine")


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
    moves, scopes = reordering.moves, [*map(_scope_of, entries), current_scope()]
    tensors = [*chain.from_iterable(map(dict.values, map(_saved_of, entries))), *(seed for _, seed in seeds)]
    key = _key_of(entries, seeds, targets, tensors), guards_all, scopes[-1].settings
    if known := _replays.get(key):
        replay, reached = known
        # Should another thread reorder a Variable meanwhile, its old buffer serves.
        tensors = [
            new_tensor(x._spec, x._device, x._buffer) if isinstance(x, Variable) and len(x._spec.shape) > 2 else x
            for x in tensors
        ]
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
    if any(map(_runs_users_code, entries)) or any(map(_is_collective, entries)):
        return False
    return all(map(_may_compile, entries))


def _key_of(entries: Sequence[Entry], seeds: Seeds, targets: Sequence[int], tensors: Sequence[Tensor]) -> Hashable:
    """Return all that a pass depends on. Which tensors, or scopes, are the same counts, and not which they are."""
    ops, inputs, outputs, specs, saved, _, scopes = zip(*entries, strict=True) if entries else [()] * len(Entry._fields)
    masks = tuple(map(getattr, ops, repeat("masks"), repeat(None)))  # Equality ignores this, but backward does not.
    calls = ops, masks, specs, tuple(map(len, saved)), tuple(map(_request_of, scopes))
    numbers = [*chain.from_iterable(map(operator.add, inputs, outputs)), *map(_id_of, tensors)]
    numbers += [None, *(number for number, _ in seeds), None, *targets]
    devices = tuple([(seed._device, seed.device.revision) for _, seed in seeds])
    return calls, _pattern(numbers), _pattern([*map(id, scopes)]), tuple(map(spec_of, tensors)), devices


def _pattern(items: Sequence[Hashable]) -> tuple[int, ...]:
    """Return for each item the position of the last one that equals it."""
    last = dict(zip(items, range(len(items)), strict=True))
    return tuple(map(last.__getitem__, items))
