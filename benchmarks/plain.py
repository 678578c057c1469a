"""Time code that is not compiled, against PyTorch that is not compiled either.

python -m benchmarks.plain cpu [ROW ...]    # the rows are add, transformer, resnet18, lengths, onnx and shapes
python -m benchmarks.plain cuda [ROW ...]   # the rows are start and resnet50

docs/performance.md gives the method. `contract` is minidl's `forward` and then `backward`, in place of a Tape.
"""

import argparse
import gc
import os
import resource
import statistics
import subprocess
import sys
import tempfile
import time

import numpy as np

import minidl as md
from benchmarks import transformer_models, workloads
from benchmarks.schedule import ROOT

VOCABULARY, BATCH, LENGTH, TRANSFORMER = 96, 4, 40, {"depth": 4, "width": 96, "heads": 4}
clock = time.perf_counter
# Told this, glibc keeps what is freed, which spares PyTorch its page faults at every step.
KEEPING_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**36)}


def seconds_of(step, repeats=1, synchronize=lambda: None):
    synchronize()
    start = clock()
    for _ in range(repeats):
        step()
    synchronize()
    return (clock() - start) / repeats


def race(steps, rounds, repeats, synchronize=lambda: None):
    """Return the median seconds of each step, over rounds in which they take turns."""
    times = {name: [] for name in steps}
    for step in steps.values():
        seconds_of(step, 2, synchronize)
    for _ in range(rounds):
        for name, step in steps.items():
            time.sleep(0.02)  # The last contestant's threads spin for a while.
            step()
            times[name].append(seconds_of(step, repeats, synchronize))
    return {name: statistics.median(each) for name, each in times.items()}


def report(title, figures, value, most):
    """Print a row, whose target is that `value` is at most `most`."""
    print(f"{title}: {figures} [{'met' if value <= most else 'MISSED'}]", flush=True)


def report_race(title, times, most):
    """Print each of minidl's times as a multiple of PyTorch's."""
    for name in ("tape", "contract"):
        ratio = times[name] / times["torch"]
        figures = f"{1e3 * times[name]:.2f} ms, PyTorch {1e3 * times['torch']:.2f}: {ratio:.2f} of its time"
        report(f"{title}, {name}", f"{figures}, target {most:.2f}", ratio, most)


def our_steps(model, inputs, labels, optimizer=None, precision="fp32"):
    """Return a step under a Tape, and the same by the layer contract."""
    update = optimizer.step if optimizer else lambda gradients: None

    def tape():
        with md.settings(precision=precision):
            with md.Tape() as tape:
                loss = md.ops.cross_entropy(model(inputs), labels)
            update(tape.gradients(loss))
        return loss

    def contract():
        with md.settings(precision=precision):
            logits = model.forward(inputs)
            with md.Tape() as tape:
                loss = md.ops.cross_entropy(logits, labels)
            update(model.backward(tape.gradients(loss, [logits])[logits])[1])
        return loss

    return {"tape": tape, "contract": contract}


def resnet_steps(row, device, precision, batch=None):
    model, (images, labels) = workloads.model_for(row, device), batch or workloads.batch_for(row)
    images = md.tensor(images, device, "bfloat16" if precision == "bf16" else "float32")
    return our_steps(model, images, md.tensor(labels, device), workloads.optimizer_for(row, model), precision)


def torch_resnet_step(row, device, precision):
    import torch

    from benchmarks.contestants import with_torch

    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    dtype = torch.bfloat16 if precision == "bf16" else torch.float32
    return with_torch.build(row, device, lambda function: function, dtype)


def transformer(**changes):
    md.seed(0)
    model = transformer_models.Gpt2(VOCABULARY, **TRANSFORMER | changes)
    model.setup((LENGTH,), dtype="int64")
    return model


def text(length, batch=BATCH):
    generator = np.random.default_rng(length)
    return generator.integers(VOCABULARY, size=(batch, length)), generator.integers(VOCABULARY, size=batch * length)


