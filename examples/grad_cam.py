"""Grad-CAM: where a classifier looked, from the gradient of its answer by an inner layer's output."""

import numpy as np

import minidl as md
from minidl import layers, ops, optim


def classifier(classes=2):
    features = layers.Sequential(
        layers.Convolution(8, 3, padding=1), layers.ReLU(), layers.Convolution(16, 3, 2, padding=1), layers.ReLU()
    )
    return layers.Sequential(features, layers.GlobalAveragePooling(), layers.Dense(classes))


def grad_cam(model, layer, images):
    """For each image, a map of its size of how much each place speaks for the likeliest class."""
    with md.Tape() as tape, md.record(layer) as seen:
        score = model(images).max(1).sum()
    (features,) = seen
    weights = tape.gradients(score, [features])[features].mean((2, 3), keepdims=True)
    heat = ops.relu((weights * features).sum(1, keepdims=True))
    return ops.upsample(heat, size=images.shape[2:], mode="bilinear")[:, 0]


def pictures(generator, count, size=16):
    """Noise with a short bar somewhere, which lies (class 0) or stands (class 1); the labels; the bars' centres."""
    labels, centres = generator.integers(2, size=count), generator.integers(2, size - 2, (count, 2))
    reach = np.array([[0, 2], [2, 0]])[labels]
    bars = (abs(np.indices((size, size)) - centres[..., None, None]) <= reach[..., None, None]).all(1, keepdims=True)
    return (2 * bars + generator.normal(0, 0.1, bars.shape)).astype("float32"), labels, centres


def main(steps=80):
    md.seed(0)
    generator = np.random.default_rng(0)
    model = classifier().to_device(md.device())
    model.setup((1, 16, 16))
    adam = optim.Adam(model.parameters(), 0.02)

    @md.compile
    def step(images, labels):
        with md.Tape() as tape:
            loss = ops.cross_entropy(model(images), labels)
        adam.step(tape.gradients(loss))

    for _ in range(steps):
        step(*pictures(generator, 16)[:2])
    images, labels, centres = pictures(generator, 64)
    print(f"accuracy: {ops.accuracy(model.eval()(images), labels):.3f}")
    heat = grad_cam(model, model[0], images).numpy()
    peaks = np.transpose(np.unravel_index(heat.reshape(len(heat), -1).argmax(1), heat.shape[1:]))
    print(f"share of peaks on the mark: {np.mean(abs(peaks - centres).max(1) <= 2):.3f}")


if __name__ == "__main__":
    main()
