"""Starting real MPI jobs."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
MPIEXEC = shutil.which("mpiexec", path=os.pathsep.join([sysconfig.get_path("scripts"), os.environ["PATH"]]))


def command(ranks, *arguments):
    """Python with these arguments, on so many ranks, or with None not under mpiexec."""
    if ranks and not MPIEXEC:
        pytest.skip("needs mpiexec")
    return [*([MPIEXEC, "-n", str(ranks)] if ranks else []), sys.executable, *map(str, arguments)]


def run(ranks, *arguments, check=True, cwd=ROOT, **variables):
    done = subprocess.run(
        command(ranks, *arguments), cwd=cwd, env=os.environ | variables, capture_output=True, text=True, timeout=120
    )
    assert not (check and done.returncode), done.stdout + done.stderr
    return done
