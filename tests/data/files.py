"""IDX files for tests, written without any of minidl's code."""

import gzip
import struct

import numpy as np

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
