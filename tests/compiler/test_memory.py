"""The memory plan."""

import itertools

from hypothesis import given, settings
from hypothesis import strategies as st

from minidl.compiler.memory import Lifetime, plan_memory

LIFETIMES = st.builds(
    lambda first, length, nbytes: Lifetime(first, first + length, nbytes),
    *(st.integers(-1, 12), st.integers(0, 6), st.integers(0, 3000)),
)


@settings(max_examples=200)
@given(st.lists(LIFETIMES, max_size=20))
def test_buffers_that_live_together_never_overlap(lives):
    plan = plan_memory(dict(enumerate(lives)))
    spans = [(plan.offsets[n], plan.offsets[n] + life.nbytes, life) for n, life in enumerate(lives)]
    assert all(start % 256 == 0 and end <= plan.nbytes for start, end, _ in spans)
    for (start, end, a), (other_start, other_end, b) in itertools.combinations(spans, 2):
        assert a.last < b.first or b.last < a.first or max(start, other_start) >= min(end, other_end)


def test_a_chain_needs_only_two_buffers():
    assert plan_memory({n: Lifetime(n, n + 1, 1024) for n in range(50)}).nbytes == 2048
