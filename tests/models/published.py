"""Tiny models in the published formats, and what they should compute, in NumPy."""

import json
import math

import numpy as np
from safetensors.numpy import save_file

WIDTH, HIDDEN, HEADS, TOKENS, POSITIONS = 16, 24, 4, 30, 48
SIZES = {"hidden_size": WIDTH, "intermediate_size": HIDDEN, "num_attention_heads": HEADS, "num_hidden_layers": 2}
TEXT = {"vocab_size": TOKENS, "max_position_embeddings": POSITIONS}
CONFIGS = {
    "gpt2": {
        "architectures": ["GPT2LMHeadModel"],
        "n_embd": WIDTH,
        "n_inner": HIDDEN,
        "n_head": HEADS,
        "n_layer": 2,
        "vocab_size": TOKENS,
        "n_positions": POSITIONS,
    },
    "llama": {"architectures": ["LlamaForCausalLM"], **SIZES, **TEXT, "num_key_value_heads": 2, "rope_theta": 100},
    "bert": {"architectures": ["BertForMaskedLM"], **SIZES, **TEXT},
    "vit": {"architectures": ["ViTForImageClassification"], **SIZES, "image_size": 16, "patch_size": 8},
}


class Weights(dict):
    """Draws each weight when a formula below first uses it."""

    def __init__(self):
        self.generator = np.random.default_rng(0)

    def __call__(self, name, *shape):
        if name not in self:
            self[name] = self.generator.normal(0, 0.5, shape).astype(np.float32)
        return self[name].astype(np.float64)

    def dense(self, name, x, outputs=WIDTH, bias=True):
        return x @ self(f"{name}.weight", outputs, x.shape[-1]).T + (self(f"{name}.bias", outputs) if bias else 0)

    def transposed(self, name, x, outputs=WIDTH):
        return x @ self(f"{name}.weight", x.shape[-1], outputs) + self(f"{name}.bias", outputs)

    def norm(self, name, x, eps=1e-12):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps)
        return x * self(f"{name}.weight", WIDTH) + self(f"{name}.bias", WIDTH)

    def rms(self, name, x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-6) * self(f"{name}.weight", WIDTH)


def gelu(x):
    return x * (1 + np.vectorize(math.erf)(x / math.sqrt(2))) / 2


