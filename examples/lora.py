"""Teach a language model a sentence with LoRA, and save only the adapters: `python lora.py [MODEL]`.

It needs `tokenizers` 1.0 or later. The model is a name on the Hugging Face hub, or a folder. By default it is
SmolLM2-135M-Instruct, a download of 270 MB. The adapters go into `adapters.safetensors` in the current folder.
"""

import sys
from pathlib import Path

import numpy as np
from tokenizers import Tokenizer

import minidl as md
from minidl import layers, ops, optim

PROMPT, ANSWER = "In minidl, ops own", " the maths, solvers own the hardware, and layers own the parameters."
FILE = "adapters.safetensors"


class LoRA(layers.Layer):
    """A frozen Dense layer with a trainable update of low rank, which starts at zero."""

    def __init__(self, dense, rank=8):
        super().__init__()
        self.dense = dense
        self.adapter = layers.Sequential(layers.Dense(rank, bias=False), layers.Dense(dense.out_features, bias=False))
        self.adapter.setup(dense.weight.shape[1:])
        self.adapter[1].weight.assign(0)

    def forward(self, x):
        return self.dense(x) + self.adapter(x)


def with_adapters(name):
    """Return the frozen model with adapters on its queries and values, and a layer that holds just those."""
    model, adapters = md.models.load(name).freeze().to_device(md.device()), []
    for path, layer in model.named_layers():
        if path.endswith((".query", ".value")):
            model.replace(path, lora := LoRA(layer))
            adapters.append(lora.adapter)
    return model, layers.Sequential(*adapters)


def main(name="HuggingFaceTB/SmolLM2-135M-Instruct", steps=40):
    md.seed(0)
    file = Path(name, "tokenizer.json")
    tokenizer = (Tokenizer.from_file(str(file)) if file.exists() else Tokenizer.from_pretrained(name)).compile()
    prompt, tokens = (np.array([tokenizer.encode(text).ids]) for text in (PROMPT, PROMPT + ANSWER))
    model, adapters = with_adapters(name)
    adam = optim.AdamW(adapters.parameters(), 0.003)

    @md.compile
    def step(tokens):
        with md.Tape() as tape:
            loss = ops.cross_entropy(model(tokens[:, :-1]).reshape(-1, model.vocabulary), tokens[:, 1:].reshape(-1))
        adam.step(tape.gradients(loss))
        return loss

    losses = [step(tokens).item() for _ in range(steps)]
    print(f"first loss: {losses[0]:.3f}\nlast loss: {losses[-1]:.3f}")
    md.save(adapters, FILE)
    print(f"saved bytes: {Path(FILE).stat().st_size}")

    model, adapters = with_adapters(name)  # This is all that another program would need.
    md.load(adapters, FILE)
    print(tokenizer.decode(model.generate(prompt, tokens.size - prompt.size).numpy()[0].tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:2])
