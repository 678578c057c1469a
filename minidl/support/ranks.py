"""This process's place in a job that mpiexec or srun started, as the launcher's variables tell it, without MPI."""

import os
import re
from typing import NamedTuple

from minidl.support.errors import DeviceError

# Each launcher has a variable for the rank, the size, the local rank and the local size. These are read before Slurm's,
# because an mpiexec inside a Slurm job passes the Slurm variables of its helper processes on to every rank.
_MPIEXECS = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and its derivatives set these.
]
_OTHER_PMI = ("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE")


class Place(NamedTuple):
    """A process's rank among all of a job's processes, and its local rank among those on its host."""

    rank: int = 0
    size: int = 1
    local_rank: int = 0
    local_size: int = 1
    launched: bool = False


def place() -> Place:
    """Return this process's place. One that no launcher started is rank 0 of 1."""
    for names in _MPIEXECS:
        if names[0] in os.environ and names[2] in os.environ:
            return _read(names)
    if "SLURM_PROCID" in os.environ and (found := _under_srun()):
        return found
    for names in (_MPIEXECS[0], _OTHER_PMI):
        if names[0] in os.environ:
            return _read(names)
    if "PMIX_RANK" in os.environ:
        raise DeviceError(
            "a PMIx launcher started this process but does not say how many ranks there are, so each would train "
            "alone. Use mpiexec or srun, or unset PMIX_RANK to run alone."
        )
    return Place()


def _number(name: str, default: int) -> int:
    """Return an environment variable as a whole number."""
    text = os.environ.get(name, str(default))
    if not (text.isascii() and text.isdigit()):
        raise DeviceError(f"{name} should be a whole number from mpiexec or srun, but is {text!r}.")
    return int(text)


def _read(names: tuple[str, str, str, str]) -> Place:
    """Return the place that a launcher's four variables give."""
    defaults = Place()
    rank, size, local_rank, local_size = map(_number, names, defaults)
    return Place(rank, size, local_rank, local_size, launched=True)


def _under_srun() -> Place | None:
    """Return the place of a task of srun, or None in a batch script, which has Slurm's variables but is no rank.

    A single task, or an interactive shell, runs alone.
    """
    is_rank = "PMIX_RANK" in os.environ or "PMI_RANK" in os.environ
    if "SLURM_STEP_NUM_TASKS" not in os.environ and not is_rank:
        return None
    size = _number("PMI_SIZE", _number("SLURM_STEP_NUM_TASKS", _number("SLURM_NTASKS", 1)))
    if size == 1 or "SLURM_PTY_PORT" in os.environ:
        return Place()
    rank, local_rank = _number("PMI_RANK", _number("SLURM_PROCID", 0)), _number("SLURM_LOCALID", 0)
    return Place(rank, size, local_rank, max(_slurm_tasks_on_this_host(), local_rank + 1), launched=True)


def _slurm_tasks_on_this_host() -> int:
    """Return the number of tasks on this host, from Slurm's list for all hosts: "4(x2),3" stands for 4, 4 and 3."""
    listed = os.environ.get("SLURM_STEP_TASKS_PER_NODE") or os.environ.get("SLURM_TASKS_PER_NODE", "")
    hosts_before = _number("SLURM_NODEID", 0)
    for tasks, hosts in re.findall(r"([0-9]+)(?:\(x([0-9]+)\))?", listed):
        hosts_before -= int(hosts or 1)
        if hosts_before < 0:
            return int(tasks)
    return 1
