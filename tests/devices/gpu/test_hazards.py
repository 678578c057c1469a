"""Which steps of a replay may run side by side."""

from hypothesis import given
from hypothesis import strategies as st

from minidl.core.device import Buffer, Step
from minidl.devices.gpu.hazards import dependencies

buffers = st.lists(st.builds(lambda at, n: Buffer(None, 0, n, at), st.integers(0, 40), st.integers(0, 8)), max_size=3)


def cells(buffers):
    return {buffer.address + n for buffer in buffers for n in range(buffer.nbytes)}


@given(st.lists(st.builds(Step, st.none(), buffers, buffers, st.booleans()), max_size=12), st.sampled_from([1000, 12]))
def test_a_step_waits_exactly_for_those_it_clashes_with(steps, large):
    def clash(a, b):
        both_large = all(sum(buffer.nbytes for buffer in (*s.reads, *s.writes)) >= large for s in (a, b))
        both_large &= not (a.aside or b.aside)
        return both_large or cells(a.writes) & cells(b.reads + b.writes) or cells(a.reads) & cells(b.writes)

    ancestors = []
    for step, waits in zip(steps, dependencies(steps, large), strict=True):
        clashing = {n for n in range(len(ancestors)) if clash(steps[n], step)}
        ancestors.append(set(waits).union(*(ancestors[n] for n in waits)))
        assert set(waits) <= clashing <= ancestors[-1]
