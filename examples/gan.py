"""A GAN that learns a cloud of points: two models, a gradient penalty, and a running average of the generator."""

import copy

import numpy as np

import minidl as md
from minidl import layers, ops, optim

NOISE, BATCH, PENALTY = 8, 128, 0.05
CENTRE, SPREAD = np.array([2.0, -1.0]), np.array([0.5, 0.25])


def perceptron(outputs, width=32):
    """The generator is one of two outputs, from `NOISE` inputs. The discriminator has one output, from two."""
    return layers.Sequential(
        layers.Dense(width), layers.LeakyReLU(0.2), layers.Dense(width), layers.LeakyReLU(0.2), layers.Dense(outputs)
    )


def loss_for(logits, real):
    return ops.binary_cross_entropy_with_logits(logits, np.full(logits.shape, real, "float32"))


def gradient_penalty(discriminator, real, fake):
    """The squared slope of the discriminator between real and generated points, which keeps it smooth there."""
    share = ops.random_uniform((BATCH, 1), device=fake.device)
    between = share * real + (1 - share) * fake
    with md.Tape() as tape:
        verdicts = discriminator(between).sum()
    slopes = tape.gradients(verdicts, [between])[between]  # A tape around this call records it.
    return (slopes * slopes).sum(1).mean()


def distance(generator):
    """How far the mean and the spread of its points are from the data's."""
    points = generator(np.random.default_rng(1).normal(size=(1000, NOISE))).numpy()
    return np.linalg.norm([points.mean(0) - CENTRE, points.std(0) - SPREAD])


def main(steps=600):
    md.seed(0)
    device, data = md.device(), np.random.default_rng(0)
    generator, discriminator = perceptron(2).to_device(device), perceptron(1).to_device(device)
    discriminator.setup(generator.setup((NOISE,)))
    averaged = copy.deepcopy(generator).eval()
    for_generator = optim.Adam(generator.parameters(), 1e-3, betas=(0.5, 0.99))
    for_discriminator = optim.Adam(discriminator.parameters(), 4e-3, betas=(0.5, 0.99))

    @md.compile
    def step(real):
        with md.Tape() as tape:
            fake = generator(ops.random_normal((BATCH, NOISE), device=device))
            verdict, penalty = discriminator(fake), gradient_penalty(discriminator, real, fake)
            discriminator_loss = loss_for(discriminator(real), True) + loss_for(verdict, False) + PENALTY * penalty
            generator_loss = loss_for(verdict, True)
        # Both gradients are taken before either model changes.
        gradients = tape.gradients(discriminator_loss, discriminator.parameters(), keep=True)
        gradients |= tape.gradients(generator_loss, generator.parameters())
        for_discriminator.step(gradients)
        for_generator.step(gradients)
        for mean, weight in zip(averaged.variables(), generator.variables(), strict=True):
            mean.assign(mean + 0.01 * (weight - mean))

    print(f"distance before: {distance(averaged):.3f}")
    for _ in range(steps):
        step(data.normal(CENTRE, SPREAD, (BATCH, 2)))
    print(f"distance after: {distance(averaged):.3f}")


if __name__ == "__main__":
    main()