def torch_on_our_threads():
    import torch

    from minidl.devices.cpu import threads

    torch.set_num_threads(threads.count())
    return torch


def add():
    torch = torch_on_our_threads()
    x, t = md.tensor(np.ones(16, np.float32)), torch.ones(16)
    times = race({"minidl": lambda: x + x, "torch": lambda: t + t}, 15, 2000)
    figures = f"{1e6 * times['minidl']:.1f} µs, PyTorch {1e6 * times['torch']:.1f}; target 10"
    report("x + x on 16 values", figures, times["minidl"], 10e-6)


def small_transformer():
    from benchmarks import torch_transformers

    torch = torch_on_our_threads()
    model, (tokens, labels) = transformer(), text(LENGTH)
    twin = torch_transformers.Gpt2(LENGTH, VOCABULARY, **TRANSFORMER)
    twin.load_state_dict({name: torch.from_numpy(array) for name, array in model.state_dict().items()})
    their_tokens, their_labels = torch.from_numpy(tokens), torch.from_numpy(labels)

    def theirs():
        twin.zero_grad()
        loss = torch.nn.functional.cross_entropy(twin(their_tokens), their_labels)
        loss.backward()
        return loss.detach()

    steps = our_steps(model, md.tensor(tokens), md.tensor(labels))
    np.testing.assert_allclose(steps["tape"]().item(), theirs().item(), rtol=1e-4)
    report_race("Transformer, forward and backward", race({**steps, "torch": theirs}, 9, 10), 2)


def resnet18():
    torch_on_our_threads()
    row = workloads.ROWS["resnet18"]._replace(batch=32)
    steps = {**resnet_steps(row, "cpu", "fp32"), "torch": torch_resnet_step(row, "cpu", "fp32")}
    report_race("ResNet-18, batch 32", race(steps, 3, 1), 1 / 1.5)


def lengths():
    model, costs = transformer(), []
    for length in (LENGTH, 33, 17, 24, 37, 45, 48, 51, 64, 71):
        step = our_steps(model, *map(md.tensor, text(length)))["tape"]
        costs.append(seconds_of(step) / statistics.median(seconds_of(step) for _ in range(5)))
    later = costs[2:]
    figures = f"{statistics.median(later):.1f} steps' time at the median, {max(later):.1f} at worst; target 5"
    report("Transformer, a new length after the first two", figures, max(later), 5)


def onnx_lengths():
    from huggingface_hub import hf_hub_download

    model, costs = md.onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).eval(), []
    for length in (40, 33, 17, 24, 57, 64, 99, 128):
        tokens = np.random.default_rng(length).integers(30_000, size=(1, length))
        inputs = tokens, np.ones_like(tokens), np.zeros_like(tokens)
        costs.append(seconds_of(lambda inputs=inputs: model(*inputs)))
    later = costs[2:]
    figures = f"{statistics.median(later):.2f} s at the median, {max(later):.2f} at worst; target 0.2"
    report("all-MiniLM-L6-v2 from ONNX, a new length after the first two", figures, max(later), 0.2)


def peak_mib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (2**20 if sys.platform == "darwin" else 2**10)


def shapes():
    """The second half of the shapes must add next to nothing to what the first half has left behind.

    Equal blocks share their plans and kernels, so one block leaves as much behind as four.
    """
    from minidl.devices.cpu import kernel_cache

    model, held = transformer(depth=1), []
    sizes = [(length, batch) for length in range(2, 127) for batch in range(1, 9)]
    for half in np.split(np.random.default_rng(0).permutation(sizes), 2):
        for length, batch in half.tolist():
            our_steps(model, *map(md.tensor, text(length, batch)))["tape"]()
        gc.collect()
        held.append((peak_mib(), kernel_cache.load.cache_info().currsize))
    figures = ", then ".join(f"{mib:.0f} MiB and {kernels} kernels" for mib, kernels in held)
    report("Transformer, 500 shapes and then 500 more", figures, held[1][0] / held[0][0], 1.1)


