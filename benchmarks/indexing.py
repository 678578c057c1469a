"""Times sorting, top_k, running sums and the gradients of indexing: minidl compiled, against PyTorch.

python -m benchmarks.indexing [--device cuda] [--only sort] [--deterministic]

On the CPU both have one thread, and the figure is the processor time of a call. On a GPU it is the time of a captured
graph, so neither pays for Python.
"""

import argparse
import functools
import os
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch

import minidl as md
from minidl import ops
from minidl.core.device import Launch, OnHost, Step, in_order
from minidl.support.text import table

ROUNDS, REPEATS = 5, 10


class Case(NamedTuple):
    name: str
    ours: Callable[..., Any]
    theirs: Callable[..., Any]
    arrays: tuple[np.ndarray, ...]


def gradient_case(name: str, ours: Callable[..., Any], theirs: Callable[..., Any], x: Any, *indices: Any) -> Case:
    """Return the case that indexes `x`, and takes the gradient from that of the result."""

    def our_step(x: md.Tensor, seed: md.Tensor, *indices: md.Tensor) -> Any:
        with md.Tape() as tape:
            tape.watch(x)
            y = ours(x, *indices)
        return y, tape.gradients(y, [x], seed=seed)[x]

    def their_step(x: torch.Tensor, seed: torch.Tensor, *indices: torch.Tensor) -> Any:
        y = theirs(x := x.detach().requires_grad_(), *indices)
        return y, *torch.autograd.grad(y, x, seed)

    seed = np.ones(theirs(*map(torch.from_numpy, (x, *indices))).shape, np.float32)
    return Case(f"gradient of {name}", our_step, their_step, (x, seed, *indices))


def cases(on_gpu: bool) -> Iterator[Case]:
    random = np.random.default_rng(0)

    def normal(*shape: int) -> np.ndarray:
        return random.standard_normal(shape, np.float32)

    for *shape, k in [(8, 50257, 50), (1, 10**6, 1000), (1024, 1000, 5), (16384, 8, 2), *[(256, 50257, 50)] * on_gpu]:
        yield Case(f"top_k, k = {k}", lambda x, k=k: ops.top_k(x, k), lambda x, k=k: x.topk(k), (normal(*shape),))
    for shape in [[8, 50257], [10**6], [512, 1024], [16384, 24], *[[2**24]] * on_gpu]:
        yield Case("sort", lambda x: (ops.sort(x), ops.argsort(x)), lambda x: x.sort(stable=True), (normal(*shape),))
    yield Case("argsort of int64", ops.argsort, lambda x: x.argsort(stable=True), (random.integers(10**9, size=10**6),))
    for shape, axis in [([2**22], 0), ([512, 4096], 1), ([4096, 512], 0)]:
        yield Case(
            f"cumsum, axis {axis}", lambda x, a=axis: ops.cumsum(x, a), lambda x, a=axis: x.cumsum(a), (normal(*shape),)
        )
    for shape, count in [([8, 50257], 50), ([1024, 1000], 1), ([512, 1024], 1024)]:
        x, indices = normal(*shape), random.integers(shape[1], size=(shape[0], count))
        yield gradient_case("take_along_axis", ops.take_along_axis, lambda x, i: x.gather(1, i), x, indices)
    for shape, count in [([50000, 64], 200_000), ([10**5], 10**6), ([4, 128], 50_000)]:
        x, indices = normal(*shape), random.integers(shape[0], size=count)
        yield gradient_case("take", lambda x, i: ops.take(x, i, 0), lambda x, i: x.index_select(0, i), x, indices)
    x, tokens = normal(50257, 768 if on_gpu else 128), random.zipf(1.2, (8, 1024)) % 50257
    yield gradient_case("embedding", lambda x, i: ops.embedding(i, x), torch.embedding, x, tokens)


def cpu_seconds(call: Callable[[], Any]) -> float:
    times = []
    for _ in range(ROUNDS):
        start = time.process_time()
        call()
        times.append(time.process_time() - start)
    return min(times)


def our_timer(case: Case, device: str) -> tuple[Any, Callable[[], float]]:
    """Return a case's result, and a function that times it."""
    inputs, step, home = [md.tensor(x, device) for x in case.arrays], md.compile(case.ours), md.device(device)
    result = step(*inputs)
    if device == "cpu":
        return result, lambda: cpu_seconds(lambda: step(*inputs))
    buffers = step._arena.executor_of(step._program_for(*inputs)).refreshed()
    copies: list[Launch] = [
        functools.partial(home.copy, buffers.of(value), x._storage)
        for x, value in zip(inputs, buffers.schedule.graph.inputs, strict=True)
    ]
    # The program may write over its inputs, so each run follows copies of them, whose own time is taken off.
    everything = [*copies, *(each.launch for each in buffers.steps())]
    replays = [OnHost(home.capture([Step(in_order(each * REPEATS), [], [])])) for each in (everything, copies)]

    def seconds(keep: object = buffers) -> float:
        both, copying = (min(home.time_each([replay] * ROUNDS)) for replay in replays)
        return (both - copying) / REPEATS

    return result, seconds


def their_timer(case: Case, device: str) -> tuple[Any, Callable[[], float]]:
    inputs = [torch.from_numpy(x).to(device) for x in case.arrays]
    result = case.theirs(*inputs)
    if device == "cpu":
        return result, lambda: cpu_seconds(lambda: case.theirs(*inputs))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        for _ in range(REPEATS):
            case.theirs(*inputs)

    def seconds(keep: object = inputs) -> float:
        events = [torch.cuda.Event(enable_timing=True) for _ in range(ROUNDS + 1)]
        for event in events:
            graph.replay()
            event.record()
        torch.cuda.synchronize()
        return min(map(torch.cuda.Event.elapsed_time, events, events[1:])) / 1e3 / REPEATS

    return result, seconds


def prepared(device: str, only: str) -> list[tuple[Case, Callable[[], float], Callable[[], float]]]:
    """Return the cases with their timers, after checking that the two libraries agree on the floats."""
    found = []
    for case in (case for case in cases(device != "cpu") if only in case.name):
        (got, ours), (right, theirs) = our_timer(case, device), their_timer(case, device)
        for a, b in zip(*(each if isinstance(each, tuple) else (each,) for each in (got, right)), strict=True):
            if b.is_floating_point() or "sort" in case.name:  # Which of equal values top_k takes is up to PyTorch.
                b = b.detach().cpu().numpy()
                np.testing.assert_allclose(a.numpy(), b, atol=1e-4 * abs(b).max() * ("cumsum" in case.name), rtol=0)
        found.append((case, ours, theirs))
    return found


def report(timers: list[tuple[Case, Callable[[], float], Callable[[], float]]]) -> str:
    rows = [["work", "input", "minidl, ms", "PyTorch, ms", "minidl / PyTorch"]]
    for case, ours, theirs in timers:
        shapes = (case.arrays[0].shape, *(x.shape for x in case.arrays[2:]))
        a, b = ours(), theirs()
        sizes = " at ".join(" × ".join(map(str, shape)) for shape in shapes)
        rows.append([case.name, sizes, f"{a * 1e3:.3f}", f"{b * 1e3:.3f}", f"{a / b:.2f}"])
    return table(rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="run the cases whose name has this text")
    parser.add_argument("--deterministic", action="store_true", help="ask minidl for the same bits in every run")
    options = parser.parse_args()
    os.environ["MINIDL_THREADS"] = "1"
    torch.set_num_threads(1)
    with md.settings(deterministic=options.deterministic):
        print(report(prepared(options.device, options.only)))


if __name__ == "__main__":
    main()
