"""A network that solves the heat equation from the equation alone: its loss holds its own derivatives."""

import numpy as np

import minidl as md
from minidl import layers, ops, optim

DIFFUSIVITY, POINTS = 0.1, 128


def exact(t, x):
    """A rod whose ends are held at 0, and which starts as half a sine wave."""
    return np.exp(-DIFFUSIVITY * np.pi**2 * t) * np.sin(np.pi * x)


def main(steps=500, width=24):
    md.seed(0)
    device = md.device()
    network = layers.Sequential(layers.Dense(width), layers.Tanh(), layers.Dense(width), layers.Tanh(), layers.Dense(1))
    network.to_device(device).setup((2,))
    adam = optim.Adam(network.parameters(), optim.CosineDecay(0.02, steps))

    def temperature(t, x):
        """Whatever the network gives, this meets the conditions at the start and at both ends."""
        return ops.sin(np.pi * x) + t * x * (1 - x) * network(ops.concatenate([t, x], 1))

    @md.compile
    def step():
        t, x = (ops.random_uniform((POINTS, 1), device=device) for _ in range(2))
        with md.Tape() as tape:
            # Each point has its own inputs, so the gradient of a sum over the points holds each one's derivative.
            with md.Tape() as second:
                with md.Tape() as first:
                    u = temperature(t, x).sum()
                u_t, u_x = first.gradients(u, [t, x]).values()
                slopes = u_x.sum()
            u_xx = second.gradients(slopes, [x])[x]
            loss = ((u_t - DIFFUSIVITY * u_xx) ** 2).mean()
        adam.step(tape.gradients(loss))

    def error():
        t, x = np.random.default_rng(0).random((2, 1000, 1), np.float32)
        return np.abs(temperature(md.tensor(t, device), md.tensor(x, device)).numpy() - exact(t, x)).max()

    print(f"largest error before: {error():.4f}")
    for _ in range(steps):
        step()
    print(f"largest error after: {error():.4f}")


if __name__ == "__main__":
    main()
