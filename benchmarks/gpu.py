"""Time minidl and its peers, each at its best settings, on the same work."""

import argparse
import os
import signal
import sys
import time

from benchmarks import report, schedule, startup
from benchmarks.contestants import MODULES

# For each row, the slowest to compile first: about how many GiB a step takes, and the peers that can be the best.
PLAN = {
    "densenet121": (8, ["torch-compile"]),
    "efficientnet_b0": (4, ["torch-compile"]),
    "llama": (10, ["torch-compile"]),
    "mobilenet_v2": (13, ["torch-compile"]),
    "resnet50": (13, ["torch-compile", "jax"]),
    "resnext50": (7, ["torch-compile"]),
    "convnext_tiny": (8, ["torch-compile"]),
    "vit": (11, ["torch-compile"]),
    "gpt2": (7, ["torch-compile"]),
    "resnet18_32px": (3, ["torch-compile", "jax"]),
    "resnet18": (5, ["torch-compile", "jax"]),
    "unet": (5, ["torch-compile"]),
    "unet3d": (7, ["torch-compile", "torch-graph"]),
    "custom": (3, ["torch-compile"]),
    "inference_256": (3, ["torch-compile"]),
    "inference_1": (1, ["torch-compile", "torch-graph"]),
    "lstm": (1, ["torch-graph", "torch-eager"]),  # torch.compile leaves an LSTM as it is
    "small_cnn": (1, ["torch-graph", "jax"]),
}
ORDER = ["torch-compile", "jax", "minidl", "torch-graph", "torch-eager"]  # likewise


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    add, rows = parser.add_argument, [*PLAN, *startup.ON_A_GPU]
    add("--only", nargs="+", choices=rows, default=rows, metavar="ROW", help=f"of {', '.join(rows)}")
    add("--contestants", nargs="+", choices=list(MODULES), help="run just these, on every chosen row")
    add("--all-peers", action="store_true", help="also run the peers that are known not to be the best")
    add("--json", metavar="FILE", help="keep the results here, as they arrive")
    add("--device", choices=["cuda", "cpu"], default="cuda", help="on the CPU, torch-graph is merely eager")
    add("--tiny", action="store_true", help="use very little data, to check the code; the times mean nothing")
    add("--jobs", type=int, default=max(os.cpu_count() * 3 // 4, 1), help="how many processes may run at once")
    add("--memory", type=float, default=75, metavar="GIB", help="the GPU memory that they may take together")
    add("--timeout", type=float, default=480, metavar="SECONDS", help="for one process, not counting its waits")
    return parser.parse_args(argv)


def job_for(row, contestant, device, size):
    # Only torch.compile gives way with activations alive: it compiles backward after running forward.
    held = 1 + (PLAN[row][0] if contestant.startswith("torch-compile") else 0)
    return schedule.Job(row, contestant, held, ("-m", "benchmarks.worker", row, contestant, device, size))


def jobs_for(arguments, size):
    for name in ORDER:
        for row, (_, peers) in PLAN.items():
            chosen = arguments.contestants or (MODULES if arguments.all_peers else ["minidl", *peers])
            if row in arguments.only and name in chosen:
                yield job_for(row, name, arguments.device, size)


def run(jobs, arguments):
    """Yield each job with its result, running as many at once as the cores and the GPU's memory allow."""
    spare = arguments.memory - 1.5 * max(gib for gib, _ in PLAN.values())  # the rest is for whoever has the turn
    return schedule.run(jobs, arguments.jobs, spare, arguments.timeout)


def measurements(arguments):
    size = "tiny" if arguments.tiny else "full"
    for job, result in run(jobs_for(arguments, size), arguments):
        yield job.row, job.contestant, result
    for key, start in startup.ON_A_GPU.items():
        if key in arguments.only and "minidl" in (arguments.contestants or ["minidl"]):
            for state, result in startup.measure(arguments.device, size, arguments.timeout, start.row):
                yield key, state, result


def main(argv=None):
    arguments, results = parse(argv), {}
    start, run = time.monotonic(), time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    if arguments.json:
        report.save(results, arguments.json)  # so that a bad path costs no measurement
    try:
        for row, name, result in measurements(arguments):
            results.setdefault(row, {})[name] = result | {"run": run}
            print(f"[{time.monotonic() - start:3.0f} s] {row:<18}{name:<14}{report.describe(result)}", flush=True)
            if result.get("log"):
                print(result["log"][-1500:], file=sys.stderr, flush=True)
            if arguments.json:
                report.save(results, arguments.json)
    finally:
        print(f"\n{report.table(results)}", flush=True)
    return int(any("error" in entry for entries in results.values() for entry in entries.values()))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # which ends the workers too
    sys.exit(main())
