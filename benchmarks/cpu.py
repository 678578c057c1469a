"""Time minidl and its peers on the CPU: float32, the same weights, the same threads (MINIDL_THREADS sets them all).

Each contestant has a process of its own. They take turns, and the others are stopped meanwhile, so that no thread pool
spins in another's time. The peers are timed with glibc keeping freed memory, which spares them page faults.
"""

import argparse
import signal
import statistics
import sys
from typing import NamedTuple

import numpy as np

from benchmarks import report, schedule, startup, workloads


class Row(NamedTuple):
    work: workloads.Row
    targets: dict  # the speed-up that is wanted over each peer; None where it is only reported
    ours: str = "minidl"
    leaner: bool = False  # whether it must also take less memory than every peer


_SMALL, _RESNET = workloads.ROWS["small_cnn"], workloads.ROWS["resnet18"]._replace(batch=32)
_INFERENCE = _RESNET._replace(title="ResNet-18 inference", training=False)
_SERVERS = {"onnxruntime": 1, "torch-eager": None, "torch-compile": None}
_SMALL_GPT = workloads.Row("Small GPT training, 256 characters", "small_gpt", 8, 256, None, classes=96)


def _over_both(target):
    return {"torch-eager": target, "torch-compile": target}


ROWS = {
    "small_cnn": Row(_SMALL, {"torch-eager": 2.5, "torch-compile": 1}),
    "small_cnn_eager": Row(_SMALL._replace(title="Small CNN training, eager"), {"torch-eager": 1}, "minidl-eager"),
    "resnet18": Row(_RESNET, _over_both(2.3), leaner=True),
    "mobilenet_v2": Row(workloads.ROWS["mobilenet_v2"]._replace(batch=32), _over_both(1.5)),
    "convnext_tiny": Row(workloads.ROWS["convnext_tiny"]._replace(batch=8), _over_both(1.5)),
    "small_gpt": Row(_SMALL_GPT, _over_both(1.3)),
    "unet": Row(workloads.ROWS["unet"]._replace(batch=8, size=128), {"torch-eager": 1, "torch-compile": None}),
    "lstm": Row(workloads.ROWS["lstm"], {"torch-eager": None}),
    "inference_1": Row(_INFERENCE._replace(batch=1), _SERVERS),
    "inference_32": Row(_INFERENCE, _SERVERS),
}
PEERS = ["torch-eager", "torch-compile", "onnxruntime"]
STARTUP_SECONDS = {"empty caches": 3, "warm caches": 1}


def parse(argv):
    parser = argparse.ArgumentParser(description=__doc__)
    add, rows = parser.add_argument, [*ROWS, "startup"]
    add("--only", nargs="+", choices=rows, default=rows, metavar="ROW", help=f"of {', '.join(rows)}")
    add("--peers", nargs="*", choices=PEERS, default=PEERS, help="leave out the others")
    add("--json", metavar="FILE", help="keep the results here, as they arrive")
    add("--rounds", type=int, default=5, help="turns for each contestant; the median counts")
    add("--seconds", type=float, default=0.5, help="the least length of a turn")
    add("--tiny", action="store_true", help="use very little data, to check the code; the times mean nothing")
    add("--timeout", type=float, default=600, metavar="SECONDS", help="for a contestant's compiling, or one turn")
    arguments = parser.parse_args(argv)
    if arguments.rounds < 1:
        parser.error("there is at least one round")
    return arguments


def contest(key, names, arguments):
    """Each contestant's measurements, or its error."""
    entries, workers = {name: {"rounds_ms": []} for name in names}, {}

    def hear(name):
        worker = workers[name]
        message = worker.read() if worker.connection.poll(arguments.timeout) else worker.failure("timed out")
        worker.signal(signal.SIGSTOP)
        entries[name] |= message

    def turn(name, seconds):
        if "error" not in entries[name]:
            workers[name].signal(signal.SIGCONT)
            workers[name].tell(seconds)
            hear(name)

    try:
        for name in names:
            command = ("-m", "benchmarks.contestants.on_cpu", key, name, "tiny" if arguments.tiny else "full")
            workers[name] = schedule.Worker(schedule.Job(key, name, 0, command))
            hear(name)
        for name in names * arguments.rounds:
            turn(name, arguments.seconds)
            entries[name]["rounds_ms"].append(entries[name].get("ms"))
        for name in names:
            turn(name, None)
    finally:
        for worker in workers.values():
            worker.end()
    for entry in (entry for entry in entries.values() if "error" not in entry):
        entry["ms"] = statistics.median(entry["rounds_ms"])
    return entries


def verdicts(row, entries):
    ours = entries[row.ours]
    for name, target in row.targets.items():
        if name in entries and "error" not in ours and "error" not in (peer := entries[name]):
            ratio = peer["ms"] / ours["ms"]
            text = f"{ratio:.2f}× as fast as {name}" + (_outcome(f"{target}×", ratio >= target) if target else "")
            if ours["peak_bytes"] and peer["peak_bytes"]:
                share = ours["peak_bytes"] / peer["peak_bytes"]
                text += f", in {share:.2f}× its memory" + _outcome("below 1×", share < 1) * row.leaner
            # The frameworks draw different dropout masks, which move a first loss by a little.
            tolerance = (0.02 if row.work.training else 1e-3) * np.abs(peer["first"]).max()
            yield text + ", BUT THEIR RESULTS DIFFER" * (not np.allclose(ours["first"], peer["first"], 0, tolerance))


def _outcome(target, met):
    return f" (target {target}: {'met' if met else 'MISSED'})"


def section(key, entries):
    lines = [f"{name:<14}{report.describe(entry)}" for name, entry in entries.items()]
    if key == "startup":
        title = "Process start to the end of the small CNN's first step"
        for n, (state, entry) in enumerate(entries.items()):
            lines[n] += _outcome(f"{STARTUP_SECONDS[state]} s", entry.get("seconds", np.inf) <= STARTUP_SECONDS[state])
    else:
        title = f"{ROWS[key].work.title}, batch {ROWS[key].work.batch}"
        lines += verdicts(ROWS[key], entries)
    return "\n  ".join([title, *lines])


def main(argv=None):
    arguments, results = parse(argv), {}
    if arguments.json:
        report.save(results, arguments.json)  # so that a bad path costs no measurement
    for key in arguments.only:
        if key == "startup":
            size = "tiny" if arguments.tiny else "full"
            results[key] = dict(startup.measure("cpu", size, arguments.timeout, "small_cnn", "fp32"))
        else:
            peers = [name for name in ROWS[key].targets if name in arguments.peers]
            results[key] = contest(key, [ROWS[key].ours, *peers], arguments)
        print(section(key, results[key]), flush=True)
        for log in filter(None, (entry.get("log") for entry in results[key].values())):
            print(log[-1500:], file=sys.stderr, flush=True)
        if arguments.json:
            report.save(results, arguments.json)
    entries = [entry for entries in results.values() for entry in entries.values()]
    print("", *sorted({entry["versions"] for entry in entries if "versions" in entry}), sep="\n")
    return int(any("error" in entry for entry in entries))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit("terminated"))  # which ends the workers too
    sys.exit(main())
