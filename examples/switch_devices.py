"""Move a model to another device and back in mid-training. Adam's state and the batch-norm statistics go with it."""

import numpy as np

import minidl as md
from minidl import data, models, ops, optim

away = "reference" if md.device() == "cpu" else md.available_devices()[0]  # a GPU, if there is one
samples = data.load().training


def train(itinerary):
    """One step on each device named, giving the losses."""
    md.seed(0)
    model = models.small_cnn()
    model.setup((1, 28, 28))
    adam = optim.Adam(model.parameters(), lr=1e-4)

    @md.compile
    def step(x, labels):
        with md.Tape() as tape:
            loss = ops.cross_entropy(model(x), labels)
        adam.step(tape.gradients(loss))
        return loss

    losses = []
    for number, device in enumerate(itinerary):
        model.to_device(device)
        rows = slice(16 * number, 16 * (number + 1))
        losses.append(step(samples.images[rows] / 255, samples.labels[rows]).item())  # arrays go where the weights are
    return np.array(losses)


itinerary = ["cpu", "cpu", away, away, "cpu", "cpu"]
moved, stayed = train(itinerary), train(["cpu"] * len(itinerary))
for device, loss, expected in zip(itinerary, moved, stayed, strict=True):
    print(f"{device:<10} loss {loss:.5f}, and {expected:.5f} without moving")
print(f"largest difference: {np.abs(moved - stayed).max():.7f}")
