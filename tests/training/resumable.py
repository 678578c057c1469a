"""A run with everything that a checkpoint must carry. As a program, it finishes the run saved in a file."""

import sys

import numpy as np

import minidl as md
from minidl import layers, ops, optim
from minidl.data.dataset import shuffled_batches

STEPS, STEPS_PER_EPOCH = 6, 4


class Run:
    def __init__(self, device, seed, wrap=md.compile):
        md.seed(seed)
        self.model = layers.Sequential(
            layers.Convolution(4, 3), layers.BatchNorm(), layers.Dropout(), layers.Flatten(), layers.Dense(3)
        ).to_device(device)
        self.model.setup((1, 6, 6))
        self.adam = optim.Adam(self.model.parameters(), optim.OneCycle(0.1, STEPS))
        self.items = {"model": self.model, "adam": self.adam}
        self.step = wrap(self._step)

    def _step(self, x, labels):
        with md.Tape() as tape:
            loss = ops.cross_entropy(self.model(x), labels)
        self.adam.step(tape.gradients(loss))

    def train_until(self, last):
        x, labels = np.random.default_rng(0).normal(size=(16, 1, 6, 6)).astype(np.float32), np.arange(16) % 3
        with md.settings(deterministic=True):
            for number in range(int(self.adam.state_dict()["steps"]), last):
                epoch, position = divmod(number, STEPS_PER_EPOCH)
                rows = shuffled_batches(16, 16 // STEPS_PER_EPOCH, 0, epoch)[position]
                self.step(x[rows], labels[rows])
        return self


if __name__ == "__main__":
    path, device, mode = sys.argv[1:]
    run = Run(device, seed=99, wrap=md.compile if mode == "compiled" else lambda function: function)
    md.load(run.items, path)
    md.save(run.train_until(STEPS).items, path)
