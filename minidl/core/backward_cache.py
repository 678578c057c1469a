"""Backward passes that recur. From the third time on, one is a replay of its launches, and no gradient rule runs.

minidl's rules are functions of their ops, specs and settings alone, as they must be to be traced. So two tapes whose
entries are alike, and are joined alike, have the same backward pass.
"""

import operator
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from itertools import chain, repeat

from minidl.core import reordering
from minidl.core.backprop import Entry, GradientSums, propagate
from minidl.core.dispatch import open_tapes, spec_of
from minidl.core.dropped_values import Selection
from minidl.core.plan import plan_cache
from minidl.core.recording import Recording, Replay, recording
from minidl.core.settings import current_scope
from minidl.core.tensor import Tensor, Variable
from minidl.core.trace import tracing
from minidl.support.context import holding

REMEMBERED_PASSES = 256  # That of a small transformer takes about 100 kB.

Seeds = Sequence[tuple[int, Tensor]]  # Each output's number, with its gradient.
# A tape has thousands of entries, and `map` goes through them several times as fast as a loop does.
_id_of, _buffer_of, _scope_of, _saved_of, _is_collective, _may_compile = map(
    operator.attrgetter, ("_id", "_buffer", "scope", "saved", "op.collective", "scope.settings.compile")
)
_request_of = operator.attrgetter("settings", "engine")


@dataclass
class _Pass:
    """What is known of the backward passes that are alike."""

    was_seen: bool = False
    replay: Replay | None = None
    reached: Sequence[int] = ()  # The positions among the targets of the replay's results.


@plan_cache(REMEMBERED_PASSES)
def _known_pass(*key: Hashable) -> _Pass:
    return _Pass()


def gradients_of(
    entries: list[Entry], seeds: Seeds, wanted: set[int], targets: Sequence[int], guards_all: bool, is_pure: bool
) -> dict[int, Tensor]:
    """Return the gradient of each target that the seeds reach, by its number. This empties `entries`.

    With `guards_all`, any value counts as one that may have been dropped: see `Selection`. A pass `is_pure` if all its
    rules are minidl's.
    """

    def by_rules() -> dict[int, Tensor]:
        sums, selection = GradientSums(), Selection([] if guards_all else [number for number, _ in seeds])
        for number, seed in seeds:
            sums.add(number, seed)
        propagate(entries, sums, selection, wanted, set(targets))
        return {number: sums.total(number) for number in targets if number in sums}

    if not (is_pure and _may_replay(entries, seeds)):
        return by_rules()
    moves, scopes = reordering.moves, [*map(_scope_of, entries), current_scope()]
    tensors = [*chain.from_iterable(map(dict.values, map(_saved_of, entries))), *(seed for _, seed in seeds)]
    known = _known_pass(_key_of(entries, seeds, targets, tensors), guards_all, scopes[-1].settings)
    if known.replay is not None:
        buffers = [*map(_buffer_of, tensors)]
        if all(buffers) and reordering.moves == moves:  # Should another thread reorder a Variable later, these serve.
            del tensors, entries[:]
            return dict(zip([targets[n] for n in known.reached], known.replay(buffers, scopes), strict=True))
    recorded, known.was_seen = Recording(tensors, scopes) if known.was_seen else None, True
    del tensors
    with holding(recording, recorded):
        found = by_rules()
    if recorded is not None and reordering.moves == moves:
        known.reached = [position for position, number in enumerate(targets) if number in found]
        known.replay = recorded.finished([found[targets[position]] for position in known.reached])
    return found


def _may_replay(entries: Sequence[Entry], seeds: Seeds) -> bool:
    if tracing.get() is not None or open_tapes.get() or recording.get() is not None:
        return False
    if any(isinstance(seed, Variable) or seed._lender is not None for _, seed in seeds):
        return False  # A gradient may be a view of it, and a replay's results borrow nothing.
    return not any(map(_is_collective, entries)) and all(map(_may_compile, entries))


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
