"""Time what a compiled function pays for a new shape, and what its kernels lose by taking their sizes at launch.

python -m benchmarks.shapes DEVICE [ROW ...]   # the rows are transformer, onnx and resnet18

benchmarks/plain.py has the same rows for code that is not compiled.
"""

import argparse
import statistics
import warnings

import numpy as np

import minidl as md
from benchmarks import plain, workloads


def transformer(device):
    model = plain.transformer().to_device(device)

    def step(tokens, labels):
        with md.Tape() as tape:
            loss = md.ops.cross_entropy(model(tokens), labels)
        return tape.gradients(loss)

    return step, plain.text, (40, 33, 17, 24, 37, 45, 48, 51, 64, 71)


def onnx(device):
    from huggingface_hub import hf_hub_download

    model = md.onnx.load(hf_hub_download("Xenova/all-MiniLM-L6-v2", "onnx/model.onnx")).to_device(device)

    def inputs(length):
        tokens = np.random.default_rng(length).integers(30_000, size=(1, length))
        return tokens, np.ones_like(tokens), np.zeros_like(tokens)

    return lambda *given: model(*given), inputs, (128, 33, 17, 24, 40, 57, 64, 99)


def resnet18(device):
    row = workloads.ROWS["resnet18"]
    model = workloads.model_for(row, device)

    def step(images, labels):
        with md.Tape() as tape:
            loss = md.ops.cross_entropy(model(images), labels)
        return tape.gradients(loss)

    def inputs(batch):
        images, labels = workloads.batch_for(row._replace(batch=batch))
        return images.astype(np.float32), labels

    return step, inputs, (16, 15, 14, 13, 11)


ROWS = {"transformer": transformer, "onnx": onnx, "resnet18": resnet18}


def measure(name, device):
    function, inputs, sizes = ROWS[name](device)
    compiled, extras, firsts = md.compile(function), [], []

    def call(function, size):
        given = [md.tensor(array, device) for array in inputs(size)]
        return lambda: function(*given)

    for size in sizes:
        step = call(compiled, size)
        firsts.append(plain.seconds_of(step, 1, device.synchronize))
        extras.append(firsts[-1] - plain.seconds_of(step, 1, device.synchronize))
    print(
        f"{name}: the first two sizes take {firsts[0]:.2f} and {firsts[1]:.2f} s. A later one takes "
        f"{statistics.median(firsts[2:]):.2f} s at the median and {max(firsts[2:]):.2f} at worst, of which "
        f"{statistics.median(extras[2:]):.2f} is not the step itself."
    )
    late = md.compile(function)
    call(late, sizes[1])()
    times = plain.race({"fixed": call(compiled, sizes[0]), "open": call(late, sizes[0])}, 7, 2, device.synchronize)
    ratio = times["open"] / times["fixed"]
    print(f"{name}: {1e3 * times['fixed']:.2f} ms with fixed sizes, and {ratio:.2f} times that with open ones.")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("device")
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    options = parser.parse_args()
    if unknown := set(options.rows) - ROWS.keys():
        parser.error(f"there is no row {min(unknown)!r}. Choose from {', '.join(ROWS)}.")
    warnings.filterwarnings("ignore", ".*is being traced for the")
    for name in options.rows:
        measure(name, md.device(options.device))


if __name__ == "__main__":
    main()
