"""A training step's time against its memory limit: `python -m benchmarks.memory cuda`, or `cpu`.

On a GPU the steps are ResNet-50's and ViT-B/16's in bf16, and the peak is what the device's pool holds. On the CPU the
step is that of a plain stack of convolution, norm, dropout and SiLU. `--torch` adds torch.compile at several values of
its `activation_memory_budget`, which takes two minutes, and `--chart FILE.svg` draws the results.
"""

import argparse
import gc
import statistics
import time
from typing import NamedTuple

import numpy as np

import minidl as md
from benchmarks import gpu, report, workloads
from minidl import layers

GIB = 2**30
TARGETS = {5 * GIB: 1.25, 7 * GIB // 2: 1.45}  # For each limit on a GPU, the most time over that with no limit.
STACK_SHARE, STACK_TARGET = 0.6, 1.35
BUDGETS = (1.0, 0.6, 0.35, 0.15)


class Point(NamedTuple):
    peak_bytes: int
    ms: float


def milliseconds(step, synchronize, steps=4, rounds=3):
    """The median round's time for one step."""
    times = []
    for _ in range(rounds):
        synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            step()
        synchronize()
        times.append(1e3 * (time.perf_counter() - start) / steps)
    return statistics.median(times)


def measured(function, inputs, limit, device):
    """Print and return the peak and the time of a step under a limit, with its plan."""
    gc.collect()
    device.release_unused_memory()  # Or a small buffer would be cut from the last step's arena, and keep all of it.
    step, start = md.compile(function, memory_limit=limit), time.perf_counter()
    plan = step.explain(*inputs)
    seconds = time.perf_counter() - start
    device.release_unused_memory()
    step(*inputs)
    device.synchronize()
    device.release_unused_memory()  # From here on, what the pool holds is its high-water mark.
    ms = milliseconds(lambda: step(*inputs), device.synchronize)
    peak = device.runtime.pool.total_bytes() if device.asynchronous else plan.peak_bytes
    print(
        f"  limit {'none' if limit is None else f'{limit / GIB:.3f}':>5}: peak {peak / GIB:.3f} GiB, planned "
        f"{plan.peak_bytes / GIB:.3f}; {ms:.2f} ms; {sum(each.recomputed for each in plan.launches)} repeats, "
        f"estimated {plan.recompute_cost:+.0%}; traced and planned in {seconds:.1f} s; loss {step(*inputs).item():.3f}",
        flush=True,
    )
    return Point(peak, ms)


def limited(step, inputs, device, targets):
    """Return the points of a step with no limit, and with each of those that `targets(peak)` gives."""
    points = [measured(step, inputs, None, device)]
    for limit, target in targets(points[0].peak_bytes).items():
        try:
            points.append(measured(step, inputs, limit, device))
        except MemoryError as error:
            print(f"    MISSED: {error}", flush=True)
            continue
        ratio = points[-1].ms / points[0].ms
        verdict = "met" if ratio <= target and points[-1].peak_bytes <= limit else "MISSED"
        print(f"    {ratio:.2f}× the time" + (f", at most {target}×: {verdict}" if target < np.inf else ""), flush=True)
    return points


def stack(device, depth=12, width=32, shape=(32, 3, 64, 64)):
    def block():
        return layers.Convolution(width, 3, padding=1), layers.BatchNorm(), layers.Dropout(0.1), layers.SiLU()

    body = [layer for _ in range(depth) for layer in block()]
    model = layers.Sequential(*body, layers.GlobalAveragePooling(), layers.Flatten(), layers.Dense(10))
    model.to_device(device).setup(shape[1:])
    sgd, generator = md.optim.SGD(model.parameters(), workloads.LR, workloads.MOMENTUM), np.random.default_rng(0)

    def step(images, labels):
        with md.Tape() as tape:
            loss = md.ops.cross_entropy(model(images), labels)
        sgd.step(tape.gradients(loss))
        return loss

    arrays = generator.standard_normal(shape, np.float32), generator.integers(10, size=shape[0])
    return step, [md.tensor(array, device) for array in arrays]


def peer_jobs(rows, budgets):
    """Return a job for torch.compile on each row at each budget."""
    return [gpu.job_for(row, f"torch-compile@{budget}", "cuda", "full") for row in rows for budget in budgets]


def with_torch(rows, budgets):
    """Yield each row's title with a point of torch.compile's. The budgets compile side by side."""
    for job, result in gpu.run(peer_jobs(rows, budgets), gpu.parse([])):
        print(f"  {job.row:<12}{job.contestant:<20}{report.describe(result)}", flush=True)
        if "error" not in result:
            yield title_of(job.row), Point(result["peak_bytes"], result["ms"])


def title_of(name):
    row = workloads.ROWS[name]
    return f"{row.title}, batch {row.batch}"


def draw(results, path):
    from matplotlib.figure import Figure

    from benchmarks.chart import STYLES, save

    figure = Figure((4 * len(results), 3.2), layout="constrained")
    for axes, (title, curves) in zip(figure.subplots(1, len(results), squeeze=False)[0], results.items(), strict=True):
        for name, points in curves.items():
            peaks, times = zip(*sorted(points, key=lambda point: point.ms), strict=True)
            axes.plot(np.array(peaks) / GIB, times, "o-", label=STYLES[name][0], color=STYLES[name][1])
        axes.set(title=title, xlabel="Peak memory (GiB)", ylabel="Step (ms)", xlim=0, ylim=0)
        axes.spines[["top", "right"]].set_visible(False)
        axes.legend(frameon=False, loc="lower left")
    save(figure, path)


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device", nargs="?", default="cuda")
    parser.add_argument("--only", nargs="+", default=["resnet50", "vit"], choices=workloads.ROWS, help="on a GPU")
    parser.add_argument("--limits", nargs="+", type=float, default=[], metavar="GIB", help="more limits, on a GPU")
    parser.add_argument("--torch", nargs="*", type=float, metavar="BUDGET", help=f"(default budgets: {BUDGETS})")
    parser.add_argument("--json", metavar="FILE", help="keep each curve's peaks and times here")
    parser.add_argument("--chart", metavar="FILE")
    given = parser.parse_args(argv)
    device, results = md.device(given.device), {}
    print(device.describe())
    if not device.asynchronous:
        print(title := "Convolution, norm, dropout and SiLU, 12 deep")
        points = limited(*stack(device), device, lambda peak: {int(STACK_SHARE * peak): STACK_TARGET})
        results[title] = {"minidl": points}
    targets = {int(limit * GIB): np.inf for limit in given.limits} | TARGETS
    for name in given.only if device.asynchronous else ():
        print(title := title_of(name))
        gc.collect()
        device.release_unused_memory()  # Or these weights would be cut from the last row's arena, and keep all of it.
        step, inputs = workloads.build(workloads.ROWS[name], device)
        results[title] = {"minidl": limited(step.__wrapped__, inputs, device, lambda peak: targets)}
        del step, inputs
    if given.torch is not None and device.asynchronous:
        device.release_unused_memory()
        for title, point in with_torch(given.only, given.torch or BUDGETS):
            results[title].setdefault("torch-compile", []).append(point)
    if given.json:
        report.save(results, given.json)
    if given.chart:
        draw(results, given.chart)


if __name__ == "__main__":
    main()
