"""Write a residual block, train a model made with it in a compiled step, and save and load the weights."""

import tempfile
from pathlib import Path

import numpy as np

import minidl as md
from minidl import data, layers, ops, optim


class Block(layers.Layer):
    """`forward` is all that a layer needs: its backward is derived."""

    def __init__(self, width):
        super().__init__()
        self.conv = layers.Convolution(width, 3, padding=1, bias=False)
        self.norm = layers.BatchNorm()

    def forward(self, x):
        return ops.relu(x + self.norm(self.conv(x)))


def network():
    return layers.Sequential(
        layers.Convolution(8, 3, stride=2), Block(8), layers.MaxPooling(2), layers.Flatten(), layers.Dense(10)
    )


def accuracy(model, samples):
    return np.mean(model.eval()(samples.images / 255).numpy().argmax(1) == samples.labels)


md.seed(0)
dataset = data.load()  # the slice of Fashion-MNIST that comes with minidl
model = network().to_device(md.device())
model.setup((1, 28, 28))
sgd = optim.SGD(model.parameters(), lr=optim.OneCycle(0.05, total_steps=100), momentum=0.9)


@md.compile
def step(images, labels):
    with md.Tape() as tape:
        loss = ops.cross_entropy(model(images.astype("float32") / 255), labels)
    sgd.step(tape.gradients(loss))
    return loss


for number, rows in enumerate(np.random.default_rng(0).permutation(5000).reshape(100, 50), 1):
    loss = step(dataset.training.images[rows], dataset.training.labels[rows])
    if number % 25 == 0:  # reading a value waits for the device, so not at every step
        print(f"step {number}: loss {loss.item():.3f}")
print(f"trained accuracy: {accuracy(model, dataset.held_out):.3f}")

with tempfile.TemporaryDirectory() as folder:
    path, copy = Path(folder, "model.safetensors"), network().to_device(md.device())
    md.save(model, path)
    md.load(copy, path)
print(f"loaded accuracy: {accuracy(copy, dataset.held_out):.3f}")
