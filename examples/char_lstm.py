"""An LSTM that learns a text a character at a time, and then writes it out again from its first words."""

import numpy as np

import minidl as md
from minidl import layers, ops, optim

TEXT = "ops own the maths, solvers own the hardware, layers own the parameters. " * 8


class CharLSTM(layers.Layer):
    """From (batch, steps) character numbers to (batch, steps, characters) logits for the next ones, and the state."""

    def __init__(self, characters=96, width=256, num_layers=2):
        super().__init__()
        self.embedding = layers.Embedding(characters, width)
        self.lstm = layers.LSTM(width, num_layers=num_layers)
        self.head = layers.Dense(characters)

    def forward(self, characters, state=None):
        y, state = self.lstm(self.embedding(characters), state)
        return self.head(y), state


def main(text=TEXT, steps=150, length=24, width=48):
    md.seed(0)
    generator = np.random.default_rng(0)
    alphabet, numbers = np.unique(list(text), return_inverse=True)
    model = CharLSTM(len(alphabet), width, num_layers=1).to_device(md.device())
    model.setup((length,), dtype="int64")
    adam = optim.Adam(model.parameters(), optim.WarmUp(optim.CosineDecay(0.03, steps), 5))

    @md.compile
    def step(windows):
        with md.Tape() as tape:
            logits, _ = model(windows[:, :-1])
            loss = ops.cross_entropy(logits.reshape(-1, len(alphabet)), windows[:, 1:].reshape(-1))
        adam.step(optim.clip_by_global_norm(tape.gradients(loss), 1.0))
        return loss

    for _ in range(steps):
        loss = step(numbers[generator.integers(len(text) - length, size=(16, 1)) + np.arange(length + 1)])
    print(f"loss: {loss.item():.3f}")

    written = list(numbers[:8])
    logits, state = model.eval()(np.array([written]))
    for _ in range(64):
        written.append(logits[0, -1].argmax().item())
        logits, state = model(np.array([written[-1:]]), state)
    print("".join(alphabet[written]))


if __name__ == "__main__":
    main()
