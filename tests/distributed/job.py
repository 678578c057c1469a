"""What each rank runs: `python -m tests.distributed.job SCENARIO DEVICE FOLDER`."""

import os
import signal
import sys
from pathlib import Path

import numpy as np

import minidl as md
from minidl import distributed, layers, ops, optim
from minidl.distributed import data_parallel

BATCHES = [7, 7, 5, 2]  # uneven shares, and on three ranks an empty one


def trained(device, mode, synchronised=True, dtype=None):
    md.seed(distributed.rank())  # so that only the wrapper makes the weights equal
    model = layers.Sequential(
        *(layers.Convolution(8, 3, bias=False), layers.BatchNorm(), layers.ReLU(), layers.Convolution(8, 3)),
        *(layers.ReLU(), layers.Flatten(), layers.Dense(3)),
    ).to_device(device)
    model.setup((2, 6, 6))
    if synchronised:
        distributed.synchronise_batch_norm(model)
    sgd = distributed.DataParallel(optim.SGD(model.parameters(), lr=0.05, momentum=0.9), dtype)

    @mode
    def step(images, labels):
        with md.Tape() as tape:
            loss = ops.cross_entropy(model(images), labels)
        sgd.step(tape.gradients(loss), samples=images.shape[0])
        return distributed.average({"loss": loss}, images.shape[0])["loss"]

    random, losses = np.random.default_rng(0), []
    for count in BATCHES:
        images, labels = random.normal(1, 2, (count, 2, 6, 6)).astype(np.float32), random.integers(3, size=count)
        batch = [md.tensor(array[distributed.share(count)], device) for array in (images, labels)]
        losses.append(step(*batch).item())
    engines = [launch.engine for launch in step.explain(*batch).launches] if mode is md.compile else []
    return model.state_dict() | {"losses": losses, "engines": np.array(sorted({"mpi", "nccl"} & set(engines)), str)}


def train(device, folder):
    data_parallel.LAST_BUCKET_BYTES = data_parallel.BUCKET_BYTES = 1024
    runs = {
        "compiled": trained(device, md.compile),
        "eager": trained(device, lambda function: function),
        "bfloat16": trained(device, lambda function: function, dtype="bfloat16"),
        "unsynchronised": trained(device, lambda function: function, synchronised=False),
    }
    md.seed(0)
    arrays = {f"{run}/{name}": value for run, values in runs.items() for name, value in values.items()}
    mask = ops.dropout(md.tensor(np.ones(64, np.float32), device)).numpy()
    np.savez(Path(folder, f"{distributed.rank()}.npz"), mask=mask, **arrays)


def order(device, folder):
    """Print the compiled step's launches."""
    data_parallel.LAST_BUCKET_BYTES = data_parallel.BUCKET_BYTES = 1024
    model = layers.Sequential(*(layers.Convolution(8, 3, padding=1) for _ in range(4))).to_device(device)
    model.setup((8, 6, 6))
    sgd = distributed.DataParallel(optim.SGD(model.parameters(), lr=0.05))

    @md.compile
    def step(images):
        with md.Tape() as tape:
            loss = model(images).mean()
        sgd.step(tape.gradients(loss))

    plan = step.explain(np.ones((2, 8, 6, 6), np.float32), profile=True)
    print(*(launch.op.split()[0] for launch in plan.launches))


def overflow(device, folder):
    """Take an fp16 step in which only the second rank overflows, between two good ones, and save each state."""
    states = {}
    for name, mode in {"eager": lambda function: function, "compiled": md.compile}.items():
        model = layers.Sequential(layers.Dense(3), layers.BatchNorm()).to_device(device)
        model.setup((2,))
        sgd = distributed.DataParallel(optim.SGD(model.parameters(), lr=0.05))

        @mode
        def step(x, factor, model=model, sgd=sgd):
            with md.settings(precision="fp16"), md.Tape() as tape:
                loss = model(x)[0].sum() * factor
            sgd.step(tape.gradients(loss))

        for number, factor in enumerate([1e-3, 1e6 if distributed.rank() else 1e-3, 1e-3]):
            step(np.random.default_rng(number).normal(size=(4, 2)).astype(np.float32), factor)
            state = model.state_dict() | {"scale": model.parameters()[0]._loss_scale.scale.numpy()}
            states |= {f"{name}{number}/{key}": value for key, value in state.items()}
    np.savez(Path(folder, f"{distributed.rank()}.npz"), **states)


def fail(device, folder, how):
    weight = md.Variable(np.zeros(3, np.float32))
    sgd = distributed.DataParallel(optim.SGD([weight], lr=0.1))
    for number in range(10**9):
        if (number, distributed.rank()) == (3, 1):
            if how == "killed":
                os.kill(os.getpid(), signal.SIGKILL)
            raise ValueError("the second rank met something bad")
        sgd.step({weight: np.ones(3, np.float32)})


def differ(device, folder):
    distributed.DataParallel(optim.SGD([md.Variable(np.zeros(3 + distributed.rank(), np.float32))], lr=0.1))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
