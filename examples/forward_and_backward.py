"""Drive each layer's forward and backward by hand, with no tape and no optimiser, to fit a parabola."""

import numpy as np

import minidl as md
from minidl import layers

md.seed(0)
x = md.tensor(np.linspace(-1, 1, 64).reshape(-1, 1), dtype="float32")
target = x * x
stack = [layers.Dense(32), layers.ReLU(), layers.Dense(1)]

for step in range(301):
    y = x
    for layer in stack:
        y = layer.forward(y)
    error = y - target
    if step % 100 == 0:
        print(f"loss at step {step}: {(error * error).mean().item():.4f}")

    gradient = 2 * error / error.size  # of the mean squared error
    for layer in reversed(stack):
        gradient, grads = layer.backward(gradient)  # of the layer's input, and of each of its parameters
        for variable, grad in grads.items():
            variable.assign(variable - 0.1 * grad)