def attention(q, k, v, causal=False, base=None, window=POSITIONS):
    """Each is one sequence's (length, features)."""
    length, width = len(q), WIDTH // HEADS
    q, k, v = (x.reshape(length, -1, width).repeat(WIDTH // x.shape[1], 1) for x in (q, k, v))
    if base:
        turns = np.exp(1j * np.arange(length)[:, None, None] * base ** (-np.arange(0, width, 2) / width))
        q, k = ((x[..., : width // 2] + 1j * x[..., width // 2 :]) * turns for x in (q, k))
    scores = np.einsum("qhw,khw->hqk", q, k.conj()).real / math.sqrt(width)
    weights = np.exp(scores - scores.max(-1, keepdims=True)) * (np.triu(np.tri(length), 1 - window) if causal else 1)
    return np.einsum("hqk,khw->qhw", weights / weights.sum(-1, keepdims=True), v).reshape(length, WIDTH)


def gpt2(w, tokens):
    x = w("wte.weight", TOKENS, WIDTH)[tokens] + w("wpe.weight", POSITIONS, WIDTH)[: len(tokens)]
    for at in ("h.0", "h.1"):
        qkv = w.transposed(f"{at}.attn.c_attn", w.norm(f"{at}.ln_1", x, 1e-5), 3 * WIDTH)
        x = x + w.transposed(f"{at}.attn.c_proj", attention(*np.split(qkv, 3, 1), causal=True))
        y = w.transposed(f"{at}.mlp.c_fc", w.norm(f"{at}.ln_2", x, 1e-5), HIDDEN)
        x = x + w.transposed(f"{at}.mlp.c_proj", y * (1 + np.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y**3))) / 2)
    return w.norm("ln_f", x, 1e-5) @ w("wte.weight").T


def llama(w, tokens, window=POSITIONS):
    x = w("model.embed_tokens.weight", TOKENS, WIDTH)[tokens]
    for at in ("model.layers.0", "model.layers.1"):
        y = w.rms(f"{at}.input_layernorm", x)
        qkv = (w.dense(f"{at}.self_attn.{n}_proj", y, WIDTH if n == "q" else WIDTH // 2, False) for n in "qkv")
        x = x + w.dense(f"{at}.self_attn.o_proj", attention(*qkv, True, 100, window), bias=False)
        y = w.rms(f"{at}.post_attention_layernorm", x)
        gate, up = (w.dense(f"{at}.mlp.{n}_proj", y, HIDDEN, False) for n in ("gate", "up"))
        x = x + w.dense(f"{at}.mlp.down_proj", gate / (1 + np.exp(-gate)) * up, bias=False)
    return w.dense("lm_head", w.rms("model.norm", x), TOKENS, False)


def bert_states(w, tokens):
    table = w("bert.embeddings.word_embeddings.weight", TOKENS, WIDTH)
    x = table[tokens] + w("bert.embeddings.position_embeddings.weight", POSITIONS, WIDTH)[: len(tokens)]
    x = w.norm("bert.embeddings.LayerNorm", x + w("bert.embeddings.token_type_embeddings.weight", 2, WIDTH)[0])
    for at in ("bert.encoder.layer.0", "bert.encoder.layer.1"):
        y = attention(*(w.dense(f"{at}.attention.self.{n}", x) for n in ("query", "key", "value")))
        x = w.norm(f"{at}.attention.output.LayerNorm", x + w.dense(f"{at}.attention.output.dense", y))
        y = w.dense(f"{at}.output.dense", gelu(w.dense(f"{at}.intermediate.dense", x, HIDDEN)))
        x = w.norm(f"{at}.output.LayerNorm", x + y)
    return x


def bert(w, tokens):
    x = gelu(w.dense("cls.predictions.transform.dense", bert_states(w, tokens)))
    x = w.norm("cls.predictions.transform.LayerNorm", x)
    return x @ w("bert.embeddings.word_embeddings.weight").T + w("cls.predictions.bias", TOKENS)


def vit(w, image):
    at = "vit.embeddings.patch_embeddings.projection"
    x = np.einsum("cyixj,ocij->yxo", image.reshape(3, 2, 8, 2, 8), w(f"{at}.weight", WIDTH, 3, 8, 8))
    x = np.concatenate([w("vit.embeddings.cls_token", 1, 1, WIDTH)[0], x.reshape(4, WIDTH) + w(f"{at}.bias", WIDTH)])
    x = x + w("vit.embeddings.position_embeddings", 1, 5, WIDTH)[0]
    for at in ("vit.encoder.layer.0", "vit.encoder.layer.1"):
        y = w.norm(f"{at}.layernorm_before", x)
        y = attention(*(w.dense(f"{at}.attention.attention.{n}", y) for n in ("query", "key", "value")))
        x = x + w.dense(f"{at}.attention.output.dense", y)
        y = w.dense(f"{at}.intermediate.dense", w.norm(f"{at}.layernorm_after", x), HIDDEN)
        x = x + w.dense(f"{at}.output.dense", gelu(y))
    return w.dense("classifier", w.norm("vit.layernorm", x[0]), 2)


FORMULAS = {"gpt2": gpt2, "llama": llama, "bert": bert, "vit": vit}


def inputs_for(family):
    generator = np.random.default_rng(1)
    return generator.random((2, 3, 16, 16), np.float32) if family == "vit" else generator.integers(TOKENS, size=(2, 7))


def publish(folder, family, config=None, arrays=None):
    """Write a model's files, with any changes to its config and arrays, and return its weights."""
    FORMULAS[family](weights := Weights(), inputs_for(family)[0])
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(CONFIGS[family] | (config or {})))
    save_file(
        {name: x for name, x in (weights | (arrays or {})).items() if x is not None}, folder / "model.safetensors"
    )
    return weights
