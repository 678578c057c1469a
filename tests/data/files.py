"""Data files for tests, written without any of minidl's code."""

import gzip
import struct

import numpy as np
from PIL import Image

CODES = {"uint8": 0x08, "int8": 0x09, "int16": 0x0B, "int32": 0x0C, "float32": 0x0D, "float64": 0x0E}
NAMES = ("train-images-idx3-ubyte", "train-labels-idx1-ubyte", "t10k-images-idx3-ubyte", "t10k-labels-idx1-ubyte")


def header(*shape, code=0x08):
    return struct.pack(f">HBB{len(shape)}I", 0, code, len(shape), *shape)


def encode(array):
    return header(*array.shape, code=CODES[array.dtype.name]) + array.astype(array.dtype.newbyteorder(">")).tobytes()


def write(path, array):
    path.write_bytes(gzip.compress(encode(array)) if path.suffix.lower() == ".gz" else encode(array))
    return path


def stripes(count, seed=0):
    """Noisy 8×12 images in three classes, each with its own bright pair of rows."""
    labels = np.arange(count, dtype=np.uint8) % 3
    images = np.random.default_rng(seed).integers(0, 100, (count, 8, 12), np.uint8)
    images[np.arange(8) // 2 == labels[:, None]] += 150
    return images, labels


def write_folder(folder, names=NAMES, training=48):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in zip(names, (*stripes(training), *stripes(12, seed=1)), strict=False):
        write(folder / name, array)
    return folder


def write_pictures(folder, names=("cat", "dog", "fox"), count=30, sizes=((12, 8),), seed=0):
    """The stripes as JPEG and PNG files in turn, in a subfolder for each class."""
    for number, (image, label) in enumerate(zip(*stripes(count, seed), strict=True)):
        path = folder / names[label] / f"{number:04}.{'jpg' if number % 2 else 'png'}"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(image).convert("RGB").resize(sizes[number % len(sizes)]).save(path)
    return folder


def write_table(path, names=("cat", "dog", "fox"), count=90):
    """Three clusters, in features whose scales are far apart."""
    noise = np.random.default_rng(0).normal(size=(count, 2))
    rows = [f"{5000 + 900 * (n % 3) + 100 * a:.2f},{b / 1000:.6f},7,{names[n % 3]}" for n, (a, b) in enumerate(noise)]
    path.write_text("\n".join(["mass,tilt,legs,label", *rows]))
    return path


def write_segmented(folder, count=6, sizes=((14, 22),), mask_image=Image.fromarray, name="{}.png"):
    """Images with a red and a green box, and their masks of 0, 1 and 2, as `mask_image` turns them into pictures."""
    generator = np.random.default_rng(0)
    for kind in ("images", "masks"):
        (folder / kind).mkdir(parents=True, exist_ok=True)
    for number in range(count):
        mask = np.zeros(size := sizes[number % len(sizes)], np.uint8)
        for label, first in ((1, 0), (2, size[1] // 2)):
            top, left = generator.integers(size[0] - 5), first + generator.integers(size[1] // 2 - 4)
            mask[top : top + 6, left : left + 5] = label
        pixels = generator.integers(0, 100, (*size, 3), np.uint8) + 150 * np.eye(3, k=-1, dtype=np.uint8)[mask]
        Image.fromarray(pixels).save(folder / "images" / f"{number}.png")
        mask_image(mask).save(folder / "masks" / name.format(number))
    return folder
