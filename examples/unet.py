"""A small U-Net that labels each pixel: it learns to find discs among squares of the same brightness."""

import numpy as np

import minidl as md
from minidl import layers, ops, optim


def double_convolution(width):
    def unit():
        return layers.Convolution(width, 3, padding=1, bias=False), layers.BatchNorm(), layers.ReLU()

    return layers.Sequential(*unit(), *unit())


class UNet(layers.Layer):
    """From images, or volumes, to logits for each pixel. Each width but the first halves the size."""

    def __init__(self, classes=2, widths=(32, 64, 128, 256)):
        super().__init__()
        self.down = [double_convolution(width) for width in widths]
        self.pool = layers.MaxPooling(2)
        self.enlarge = [layers.TransposedConvolution(width, 2, stride=2) for width in widths[-2::-1]]
        self.up = [double_convolution(width) for width in widths[-2::-1]]
        self.head = layers.Convolution(classes, 1)

    def forward(self, x):
        skipped = []
        for block in self.down[:-1]:
            skipped.append(block(x))
            x = self.pool(skipped[-1])
        x = self.down[-1](x)
        for enlarge, block in zip(self.enlarge, self.up, strict=True):
            x = block(ops.concatenate([skipped.pop(), enlarge(x)], axis=1))
        return self.head(x)


def pictures(generator, count, size=16):
    """Noisy images of one disc and one square, and the discs' pixels."""
    offsets = np.indices((size, size)) - generator.integers(3, size - 3, (2, count, 2, 1, 1))
    discs, squares = (offsets[0] ** 2).sum(1) <= 10, abs(offsets[1]).max(1) <= 1
    images = (discs | squares) + generator.normal(0, 0.2, discs.shape)
    return images[:, None].astype("float32"), discs.astype("int64")


def main(steps=60, widths=(8, 16)):
    md.seed(0)
    generator = np.random.default_rng(0)
    model = UNet(widths=widths).to_device(md.device())
    model.setup((1, 16, 16))
    adam = optim.Adam(model.parameters(), optim.CosineDecay(0.02, steps))

    @md.compile
    def step(images, labels):
        with md.Tape() as tape:
            loss = ops.cross_entropy(model(images), labels)
        adam.step(tape.gradients(loss))

    for _ in range(steps):
        step(*pictures(generator, 8))
    images, labels = pictures(generator, 32)
    found = model.eval()(images).argmax(1).numpy()
    print(f"intersection over union: {(found & labels).sum() / (found | labels).sum():.3f}")


if __name__ == "__main__":
    main()
