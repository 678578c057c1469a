"""The job's ranks, through mpi4py."""

import functools
import importlib
import os
import sys
import time
from collections.abc import Iterable
from typing import Any

import numpy as np

from minidl.core.tensor import Variable
from minidl.ir.dtypes import UINT8, Array
from minidl.support.errors import DeviceError
from minidl.support.ranks import place

PIECE_BYTES = 2**30  # Older MPI libraries count in 32 bits.
PATIENCE = 5.0  # A failing rank gives the others so many seconds to fail too, and rank 0 to save what it can.

_failing: list[Any] = []  # This holds a communicator on which no other call can be waiting.


@functools.cache
def communicator() -> Any:
    """Return the job's communicator. From then on an uncaught exception ends every rank, lest they wait for ever."""
    try:
        world = importlib.import_module("mpi4py.MPI").COMM_WORLD
    except (ImportError, RuntimeError, OSError) as error:
        reason = str(error).strip().partition("\n")[0]
        raise DeviceError(
            f"a launcher started this process, but MPI does not load ({reason}), so each rank would train a copy of "
            "its own. Install minidl's `mpi` extra: pip install '.[mpi]' in a checkout."
        ) from None
    if world.size != place().size:
        raise DeviceError(
            f"the launcher started {place().size} ranks, but MPI sees {world.size}. Use the mpiexec of the MPI library "
            "that mpi4py loads, or srun with the --mpi=pmi2 or --mpi=pmix that this library was built for."
        )
    report = sys.excepthook

    def report_and_abort(*exception: Any) -> None:
        report(*exception)
        abort(1)

    sys.excepthook = report_and_abort
    own = world.Dup()  # A script's own messages must not be taken for ours.
    _failing.append(world.Dup())
    return own


def join() -> None:
    """Connect to the other ranks, if a launcher started this process."""
    if place().launched:
        communicator()


def leads() -> bool:
    """Whether this is the rank that writes files and prints."""
    return place().rank == 0


def all_fail() -> bool:
    """Whether every rank comes here in time, as they do after a mistake that they all meet."""
    if not _failing:
        return False
    arrived, end = _failing[0].Ibarrier(), time.monotonic() + PATIENCE
    while not arrived.Test():
        if time.monotonic() > end:
            return False
        time.sleep(0.01)
    return True


def abort(status: int) -> None:
    """End every rank now, if there are others that may be waiting for this one."""
    if communicator.cache_info().currsize and communicator().size > 1:
        sys.stdout.flush()
        sys.stderr.flush()
        communicator().Abort(status)


def _pieces(array: Array) -> list[Array]:
    flat, step = array.reshape(-1), PIECE_BYTES // array.itemsize
    return [flat[start : start + step] for start in range(0, flat.size, step)]


def broadcast(array: Array) -> Array:
    """Return rank 0's values of an array that has the same size on every rank."""
    array = np.array(array, order="C")
    for piece in _pieces(array) if place().launched else ():
        communicator().Bcast(piece.view(UINT8))
    return array


def broadcast_variables(variables: Iterable[Variable]) -> None:
    """Give the Variables rank 0's values."""
    for variable in variables if place().size > 1 else ():
        variable.assign(broadcast(variable.numpy()))


def broadcast_text(text: str) -> str:
    own = np.frombuffer(os.fsencode(text), UINT8)
    return os.fsdecode(broadcast(np.resize(own, int(broadcast(np.array(own.size))))).tobytes())


def all_gather(array: Array) -> Array:
    """Return every rank's values, stacked."""
    stacked = np.repeat(array[None], place().size, 0)
    if place().launched:
        communicator().Allgather(np.array(array, order="C").reshape(-1).view(UINT8), stacked.reshape(-1).view(UINT8))
    return stacked


def add_up(array: Array) -> None:
    """Replace a contiguous array with its sum over the ranks."""
    in_place = importlib.import_module("mpi4py.MPI").IN_PLACE
    for piece in _pieces(array):
        communicator().Allreduce(in_place, piece)
