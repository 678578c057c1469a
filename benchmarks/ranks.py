"""Data parallelism: two one-thread CPU ranks beside one, or one GPU's buckets and a projection for many from them."""

import argparse
import itertools
import json
import os
import statistics
import subprocess
import sys

import minidl as md
from benchmarks import workloads
from benchmarks.schedule import ROOT
from benchmarks.tuning import step_seconds
from minidl.support.sizes import format_bytes

CPU_BATCH, CPU_ROUNDS, CPU_TARGET = 32, 3, 1.7
# Assumed, not measured: for so many GPUs, the bytes a second that each can send round a ring, and a bucket's latency.
NETWORKS = {8: (200e9, 30e-6), 64: (40e9, 150e-6)}


def cpu_rank():
    row = workloads.ROWS["resnet18"]._replace(batch=CPU_BATCH // md.distributed.size())
    step, inputs = workloads.build(row, "cpu", "fp32", wrap=md.distributed.DataParallel)
    return step_seconds(md.device("cpu"), step, inputs, rounds=3)


def gpu_rank():
    device, row = md.device("cuda"), workloads.ROWS["resnet50"]
    alone = step_seconds(device, *workloads.build(row, device))
    step, inputs = workloads.build(row, device, wrap=md.distributed.DataParallel)
    launches = step.explain(*inputs, profile=True).launches
    working = [0 if launch.engine == "nccl" else launch.seconds for launch in launches]
    timeline = zip(itertools.accumulate(working), launches, strict=True)
    buckets = [(ready, launch.workspace_bytes, launch.seconds) for ready, launch in timeline if launch.engine == "nccl"]
    return {"alone": alone, "wrapped": step_seconds(device, step, inputs), "buckets": buckets}


def job(ranks, device, **variables):
    command = [sys.executable, "-m", "benchmarks.ranks", "--worker", "--device", device]
    launcher = ["mpiexec", "-n", str(ranks)] if ranks else []
    return json.loads(
        subprocess.check_output(launcher + command, cwd=ROOT, env=os.environ | variables).splitlines()[-1]
    )


def on_the_cpu():
    rounds = [[job(ranks, "cpu", MINIDL_THREADS="1") for ranks in (None, 2)] for _ in range(CPU_ROUNDS)]
    one, two = map(statistics.median, zip(*rounds, strict=True))
    print(f"ResNet-18, batch {CPU_BATCH}: one process {one:.3f} s a step, two ranks {two:.3f} s")
    print(f"{one / two:.2f}× as fast (target {CPU_TARGET}×)")


def last_sum_ends(buckets, gpus, bandwidth, latency):
    """Buckets go one after another, each when it is ready. A ring sends nearly twice its bytes."""
    end = 0.0
    for ready, nbytes, copying in buckets:
        end = max(end, ready) + copying + (gpus > 1) * latency + 2 * (gpus - 1) / gpus * nbytes / bandwidth
    return end


def on_the_gpu():
    found = job(1, "cuda")
    print(f"ResNet-50, batch 256: {1e3 * found['alone']:.2f} ms alone, {1e3 * found['wrapped']:.2f} ms as one rank")
    for ready, nbytes, copying in found["buckets"]:
        print(
            f"  a bucket of {format_bytes(nbytes):>9} is ready at {1e3 * ready:6.2f} ms and takes {1e3 * copying:.3f}"
        )
    for gpus, network in NETWORKS.items():
        added = last_sum_ends(found["buckets"], gpus, *network) - last_sum_ends(found["buckets"], 1, *network)
        seconds = found["wrapped"] + added
        print(f"projected for {gpus} GPUs: {1e3 * seconds:.2f} ms, {gpus * found['alone'] / seconds:.1f}× one")


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--worker", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    if not arguments.worker:
        return on_the_cpu() if arguments.device == "cpu" else on_the_gpu()
    result = cpu_rank() if arguments.device == "cpu" else gpu_rank()
    if md.distributed.rank() == 0:
        print(json.dumps(result))


if __name__ == "__main__":
    main()
