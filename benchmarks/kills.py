"""Kill a deterministic run at random moments, resume it each time, and compare it with an unbroken one."""

import argparse
import json
import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np
from safetensors.numpy import load_file

NETWORK = """
from minidl.layers import *

def network(classes):
    return Sequential(Convolution(4, 3), BatchNorm(), ReLU(), Dropout(0.2), Flatten(), Dense(classes))
"""
STEPS_AN_EPOCH = 6


class Outcome(NamedTuple):
    in_a_save: int  # how many kills left a file half written
    differing: list[str]  # the files that are not the unbroken run's


def content(path):
    if path.suffix == ".jsonl":
        return [json.loads(line) | {"seconds": None} for line in path.read_text().splitlines()]
    return {name: array.tobytes() for name, array in load_file(path).items()}


def saved_at(path):
    return path.exists() and path.stat().st_mtime_ns


def partial_files(folder):
    return set(folder.glob(".*.partial"))


def trial(folder, kills, device):
    """The run saves after every step, so that many kills fall inside a save."""
    folder.mkdir(exist_ok=True)
    (folder / "net.py").write_text(NETWORK)
    images = np.random.default_rng(0).integers(0, 256, (8 * STEPS_AN_EPOCH, 10, 10), np.uint8)
    labels, moments, half_written = images[:, 5, 5] // 86, random.Random(0), set()
    np.savez(folder / "data.npz", x_train=images, y_train=labels, x_test=~images[:16], y_test=labels[:16])
    flags = f"--augment --deterministic --batch-size 8 --epochs {4 * kills} --save-every 0 --device {device} --resume"
    command = [sys.executable, "-m", "minidl", "train", folder / "data.npz", "--model", folder / "net.py:network"]
    unbroken, broken = ([*command, *flags.split(), "--out", folder / name] for name in ("unbroken", "broken"))
    start = time.monotonic()
    subprocess.run(unbroken, check=True, stdout=subprocess.DEVNULL)
    whole, checkpoint = time.monotonic() - start, folder / "broken/checkpoint.safetensors"
    for kill in range(kills):
        before = saved_at(checkpoint)
        with subprocess.Popen(broken, stdout=subprocess.DEVNULL) as process:
            # One kill in five comes while the process starts, and the others some steps after its first save.
            while kill % 5 and process.poll() is None and before == saved_at(checkpoint):
                time.sleep(0.002)
            time.sleep(moments.uniform(0, 0.04 if kill % 5 else min(whole / 4, 0.8)))
            # Two in five then wait for a file to be half written, which is too brief for chance to find.
            while kill % 5 in (1, 3) and process.poll() is None and not partial_files(checkpoint.parent):
                pass
            ended = process.poll() is not None
            process.kill()
        if ended:
            raise RuntimeError(f"the run ended by itself, with status {process.returncode}, before kill {kill + 1}")
        half_written |= partial_files(checkpoint.parent)
    subprocess.run(broken, check=True, stdout=subprocess.DEVNULL)
    names = ("best.safetensors", "weights.safetensors", "checkpoint.safetensors", "metrics.jsonl")
    differing = [n for n in names if content(folder / "broken" / n) != content(folder / "unbroken" / n)]
    return Outcome(len(half_written), differing)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--device", default="cpu")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        in_a_save, differing = trial(Path(folder), arguments.kills, arguments.device)
    print(f"{arguments.kills} kills, {in_a_save} of them in the middle of a save; files that differ: {differing}")
    return bool(differing)


if __name__ == "__main__":
    sys.exit(main())
