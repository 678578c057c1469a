"""DeepBench's convolutions on the GPU: minidl's `autotune` beside PyTorch's `cudnn.benchmark`, in GPU time.

Both get channels-last operands, and fp32 is really fp32 for both. Each one's choice is repeated in a CUDA graph, so
that Python's time does not count. Workers share the searching, but only one at a time runs anything on the GPU.
"""

import argparse
import multiprocessing
import os
import random
import statistics
import tempfile
import time
import types
from contextlib import contextmanager

import minidl as md
from benchmarks import deepbench, report
from minidl.core.device import Step, in_order
from minidl.core.settings import current_scope
from minidl.ir.dtypes import BFLOAT16, FLOAT32
from minidl.tuning import search
from minidl.tuning.measure import scratch

DTYPES = {"bf16": BFLOAT16, "fp32": FLOAT32}
GRAPH_SECONDS, MOST_REPEATS, ROUNDS = 3e-3, 50, 3
lock, waited = None, 0.0


@contextmanager
def turn(synchronize):
    global waited
    asked = time.monotonic()
    with lock:
        waited += time.monotonic() - asked
        yield
        synchronize()


def start_worker(shared):
    """Make every use of minidl's device wait for its turn, and have PyTorch load its libraries."""
    import torch

    global lock
    lock, device = shared, md.device("cuda")
    for name in ("write", "read", "copy", "time_each"):
        setattr(device, name, turn(device.synchronize)(getattr(device, name)))
    search.time = types.SimpleNamespace(monotonic=lambda: time.monotonic() - waited)  # or waits use up its budget
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    torch.cuda.set_stream(torch.cuda.Stream())  # the default stream cannot be captured
    for precision in DTYPES:
        for call in torch_calls(deepbench.Shape((2, 8, 8, 8), (8, 8, 3, 3), (1, 1), (1, 1)), precision):
            call()


def torch_calls(shape, precision):
    import torch

    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    sizes = shape.images, shape.filter, shape.problems()["forward"].outputs[0].shape
    x, w, dy = (torch.empty(n, dtype=dtype, device="cuda", memory_format=torch.channels_last).normal_() for n in sizes)
    return deepbench.torch_calls(shape, x, w, dy)


def torch_graph(call, repeats):
    import torch

    graph = torch.cuda.CUDAGraph()
    graph.capture_begin()
    for _ in range(repeats):
        call()
    graph.capture_end()
    return graph.replay


def seconds_each(replays, repeats, synchronize):
    times = [[] for _ in replays]
    for _ in range(ROUNDS):
        for replay, own in zip(replays, times, strict=True):
            start = time.perf_counter()
            replay()
            synchronize()
            own.append((time.perf_counter() - start) / repeats)
    return [min(own) for own in times]


def contest(case):
    import torch

    (shape, precision), device, results = case, md.device("cuda"), {}
    with md.settings(precision=precision, prefer="autotune"):
        choices = [device.choose(problem, current_scope()) for problem in shape.problems(DTYPES[precision]).values()]
    with turn(torch.cuda.synchronize):
        for choice, call in zip(choices, torch_calls(shape, precision), strict=True):
            problem = choice.problem
            *inputs, output = (scratch(device, spec) for spec in (*problem.inputs, *problem.outputs))
            workspace = device.allocate(choice.workspace_bytes)
            launch = device.bind(choice, inputs, [output], workspace)
            repeats = min(max(int(GRAPH_SECONDS / device.time_each([launch] * 2)[1]), 1), MOST_REPEATS)
            call()  # which is when PyTorch searches
            graphs = device.capture([Step(in_order([launch] * repeats), [], [])]), torch_graph(call, repeats)
            ours, theirs = seconds_each(graphs, repeats, torch.cuda.synchronize)
            results[problem.op.direction] = {"minidl": ours, "torch": theirs, "algorithm": choice.algorithm}
    return precision, str(shape), results


def summary(results):
    for precision, by_shape in results.items():
        ratios = [each["torch"] / each["minidl"] for shape in by_shape.values() for each in shape.values()]
        if ratios:
            mean, spread = statistics.geometric_mean(ratios), f"{min(ratios):.2f} to {max(ratios):.2f}"
            yield f"{precision}: {mean:.3f}× as fast as PyTorch over {len(ratios)} problems ({spread}); target 1"


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", metavar="FILE", help="keep the results here, as they arrive")
    parser.add_argument("--jobs", type=int, default=max(os.cpu_count() // 2, 1), help="how many workers search at once")
    arguments, results = parser.parse_args(argv), {precision: {} for precision in DTYPES}
    cases = [(shape, precision) for shape in dict.fromkeys(deepbench.shapes()) for precision in DTYPES]
    random.Random(0).shuffle(cases)  # so that a run cut short is a fair sample
    spawning = multiprocessing.get_context("spawn")
    with tempfile.TemporaryDirectory() as folder:
        os.environ.update(MINIDL_CACHE_DIR=folder, MINIDL_TUNING_DB="", MINIDL_TUNING_SECONDS="100000")
        with spawning.Pool(arguments.jobs, start_worker, [spawning.RLock()]) as pool:
            for precision, shape, measured in pool.imap_unordered(contest, cases):
                results[precision][shape] = measured
                if arguments.json:
                    report.save(results, arguments.json)
    print(*summary(results), sep="\n")


if __name__ == "__main__":
    main()
