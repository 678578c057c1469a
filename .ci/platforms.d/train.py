"""What a user does first, through the installed command: train on images, lose the run, resume it, and use it."""

import argparse
import json
import os
import platform
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import onnx.reference
from PIL import Image

import minidl as md

COMMAND = [sys.executable, "-m", "minidl"]
CLASSES, IMAGES, EPOCHS = ("across", "down é"), 400, 4  # enough images for decoders in other processes


def write_images(folder):
    """Stripes that run across or down, under noise."""
    generator = np.random.default_rng(0)
    for number in range(IMAGES):
        stripes = 100 * np.sin(np.arange(12) + generator.uniform(0, 6))[:, None] + generator.normal(128, 9, (12, 12))
        (path := folder / CLASSES[number % 2] / f"{number}.png").parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray((stripes.T if number % 2 else stripes).clip(0, 255).astype(np.uint8)).save(path)


def minidl(*arguments):
    print("$ minidl", *arguments, flush=True)
    subprocess.run([*COMMAND, *arguments], check=True)


def train_until_killed(run):
    flags = f"--model small_cnn --epochs {EPOCHS} --batch-size 32 --save-every 0 --workers 1"
    with subprocess.Popen([*COMMAND, "train", "my images", *flags.split(), "--out", run]) as process:
        while not (run / "checkpoint.safetensors").exists():
            assert process.poll() is None, "training ended before it had saved anything"
            time.sleep(0.01)
        process.kill()
    assert len(epochs_of(run)) < EPOCHS, "the kill came too late"


def epochs_of(run):
    return [json.loads(line) for line in (run / "metrics.jsonl").read_text().splitlines()]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--machine", required=True, help="the processor that Python must report")
    assert platform.machine() == parser.parse_args().machine, f"this is running on {platform.machine()}"
    print(platform.platform(), flush=True)
    write_images(Path("my images"))
    train_until_killed(run := Path("run"))
    assert any(Path(os.environ["MINIDL_CACHE_DIR"], "cpu").iterdir()), "no kernel was cached"
    minidl("train", "--resume", run)
    assert [line["epoch"] for line in epochs_of(run)] == list(range(1, EPOCHS + 1))

    minidl("export", run, "model.onnx")
    paths = [Path("my images", CLASSES[number % 2], f"{number}.png") for number in range(8)]
    images = np.stack([np.asarray(Image.open(path), np.float32)[None] / 255 for path in paths])
    (expected,) = onnx.reference.ReferenceEvaluator("model.onnx").run(None, {"input": images})
    assert expected.argmax(1).tolist() == [0, 1] * 4, "the model has not learnt"
    np.testing.assert_allclose(md.compile(md.onnx.load("model.onnx"))(images).numpy(), expected, atol=1e-3)
    print("The exported model tells the classes apart, and computes the same once it is loaded again.")


if __name__ == "__main__":
    main()
