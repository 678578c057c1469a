"""The search for a schedule that fits.

It goes through ever leaner plans, which are the same whatever the limit, and stops at the first that fits. So if any
limit can be met, so can every larger one, and the least is known.
"""

import itertools
from collections.abc import Iterator

from minidl.compiler.limit.moves import Move, Moves, edited
from minidl.compiler.limit.tasks import Tasks
from minidl.compiler.limit.timeline import Timeline
from minidl.compiler.schedule import Schedule
from minidl.support.errors import DeviceMemoryError
from minidl.support.sizes import format_bytes, format_bytes_above

STRIDE = 0.02  # Moves are made together until they save this share of the peak.
TRIES = 24  # If so many moves in a row make a plan no leaner, it is the leanest.
PATIENCE = 40  # So it is if this many plans in a row have not lowered the peak by 1%.
MOST_REPEATS = 6  # No plan has more than so many times the launches of the first.


def fitted(schedule: Schedule, limit: int) -> Schedule:
    """Return a schedule that computes the same within `limit` bytes or, if there is none, the leanest one."""
    if schedule.peak_bytes <= limit:
        return schedule
    if not schedule.packed:
        return _searched(schedule, limit)
    lean = _searched(schedule.packing_within(0), limit)  # Packing a filter again costs less than a repeat does.
    return lean.packing_within(limit - lean.peak_bytes)


def _searched(schedule: Schedule, limit: int) -> Schedule:
    if schedule.peak_bytes <= limit:
        return schedule
    tasks, outside = Tasks(schedule), schedule.peak_bytes - schedule.arena_bytes
    timelines = []
    for timeline in _ever_leaner(tasks):
        timelines.append(timeline)
        may_fit = outside + timeline.peak <= limit and outside + timeline.arena_bytes <= limit
        if may_fit and (found := tasks.scheduled(timeline.plan)).peak_bytes <= limit:
            return _without_needless_repeats(timeline, found, limit)
    leanest = schedule
    for timeline in reversed(timelines):  # The gaps between buffers differ, so the last plan need not be the leanest.
        if outside + timeline.peak < leanest.peak_bytes and outside + timeline.arena_bytes < leanest.peak_bytes:
            leanest = min(leanest, tasks.scheduled(timeline.plan), key=lambda each: each.peak_bytes)
    return leanest


def too_little_memory(leanest: Schedule, room: str, beside: int = 0) -> DeviceMemoryError:
    """Return the error for a step whose leanest schedule, with some bytes `beside` it, does not fit in `room`."""
    least = leanest.peak_bytes + beside
    lasting = least - leanest.arena_bytes - leanest.passing_bytes
    error = DeviceMemoryError(
        f"this compiled step does not fit in {room}. The least memory_limit that would do is "
        f"'{format_bytes_above(least)}', of which {format_bytes(lasting)} is for weights and other state. "
        "A smaller batch needs less."
    )
    error.least_limit = least
    return error


def _ever_leaner(tasks: Tasks) -> Iterator[Timeline]:
    """Yield plans that each have a peak 1% lower than the one before, and at last the leanest."""
    timeline = latest = Timeline(tasks, tasks.plan)
    waited = 0
    while timeline.peak and waited < PATIENCE and len(timeline.plan) <= MOST_REPEATS * len(tasks.plan):
        if (leaner := _next_plan(timeline)) is None:
            break
        timeline, waited = leaner, waited + 1
        if timeline.peak < 0.99 * latest.peak:
            latest, waited = timeline, 0
            yield timeline
    if timeline.peak < latest.peak:
        yield timeline


def _next_plan(timeline: Timeline) -> Timeline | None:
    moves, tried = iter(Moves(timeline)), list[Move]()
    together, written, read = list[Move](), set[int](), set[int]()
    for move in moves:
        tried.append(move)
        if move.merit < tried[0].merit / 2 and together:
            break
        writes = {buffer for task in move.added for buffer in task.writes}
        reads = {buffer for task in move.added for buffer in task.reads}
        if written.isdisjoint(writes | reads) and read.isdisjoint(writes):  # Each counts on what the other would drop.
            together.append(move)
            written |= writes
            read |= reads
        if sum(move.saved for move in together) >= STRIDE * timeline.peak:
            break
    singly = ([move] for move in itertools.islice(itertools.chain(tried, moves), TRIES))
    for chosen in itertools.chain([together] if len(together) > 1 else [], singly):
        leaner = Timeline(timeline.tasks, edited(timeline.plan, chosen))
        if leaner.heights < timeline.heights:
            return leaner
    return None


def _without_needless_repeats(timeline: Timeline, schedule: Schedule, limit: int) -> Schedule:
    """Return the schedule without the repeats that later moves have made needless, if it still fits then."""
    tasks, plan, held = timeline.tasks, timeline.plan, list(timeline.held)
    needless: list[int] = []
    spare = limit - schedule.peak_bytes
    for time in sorted(range(len(plan)), key=lambda time: -plan[time].time):
        earlier = [life for buffer in plan[time].writes if (life := timeline.life_before(buffer, time))]
        if plan[time].is_pinned or not earlier:
            continue
        spans = [(range(life.last + 1, time), tasks.sizes[life.buffer]) for life in earlier]
        highest = max((held[each] for span, _ in spans for each in span), default=0)
        if highest + sum(size for _, size in spans) <= timeline.peak + spare:
            needless.append(time)
            for span, size in spans:
                held[span.start : span.stop] = [each + size for each in held[span.start : span.stop]]
    for _ in range(4):  # Holding more may leave wider gaps, so that only the costliest repeats can go.
        if not needless:
            break
        faster = tasks.scheduled(Timeline(tasks, edited(plan, [Move(0, 0, 0, (), needless)])).plan)
        if faster.peak_bytes <= limit:
            return faster
        needless = needless[: len(needless) // 2]
    return schedule
