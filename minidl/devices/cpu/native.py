"""Threads and locks that machine code can use.

The pool's workers sleep and wake without the GIL, which no lock of `threading` allows. The systems' own primitives
differ: macOS has no unnamed semaphores, and Windows no pthreads. CPython wraps them all in the functions below. These
are part of its stable ABI, and tests/devices/cpu/test_native.py checks each property that the pool relies on.
"""

import ctypes
from ctypes import CFUNCTYPE, c_int, c_ulong, c_void_p, pythonapi
from typing import Any

# A lock has no owner, so any thread may release it. `acquire_lock(lock, wait)` returns whether it took the lock.
allocate_lock = CFUNCTYPE(c_void_p)(("PyThread_allocate_lock", pythonapi))
acquire_lock = CFUNCTYPE(c_int, c_void_p, c_int)(("PyThread_acquire_lock", pythonapi))
release_lock = CFUNCTYPE(None, c_void_p)(("PyThread_release_lock", pythonapi))
# `start_thread(function, argument)` calls a C function on a detached thread, which has no Python state.
start_thread = CFUNCTYPE(c_ulong, c_void_p, c_void_p)(("PyThread_start_new_thread", pythonapi))


def address_of(function: Any) -> int:
    """Return the address at which machine code can call a ctypes function."""
    return c_void_p.from_buffer(function).value or 0


def keep_for_ever(thing: object) -> None:
    """Keep an object alive even while the interpreter shuts down, which clears every module's globals."""
    pythonapi.Py_IncRef(ctypes.py_object(thing))
