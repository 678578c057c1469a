"""What the thread pool relies on in CPython's threads and locks."""

import gc
import weakref

import numpy as np

from minidl.devices.cpu import native


def test_a_lock_is_not_reentrant_and_a_thread_with_no_python_state_can_release_it():
    lock = native.allocate_lock()
    assert [native.acquire_lock(lock, 0), native.acquire_lock(lock, 0)] == [1, 0]
    native.start_thread(native.address_of(native.release_lock), lock)
    assert native.acquire_lock(lock, 1) == 1
    assert native.acquire_lock(lock, 0) == 0


def test_what_is_kept_for_ever_outlives_its_last_reference():
    array = np.zeros(1)
    reference = weakref.ref(array)
    native.keep_for_ever(array)
    del array
    gc.collect(0)
    assert reference() is not None
