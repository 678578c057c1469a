"""Small models, batches and steps."""

import numpy as np

import minidl as md
from minidl import layers, ops
from tests.support.arrays import normal

SAMPLE = (2, 6, 6)


def forward_backward(layer, x, dy, mode=lambda function: function):
    """The output, the input's gradient and each parameter's, as arrays."""
    y, dx, grads = mode(lambda x, dy: (layer(x), *layer.backward(dy)))(x, dy)
    return [tensor.numpy() for tensor in (y, dx, *grads.values())]


def tiny_cnn(device="cpu", seed=0):
    """The convolution has no bias: after batch norm its gradient is rounding noise, which Adam would amplify."""
    md.seed(seed)
    model = layers.Sequential(
        *(layers.CudnnConvolution(4, 3, padding=1, bias=False), layers.BatchNorm(), layers.ReLU()),
        *(layers.MaxPooling(2), layers.Flatten(), layers.Dense(3)),
    )
    model.to_device(device).setup(SAMPLE)
    return model


def batch(number=0, size=4):
    return normal(size, *SAMPLE, seed=number), np.random.default_rng(number).integers(0, 3, size)


def step_of(model, optimiser):
    def step(x, labels):
        with md.Tape() as tape:
            loss = ops.cross_entropy(model(x), labels)
        optimiser.step(tape.gradients(loss))
        return loss

    return step
