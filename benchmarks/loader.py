"""How well `minidl train` is fed: against the bare step, against PyTorch's DataLoader, and as the data grows."""

import argparse
import contextlib
import io
import os
import resource
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from PIL import Image, ImageOps

import minidl as md
from minidl import cli, ops, optim
from minidl.data import dataset, loader, sources
from minidl.data.images import decoders

SIDE, BATCH = 256, 128  # of the photographs as they reach the device
# A model, an image's shape, the batch size, the steps in an epoch, and the epochs.
IN_MEMORY = [("small_cnn", (1, 28, 28), 128, 469, 25), ("resnet18_32px", (3, 32, 32), 512, 98, 8)]


def resident_mib():
    return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize() / 2**20


def device_mib(device):
    return device.runtime.pool.total_bytes() / 2**20 if device.asynchronous else 0


def write_jpegs(folder, count):
    """500 × 375 and about 100 kB each, like ImageNet's. 32 differ, and the rest are links to those."""
    generator = np.random.default_rng(0)
    for number in range(count):
        (path := folder / str(number % 2) / f"{number}.jpg").parent.mkdir(parents=True, exist_ok=True)
        if number >= 32:
            os.link(folder / str(number % 2) / f"{number % 32}.jpg", path)
        else:
            Image.fromarray(generator.integers(0, 256, (94, 125, 3), np.uint8)).resize((500, 375)).save(
                path, quality=88
            )


class Photographs(torch.utils.data.Dataset):
    """The same decoding and scaling as minidl's, and 8-bit too, which is DataLoader's best case."""

    def __init__(self, samples):
        self.files, self.labels = samples.files, samples.labels

    def __len__(self):
        return len(self.files)

    def __getitem__(self, number):
        with Image.open(self.files[number]) as image:
            image.draft(None, (SIDE, SIDE))
            pixels = np.array(ImageOps.fit(image, (SIDE, SIDE), Image.Resampling.BILINEAR))
        return torch.from_numpy(pixels), int(self.labels[number])


def from_jpegs(folder, count, device_name):
    write_jpegs(folder, count)
    samples, workers = dataset.resized(sources.read(folder).training, (3, SIDE, SIDE)), decoders.default_workers()
    on_gpu = device_name != "cpu" and torch.cuda.is_available()
    options = {"num_workers": workers, "pin_memory": on_gpu, "persistent_workers": True}
    theirs = torch.utils.data.DataLoader(Photographs(samples), BATCH, shuffle=True, **options)
    next(iter(theirs))  # which forks its workers before minidl has a GPU or a thread
    device = md.device(device_name)
    whole, tenth = (md.data.Loader(samples.take(slice(n)), BATCH, device=device, seed=0) for n in (count, count // 10))
    whole._stays = tenth._stays = False  # or a second epoch would decode nothing

    def with_torch():
        start = time.perf_counter()
        for images, labels in theirs:
            if on_gpu:
                images.cuda(non_blocking=True), labels.cuda(non_blocking=True)
        if on_gpu:
            torch.cuda.synchronize()
        return time.perf_counter() - start

    def with_minidl(batches):
        start = time.perf_counter()
        memory = max(resident_mib() for _ in batches)
        device.synchronize()
        return time.perf_counter() - start, memory

    with_minidl(tenth)  # starts the decoders
    few = with_minidl(tenth), with_minidl(tenth)
    many, torchs = zip(*((with_minidl(whole), with_torch()) for _ in range(2)), strict=True)
    ours, best = min(many)[0], min(torchs)
    print(f"JPEGs, {workers} workers: {count / ours:,.0f} images/s, DataLoader {count / best:,.0f}: {best / ours:.2f}×")
    print(f"ten times the images: {ours / min(few)[0]:.1f}× the time, and {few[1][1]:.0f} → {many[0][1]:.0f} MiB")
    if not on_gpu and device.asynchronous:
        print("(this PyTorch has no CUDA, so its batches stayed on the host)")


class Epochs(io.StringIO):
    """Takes the command's output, and notes the time and the memory as each epoch is announced."""

    def __init__(self, device):
        super().__init__()
        self.device, self.seen = device, []

    def write(self, text):
        if text.startswith("epoch "):
            self.seen.append((time.perf_counter(), resident_mib(), device_mib(self.device)))
        return len(text)


def bare_seconds(name, images, labels, steps, device, precision):
    model = getattr(md.models, name)(10).to_device(device)
    model.setup(images.shape[1:])
    sgd = optim.SGD(model.parameters(), 0.001, 0.9, 5e-4, nesterov=True)

    @md.compile
    def step(images, labels):
        with md.Tape() as tape:
            loss = ops.cross_entropy(model(images.astype("float32") / 255), labels)
        sgd.step(tape.gradients(loss))

    batch, rounds = (md.tensor(images, device), md.tensor(labels, device)), []
    with md.settings(precision=precision):
        for count in (1, steps, steps, steps):
            start = time.perf_counter()
            for _ in range(count):
                step(*batch)
            device.synchronize()
            rounds.append((time.perf_counter() - start) / count)
    return statistics.median(rounds[1:])


def in_memory(folder, name, shape, batch, steps, epochs, device):
    """The command's whole time counts, from its second epoch's end to its last but one's: evaluating and saving too."""
    generator, precision = np.random.default_rng(0), "bf16" if device.asynchronous else "fp32"
    images, labels = generator.integers(0, 256, (batch * steps, *shape), np.uint8), np.arange(batch * steps) % 10
    np.savez(folder / "data.npz", x_train=images, y_train=labels, x_test=~images[:batch], y_test=labels[:batch])
    flags = (
        f"--model {name} --batch-size {batch} --epochs {epochs} --lr 0.001 --precision {precision} --device {device}"
    )
    with contextlib.redirect_stdout(Epochs(device)) as output:
        assert cli.main(["train", str(folder / "data.npz"), *flags.split(), "--out", str(folder / name)]) == 0
    first, last, counted = output.seen[1], output.seen[-2], (epochs - 3) * steps
    ours = (last[0] - first[0]) / counted
    bare = bare_seconds(name, images[:batch], labels[:batch], min(steps, 200) // 2, device, precision)
    print(f"{name}: {1e3 * ours:.3f} ms a step, bare {1e3 * bare:.3f}: {bare / ours:.1%} of the bare rate")
    print(f"over {counted:,} steps: host {first[1]:.0f} → {last[1]:.0f} MiB, GPU {first[2]:.0f} → {last[2]:.0f} MiB")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--only", choices=["jpegs", *(row[0] for row in IN_MEMORY)])
    parser.add_argument("--images", type=int, default=640 * decoders.default_workers(), help="how many JPEGs")
    parser.add_argument("--tiny", action="store_true", help="take very few steps, to check the code")
    parser.add_argument("--stream", action="store_true", help="keep no set on the device, however small")
    arguments = parser.parse_args()
    if arguments.stream:
        loader.RESIDENT_BYTES = 0
    with tempfile.TemporaryDirectory() as folder:
        if arguments.only in (None, "jpegs"):
            from_jpegs(Path(folder, "jpegs"), arguments.images, arguments.device)
        for name, shape, *sizes in IN_MEMORY:
            if arguments.only in (None, name):
                in_memory(
                    Path(folder), name, shape, *((10, 4, 4) if arguments.tiny else sizes), md.device(arguments.device)
                )


if __name__ == "__main__":
    main()
