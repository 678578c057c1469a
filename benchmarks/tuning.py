"""What a search costs, what a second process is spared, and how a step's time depends on the workspace limit."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time

import minidl as md
from benchmarks import report, workloads
from benchmarks.schedule import ROOT
from minidl.compiler.passes import narrow_norms
from minidl.devices.gpu.nests.with_cores import NestsWithCores
from minidl.support.sizes import format_bytes

MIB = 2**20
# The work, its precision and the limits. A CPU's workspaces are smaller, as a thread takes a few tiles at a time.
WORK = {
    "cuda": (workloads.ROWS["resnet50"], "bf16", [MIB, 4 * MIB, 8 * MIB, 64 * MIB, 1024 * MIB]),
    "cpu": (workloads.ROWS["resnet18"]._replace(batch=32), "fp32", [0, MIB // 4, MIB, 8 * MIB, 1024 * MIB]),
}
ROUNDS, ROUND_SECONDS = 5, 0.1


def convolutions(plan):
    return [launch for launch in plan.launches if launch.op.startswith("Conv")]


def keep_convolutions_whole(device):
    """So that every limit has the same convolutions to choose algorithms for, each in a launch of its own."""
    narrow_norms.pays = lambda product, device: False
    device.selector.solvers = [solver for solver in device.selector.solvers if not isinstance(solver, NestsWithCores)]


def first_step(device, row, precision):
    """Run in a process of its own."""
    keep_convolutions_whole(device)
    step, inputs = workloads.build(row, device, precision)
    with md.settings(prefer="autotune"):
        step(*inputs).item()
        finished, plan = time.time(), step.explain(*inputs)
    budget, choices = device.selector.budget, [launch.algorithm for launch in convolutions(plan)]
    return {"finished": finished, "searches": budget.searches, "search_seconds": budget.spent, "choices": choices}


def in_new_process(arguments):
    command = [sys.executable, "-m", "benchmarks.tuning", "--first-step", "--device", arguments.device]
    start = time.time()
    result = json.loads(subprocess.check_output(command + ["--tiny"] * arguments.tiny, cwd=ROOT))
    return result | {"seconds": result.pop("finished") - start}


def step_seconds(device, step, inputs, rounds=ROUNDS):
    times, steps = [], 1
    for _ in range(rounds + 1):  # the first binds and captures
        start = time.perf_counter()
        for _ in range(steps):
            step(*inputs)
        device.synchronize()
        times.append((time.perf_counter() - start) / steps)
        steps = max(round(ROUND_SECONDS / min(times)), 1)
    return sorted(times[1:])[rounds // 2]


def under_limits(device, row, precision, limits):
    """Each case with its times, from the choices that the one search stored."""
    keep_convolutions_whole(device)
    selector, (step, inputs) = device.selector, workloads.build(row, device, precision)
    cases = [(limit, sliced, False) for limit in limits for sliced in (True, False)]
    timed = {}
    for limit, sliced, alone in cases + [(limits[-1], False, True)] * device.asynchronous:
        selector.micro_batching = sliced
        if alone:  # which takes a search of its own, as a search checks only its winners
            ours = "cudnn Thin", "cuda Stem", "cuda HopperFilterGradient"
            selector.solvers = [solver for solver in selector.solvers if solver.name not in ours]
            os.environ["MINIDL_CACHE_DIR"] += "/alone"
        selector.forget()
        with md.settings(prefer="autotune", workspace_byte_limit=limit):
            fresh = md.compile(step.__wrapped__)
            choices = tuple(launch.algorithm for launch in convolutions(fresh.explain(*inputs)))
            if choices not in timed:
                seconds = sum(launch.seconds for launch in convolutions(fresh.explain(*inputs, profile=True)))
                timed[choices] = {"convolutions_ms": 1e3 * seconds, "ms": 1e3 * step_seconds(device, fresh, inputs)}
        yield {"limit": limit, "micro_batching": sliced, "cudnn_alone": alone} | timed[choices]


def measure(arguments, device, row, precision, limits):
    first, second = in_new_process(arguments), in_new_process(arguments)
    same = first.pop("choices") == second.pop("choices")
    for name, each in (("first", first), ("second", second)):
        searched = f"{each['searches']} searches in {each['search_seconds']:.1f} s"
        print(f"{name} process: {searched}, first step done at {each['seconds']:.1f} s", flush=True)
    print(f"their choices are {'the same' if same else 'DIFFERENT'}")
    title = f"{row.title}, batch {row.batch}, {precision}"
    results = {"title": title, "versions": device.describe(), "first": first, "second": second, "same_choices": same}
    for case in under_limits(device, row, precision, limits):
        results.setdefault("limits", []).append(case)
        kind = "cuDNN alone" if case["cudnn_alone"] else "micro-batching" if case["micro_batching"] else "whole batches"
        times = f"step {case['ms']:8.2f} ms, convolutions {case['convolutions_ms']:8.2f} ms"
        print(f"{format_bytes(case['limit']):>10}  {kind:<15} {times}", flush=True)
        if arguments.json:
            report.save(results, arguments.json)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=list(WORK), default="cuda")
    parser.add_argument("--json", metavar="FILE", help="keep the results here, for benchmarks.tuning_chart")
    parser.add_argument("--cache", metavar="FOLDER", help="the cache folder to use (default: an empty one)")
    parser.add_argument("--tiny", action="store_true", help="use very little data, to check the code")
    parser.add_argument("--first-step", action="store_true", help=argparse.SUPPRESS)
    arguments = parser.parse_args(argv)
    row, precision, limits = WORK[arguments.device]
    row = row.tiny() if arguments.tiny else row
    if arguments.first_step:
        print(json.dumps(first_step(md.device(arguments.device), row, precision)))
        return
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MINIDL_CACHE_DIR=arguments.cache or folder, MINIDL_TUNING_DB="")
        measure(arguments, md.device(arguments.device), row, precision, limits)


if __name__ == "__main__":
    main()
