"""A process's place in a job, from the variables that each launcher sets."""

import pytest

import minidl as md
from minidl.support.ranks import Place, place

STEP = "SLURM_PROCID=9 SLURM_NTASKS=11 SLURM_STEP_NUM_TASKS=11 SLURM_LOCALID=1 SLURM_NODEID=2"
STEP += " SLURM_STEP_TASKS_PER_NODE=4(x2),3"
ONE_TASK = "SLURM_PROCID=0 SLURM_NTASKS=1 SLURM_STEP_NUM_TASKS=1 SLURM_LOCALID=0"
OPEN_MPI = "OMPI_COMM_WORLD_RANK=5 OMPI_COMM_WORLD_SIZE=8 OMPI_COMM_WORLD_LOCAL_RANK=1 OMPI_COMM_WORLD_LOCAL_SIZE=4"
MPICH = "PMI_RANK=5 PMI_SIZE=8 MPI_LOCALRANKID=1 MPI_LOCALNRANKS=4"


def place_under(variables, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr("os.environ", dict(each.split("=") for each in variables.split()))
        return place()


@pytest.mark.parametrize(
    ("variables", "expected"),
    [
        pytest.param("", Place(), id="alone"),
        pytest.param(f"{OPEN_MPI} PMIX_RANK=5", Place(5, 8, 1, 4, True), id="Open MPI"),
        pytest.param(MPICH, Place(5, 8, 1, 4, True), id="MPICH"),
        pytest.param(f"{MPICH} {ONE_TASK}", Place(5, 8, 1, 4, True), id="MPICH in a Slurm job"),
        pytest.param(f"{OPEN_MPI} {STEP}", Place(5, 8, 1, 4, True), id="Open MPI in a Slurm job"),
        pytest.param(f"{STEP} PMI_RANK=9 PMI_SIZE=11", Place(9, 11, 1, 3, True), id="srun with PMI2"),
        pytest.param(f"{STEP} PMIX_RANK=9", Place(9, 11, 1, 3, True), id="srun with PMIx"),
        pytest.param(STEP.replace("NODEID=2", "NODEID=1"), Place(9, 11, 1, 4, True), id="srun"),
        pytest.param(f"{ONE_TASK} PMIX_RANK=0", Place(), id="srun of one task"),
        pytest.param(f"{STEP} SLURM_PTY_PORT=4000", Place(), id="a shell under srun"),
        pytest.param("SLURM_PROCID=0 SLURM_NTASKS=8 SLURM_LOCALID=0", Place(), id="a batch script"),
    ],
)
def test_each_launcher_gives_the_rank_and_the_local_rank(variables, expected, monkeypatch):
    assert place_under(variables, monkeypatch) == expected


@pytest.mark.parametrize(("variables", "told"), [("PMIX_RANK=1", "train alone"), ("PMI_RANK=one", "PMI_RANK")])
def test_a_place_that_cannot_be_known_is_an_error(variables, told, monkeypatch):
    with pytest.raises(md.MinidlError, match=told):
        place_under(variables, monkeypatch)