def resnet50():
    import torch

    row, device = workloads.ROWS["resnet50"]._replace(batch=64), md.device("cuda")

    def synchronize():
        device.synchronize()
        torch.cuda.synchronize()

    batch = workloads.batch_for(row)
    for precision in ("bf16", "tf32"):
        steps = {**resnet_steps(row, device, precision, batch), "torch": torch_resnet_step(row, "cuda", precision)}
        for step in steps.values():
            seconds_of(step, 1, synchronize)
        # The trial workspaces of PyTorch's tuning do not count. From here on, each pool's size is its high-water mark.
        device.release_unused_memory()
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        report_race(f"ResNet-50, batch 64, {precision}", race(steps, 11, 6, synchronize), 1)
        ours, theirs = device.runtime.pool.total_bytes(), torch.cuda.max_memory_reserved()
        figures = f"{ours / 2**30:.2f} GiB, PyTorch {theirs / 2**30:.2f}: {ours / theirs:.2f} of its pool, target 1.1"
        in_use = f"PyTorch used at most {torch.cuda.max_memory_allocated() / 2**30:.2f}"
        report(f"ResNet-50, batch 64, {precision}, memory", f"{figures} ({in_use})", ours / theirs, 1.1)
        del steps, step
        gc.collect()


def first_step(device="cuda"):
    """Print the seconds from an open device to a model, and to the end of its first step."""
    row = workloads.ROWS["resnet50"]._replace(batch=64)
    images, labels = workloads.batch_for(row)
    batch, device = (images.astype(np.float32), labels), md.device(device)
    start = clock()
    step = resnet_steps(row, device, "tf32", batch)["tape"]
    built = clock()
    step().item()
    device.synchronize()
    print(built - start, clock() - start)


def caches_in(folder):
    names = ("MINIDL_CACHE_DIR", "CUPY_CACHE_DIR", "CUDA_CACHE_PATH")
    return os.environ | {name: os.path.join(folder, name) for name in names}


def start():
    with tempfile.TemporaryDirectory() as folder:
        environment = caches_in(folder)
        command = [sys.executable, "-c", "from benchmarks import plain; plain.first_step()"]
        for state, most in (("empty", 5), ("warm", 1.5)):
            printed = subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, check=True).stdout
            built, stepped = map(float, printed.split()[-2:])
            figures = f"{stepped:.2f} s, of which {built:.2f} to make the model; target {most}"
            report(
                f"ResNet-50, from an open device to the end of its first step, {state} caches", figures, stepped, most
            )


ROWS = {
    "cpu": {
        "add": add,
        "transformer": small_transformer,
        "resnet18": resnet18,
        "lengths": lengths,
        "onnx": onnx_lengths,
        "shapes": shapes,
    },
    "cuda": {"start": start, "resnet50": resnet50},
}


def main():
    global clock
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device", choices=list(ROWS))
    parser.add_argument("rows", nargs="*", metavar="ROW", help="all of the device's by default")
    parser.add_argument("--cpu-time", action="store_true", help="for a busy machine, with MINIDL_THREADS=1")
    parser.add_argument("--here", action="store_true", help="in this process, with the caches as they are")
    given = parser.parse_args()
    rows = ROWS[given.device]
    if unknown := set(given.rows) - set(rows):
        parser.error(f"the rows of {given.device} are {', '.join(rows)}, and not {', '.join(sorted(unknown))}")
    clock = time.process_time if given.cpu_time else time.perf_counter
    for name in given.rows or rows:
        if given.here:
            rows[name]()
            continue
        with tempfile.TemporaryDirectory() as folder:
            environment = caches_in(folder) | (KEEPING_MEMORY if name in ("transformer", "resnet18") else {})
            options = ["--here", *["--cpu-time"] * given.cpu_time]
            command = [sys.executable, "-m", "benchmarks.plain", given.device, name, *options]
            subprocess.run(command, cwd=ROOT, env=environment, check=True)


if __name__ == "__main__":
    main()
