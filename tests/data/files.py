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


def write_pictures(folder, names=("cat", "dog", "fox"), count=30, sizes=((12, 8),)):
    """The stripes as JPEG and PNG files in turn, in a subfolder for each class."""
    for number, (image, label) in enumerate(zip(*stripes(count), strict=True)):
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
