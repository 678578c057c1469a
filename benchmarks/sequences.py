"""How long the LSTM row takes to compile for 10 steps and for 1,000: `python -m benchmarks.sequences cuda bf16`.

Each length has a process of its own, with empty caches. The time is the first call's, less that of a later one.
"""

import os
import subprocess
import sys
import tempfile
import time

from benchmarks import workloads
from benchmarks.schedule import ROOT

LENGTHS = (10, 1000)


def seconds_to_compile(device, precision, length):
    step, inputs = workloads.build(workloads.ROWS["lstm"]._replace(size=length), device, precision)
    times = []
    for _ in range(2):
        start = time.perf_counter()
        step(*inputs).item()
        times.append(time.perf_counter() - start)
    return times[0] - times[1]


def main(device="cuda", precision="bf16", length=None):
    if length is not None:
        print(f"{length} steps in {precision}: {seconds_to_compile(device, precision, int(length)):.2f} s")
        return
    for length in LENGTHS:
        with tempfile.TemporaryDirectory() as folder:
            caches = {name: os.path.join(folder, name) for name in ("MINIDL_CACHE_DIR", "CUDA_CACHE_PATH")}
            command = [sys.executable, "-m", "benchmarks.sequences", device, precision, str(length)]
            subprocess.run(command, cwd=ROOT, env=os.environ | caches, check=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
