"""`minidl train` under a real mpiexec."""

import json
import signal
import subprocess
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.data.files import stripes
from tests.distributed import command, run
from tests.support.tiers import exhaustive_but

pytestmark = pytest.mark.thorough

# In its second epoch, the last rank does as MISHAP says.
MODEL = """
import os, signal
from minidl import distributed, layers
from minidl.training.checkpointer import Checkpointer

def after_step(self, usual=Checkpointer.after_step):
    progress, mishap = self.trainer.progress, os.environ.get("MISHAP")
    if mishap and (progress.epoch, progress.steps, distributed.rank()) == (2, 2, distributed.size() - 1):
        if mishap == "raise":
            raise MemoryError
        signal.raise_signal(getattr(signal, mishap))
    usual(self)

Checkpointer.after_step = after_step

def net(classes):
    return layers.Sequential(
        layers.Convolution(4, 3, bias=False), layers.BatchNorm(), layers.ReLU(), layers.Flatten(), layers.Dense(classes)
    )
"""


@pytest.fixture(scope="module")
def train(tmp_path_factory):
    """Batches of 10, 10 and 2 leave the third rank an empty share, and so do the 2 held-out samples."""
    folder = tmp_path_factory.mktemp("job")
    (x, y), (held_x, held_y) = stripes(22), stripes(2, seed=1)
    np.savez(folder / "data.npz", x_train=x, y_train=y, x_test=held_x, y_test=held_y)
    (folder / "net.py").write_text(MODEL)

    def arguments(out, *flags):
        usual = ["--batch-size", "10", "--epochs", "3", "--augment", "--device", "cpu", "--save-every", "0"]
        return (
            "-m",
            "minidl",
            "train",
            folder / "data.npz",
            "--model",
            folder / "net.py:net",
            "--out",
            out,
            *usual,
            *flags,
        )

    return arguments


@pytest.fixture(scope="module")
def alone(train, tmp_path_factory):
    run(None, *train(out := tmp_path_factory.mktemp("alone")))
    return outcome(out)


def outcome(folder):
    lines = map(json.loads, Path(folder, "metrics.jsonl").read_text().splitlines())
    return load_file(folder / "weights.safetensors") | {"metrics": [[x["loss"], x["accuracy"]] for x in lines]}


def assert_follows(folder, expected):
    found = outcome(folder)
    assert found.keys() == expected.keys()
    for name, value in expected.items():
        np.testing.assert_allclose(found[name], value, rtol=1e-4, atol=1e-5, err_msg=name)


@pytest.mark.parametrize("ranks", exhaustive_but([3], [2, 3]))
def test_ranks_follow_one_process_and_only_the_first_speaks(train, alone, tmp_path, ranks):
    output = run(ranks, *train(tmp_path)).stdout
    assert_follows(tmp_path, alone)
    assert output.count("epoch 3/3") == 1
    assert f"of {ranks} ranks" in output
    assert "sums over ranks" in (tmp_path / "report.html").read_text()


@pytest.mark.exhaustive
def test_batch_norm_can_keep_to_each_ranks_share(train, alone, tmp_path):
    run(2, *train(tmp_path, "--no-sync-batch-norm"))
    assert not np.allclose(outcome(tmp_path)["1.running_var"], alone["1.running_var"], rtol=1e-4)


@pytest.mark.parametrize(
    "mishap, said, resumed_on",
    [
        pytest.param("raise", "out of memory", 3, marks=pytest.mark.exhaustive),
        ("SIGKILL", "signal 9", None),
        ("SIGTERM", "interrupted, and saved", 2),
    ],
)
def test_one_ranks_mishap_ends_the_job_and_it_resumes_on_any_number(train, alone, tmp_path, mishap, said, resumed_on):
    done = run(2, *train(tmp_path), check=False, MISHAP=mishap)
    assert done.returncode
    assert (done.stdout + done.stderr).count(said) == 1
    assert "resumed after 1 epochs" in run(resumed_on, *train(tmp_path, "--resume")).stdout
    assert_follows(tmp_path, alone)


@pytest.mark.exhaustive
def test_ctrl_c_at_mpiexec_saves_the_run(train, tmp_path):
    arguments = command(2, *train(tmp_path, "--epochs", "1000000", "--save-every", "1000"))
    with subprocess.Popen(arguments, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True) as job:
        try:
            assert any("epoch 2/" in line for line in job.stdout)
            job.send_signal(signal.SIGINT)
            assert "interrupted, and saved" in job.communicate(timeout=60)[0]
        finally:
            job.kill()


def test_a_mistake_that_every_rank_meets_is_told_once(train, tmp_path):
    done = run(2, *train(tmp_path / "run", "--lr", "0"), check=False)
    assert done.returncode == 1
    assert done.stderr.count("\n") == done.stderr.count("would learn nothing") == 1


def test_without_the_extra_no_rank_trains_a_copy(train, tmp_path):
    (tmp_path / "mpi4py.py").write_text("raise ImportError('No module named mpi4py')")
    done = run(2, *train(tmp_path / "run"), check=False, PYTHONPATH=str(tmp_path))
    assert done.returncode == 1
    assert "`mpi` extra" in done.stderr
    assert not (tmp_path / "run").exists()
