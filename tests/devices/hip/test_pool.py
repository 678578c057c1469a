"""The pool of an AMD GPU's memory, over a driver that only counts."""

import itertools

from minidl.devices.hip.pool import SLACK, Pool

MIB = 2**20


class Driver:
    def __init__(self, capacity):
        self.capacity, self.held, self._addresses = capacity, {}, itertools.count(1)
        self.pool = Pool(self.obtain, self.held.pop)

    def obtain(self, nbytes):
        if sum(self.held.values()) + nbytes > self.capacity:
            return None
        self.held[address := next(self._addresses)] = nbytes
        return address


def test_a_block_is_reused_only_once_nothing_refers_to_it():
    pool = Driver(MIB).pool
    first, second = pool.take(1000), pool.take(1000)
    address = first.address
    assert second.address != address
    del first
    assert pool.take(1001).address == address


def test_a_size_is_rounded_up_by_little():
    for nbytes in (1, 5000, MIB + 1, 2**34 + 1):
        driver = Driver(2**40)
        held = driver.held[driver.pool.take(nbytes).address]
        assert 0 <= held - nbytes < max(512, min(nbytes / 8, 2 * MIB))


def test_unused_blocks_are_freed_before_memory_counts_as_spent():
    driver = Driver(10 * MIB)
    kept = driver.pool.take(2 * MIB)
    driver.pool.take(6 * MIB)
    assert driver.pool.take(7 * MIB) is not None
    assert driver.pool.take(9 * MIB) is None
    assert list(driver.held) == [kept.address]


def test_ever_new_sizes_keep_a_bounded_amount():
    driver = Driver(2**50)
    for nbytes in range(100 * MIB, 1000 * MIB, 3 * MIB):
        driver.pool.take(nbytes)
        assert sum(driver.held.values()) <= max(SLACK, 2 * nbytes) + 2 * nbytes
