"""This process's place in a job that mpiexec started, as the launcher's variables tell it. MPI itself is not loaded."""

import os
from typing import NamedTuple

from minidl.core.errors import DeviceError

_VARIABLES = [
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK", "OMPI_COMM_WORLD_LOCAL_SIZE"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),  # MPICH and those derived from it
]


class Place(NamedTuple):
    rank: int = 0
    size: int = 1
    local_rank: int = 0  # among the ranks on this host
    local_size: int = 1
    launched: bool = False


def place() -> Place:
    for names in _VARIABLES:
        if names[0] in os.environ:
            texts = [os.environ.get(name, str(default)) for name, default in zip(names, Place(), strict=False)]
            if not all(text.isascii() and text.isdigit() for text in texts):
                raise DeviceError(f"{', '.join(names)} should be whole numbers from mpiexec, but are {texts}.")
            rank, size, local_rank, local_size = map(int, texts)
            return Place(rank, size, local_rank, local_size, launched=True)
    return Place()
