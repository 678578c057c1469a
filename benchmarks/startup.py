"""From the start of a process to the end of a model's first training step, with empty caches and with warm ones."""

import os
import subprocess
import sys
import tempfile
import time
from typing import NamedTuple

from benchmarks import workloads
from benchmarks.schedule import ROOT

STATES = ("empty caches", "warm caches")


class Start(NamedTuple):
    network: str
    row: str
    target_seconds: tuple[int, int]  # for each of the states


ON_A_GPU = {
    "startup": Start("ResNet-50", "resnet50", (15, 4)),
    "startup_densenet": Start("DenseNet-121", "densenet121", (12, 10)),
}


def measure(device, size, timeout, row="resnet50", precision="bf16"):
    with tempfile.TemporaryDirectory() as folder:
        caches = {
            name: os.path.join(folder, name) for name in ("MINIDL_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
        }
        command = [sys.executable, "-m", "benchmarks.startup", device, size, row, precision]
        for state in STATES:
            start = time.time()
            try:
                done = subprocess.run(
                    command, cwd=ROOT, env=os.environ | caches, capture_output=True, text=True, timeout=timeout
                )
            except subprocess.TimeoutExpired:
                yield state, {"error": f"timed out after {timeout:.0f} s", "log": ""}
                return
            if done.returncode:
                yield state, {"error": f"exited with status {done.returncode}", "log": done.stderr[-4000:]}
                return
            imported, built, stepped = (float(moment) - start for moment in done.stdout.split()[-3:])
            yield state, {"seconds": stepped, "imported_at": imported, "built_at": built}


def first_step(device, size, key, precision):
    imported, row = time.time(), workloads.ROWS[key]
    step, inputs = workloads.build(row.tiny() if size == "tiny" else row, device, precision)
    built = time.time()
    step(*inputs).item()
    print(imported, built, time.time())


if __name__ == "__main__":
    first_step(*sys.argv[1:])
