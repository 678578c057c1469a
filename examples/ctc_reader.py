"""A reader of lines of digits. It is told what each line says, but not where the digits are."""

import numpy as np

import minidl as md
from minidl import layers, ops, optim

# Each digit is three columns of five pixels, written as the bits of three numbers.
FONT = [(31, 17, 31), (9, 31, 1), (23, 21, 29), (17, 21, 31), (28, 4, 31)]
FONT += [(29, 21, 23), (31, 21, 23), (16, 16, 31), (31, 21, 31), (29, 21, 31)]
GLYPHS = np.array(FONT)[:, None, :] >> np.arange(5)[::-1, None] & 1
BLANK, LONGEST, WIDTH = 10, 5, 32


def lines(count, generator):
    """Noisy (count, 5, WIDTH) images with uneven gaps, their padded digits, and how many of those each has."""
    digits, lengths = generator.integers(10, size=(count, LONGEST)), generator.integers(1, LONGEST + 1, count)
    images = generator.normal(0, 0.1, (count, 5, WIDTH)).astype("float32")
    for image, text, length in zip(images, digits, lengths, strict=True):
        for digit, end in zip(text[:length], np.cumsum(generator.integers(4, 7, length)), strict=True):
            image[:, end - 3 : end] += GLYPHS[digit]
    return images, digits, lengths


def read(logits):
    """The likeliest class of each column, less repeats and blanks."""
    best = logits.argmax(0)
    return best[(best != BLANK) & (ops.diff(best, prepend=BLANK) != 0)].tolist()


def main(steps=300, batch=32):
    md.seed(0)
    generator = np.random.default_rng(0)
    model = layers.Sequential(
        layers.Convolution1D(48, 5, padding=2),
        layers.BatchNorm(),
        layers.ReLU(),
        layers.Convolution1D(48, 3, padding=1),
        layers.ReLU(),
        layers.Convolution1D(BLANK + 1, 1),
    ).to_device(md.device())
    model.setup((5, WIDTH))
    adam = optim.Adam(model.parameters(), optim.CosineDecay(0.01, steps))

    @md.compile
    def step(images, digits, lengths):
        with md.Tape() as tape:
            log_probs = ops.log_softmax(model(images), 1).transpose(2, 0, 1)
            loss = ops.ctc_loss(log_probs, digits, np.full(batch, WIDTH), lengths, blank=BLANK)
        adam.step(tape.gradients(loss))
        return loss

    for _ in range(steps):
        loss = step(*lines(batch, generator))
    print(f"loss: {loss:.3f}")

    images, digits, lengths = lines(50, generator)
    texts = zip(model.eval()(images), digits.tolist(), lengths, strict=True)
    print(f"lines read right: {np.mean([read(logits) == text[:length] for logits, text, length in texts]):.2f}")


if __name__ == "__main__":
    main()
