import numpy as np
from hypothesis import example, given
from hypothesis import strategies as st

from minidl.data.dataset import shuffled_batches


@given(count=st.integers(2, 300), size=st.integers(2, 40))
@example(count=5, size=4)
@example(count=3, size=2)
@example(count=2, size=40)
def test_an_epoch_has_every_sample_once_and_no_batch_of_one(count, size):
    epoch = shuffled_batches(count, size, seed=0, epoch=1)
    assert sorted(np.concatenate(epoch)) == list(range(count))
    assert all(len(rows) == size for rows in epoch[:-1])
    assert 2 <= len(epoch[-1]) <= size + 1


def test_the_order_depends_on_the_seed_and_the_epoch_alone():
    def order(size, seed, epoch):
        return tuple(np.concatenate(shuffled_batches(100, size, seed, epoch)))

    assert order(10, 1, 2) == order(32, 1, 2)
    assert len({order(10, 1, 2), order(10, 2, 1), order(10, 1, 1), order(10, 2, 2)}) == 4
