"""A small GPT that learns a text from nothing, a character at a time: `python small_gpt.py [TEXT_FILE]`."""

import sys
from pathlib import Path

import numpy as np

import minidl as md
from minidl import layers, ops, optim

TEXT = "ops own the maths, solvers own the hardware, layers own the parameters. " * 8


def small_gpt(vocabulary, width, depth, positions):
    blocks = [
        layers.TransformerBlock(
            layers.SelfAttention(4, causal=True, rotary=layers.RotaryPositions(), bias=False),
            layers.MLP(3 * width, "silu", gated=True, bias=False),
            norm=layers.RMSNorm,
        )
        for _ in range(depth)
    ]
    return md.models.LanguageModel(
        vocabulary, width, blocks, positions=positions, learned_positions=False, norm=layers.RMSNorm
    )


def main(text=TEXT, steps=150, length=64, width=32, depth=2, lr=0.01):
    md.seed(0)
    generator = np.random.default_rng(0)
    alphabet, tokens = np.unique(list(text), return_inverse=True)
    model = small_gpt(len(alphabet), width, depth, length).to_device(md.device())
    model.setup((length,), dtype="int64")
    adam = optim.AdamW(model.parameters(), optim.WarmUp(optim.CosineDecay(lr, steps), 10))

    @md.compile
    def step(windows):
        with md.Tape() as tape:
            logits = model(windows[:, :-1])
            loss = ops.cross_entropy(logits.reshape(-1, len(alphabet)), windows[:, 1:].reshape(-1))
        adam.step(optim.clip_by_global_norm(tape.gradients(loss), 1.0))
        return loss

    for _ in range(steps):
        loss = step(tokens[generator.integers(len(text) - length, size=(16, 1)) + np.arange(length + 1)])
    print(f"loss: {loss.item():.3f}")
    print("".join(alphabet[model.generate(tokens[None, :8], length - 8, top_p=0.9).numpy()[0]]))


if __name__ == "__main__":
    if len(sys.argv) > 1:
        main(Path(sys.argv[1]).read_text(encoding="utf-8"), steps=2000, length=128, width=128, depth=4, lr=0.003)
    else:
        main()
