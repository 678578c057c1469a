"""The published transformers: for each family, the model that its config describes, and the names of its weights.

A table leads from the start of a published name to the start of ours, and `#` is a block's number. A name that leads to
None is not used: it is a constant that earlier writers stored, or it belongs to a head for another task.
"""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Annotated, Any, NamedTuple

import msgspec
import numpy as np

from minidl.ir.dtypes import Array
from minidl.layers import MLP, Dense, Layer, LayerNorm, RMSNorm, RotaryPositions, SelfAttention, TransformerBlock
from minidl.models.config import Options
from minidl.models.encoders import Bert, ClassHead, MaskedTokenHead, VisionTransformer
from minidl.models.language import LanguageModel

_Count = Annotated[int, msgspec.Meta(gt=0)]
_Positive = Annotated[float, msgspec.Meta(gt=0)]
_ACTIVATIONS = {"gelu": "gelu", "relu": "relu", "silu": "silu", "swish": "silu"}
_ACTIVATIONS |= {"gelu_python": "gelu"} | dict.fromkeys(("gelu_new", "gelu_fast", "gelu_pytorch_tanh"), "gelu_tanh")


def _gpt2(config: Options) -> Layer:
    config.require(scale_attn_weights=True, scale_attn_by_inverse_layer_idx=False, n_special=0)
    width, norm = config.get("n_embd", int), partial(LayerNorm, eps=config.get("layer_norm_epsilon", float, 1e-5))
    blocks = [
        TransformerBlock(
            SelfAttention(config.get("n_head", int), causal=True, dropout=config.get("attn_pdrop", float, 0.1)),
            MLP(config.get("n_inner", int, 4 * width), config.choice("activation_function", _ACTIVATIONS, "gelu_new")),
            norm=norm,
            dropout=config.get("resid_pdrop", float, 0.1),
        )
        for _ in range(config.get("n_layer", _Count))
    ]
    return LanguageModel(
        config.get("vocab_size", int),
        width,
        blocks,
        positions=config.get("n_positions", int, 1024),
        norm=norm,
        tied=config.get("tie_word_embeddings", bool, True),
        dropout=config.get("embd_pdrop", float, 0.1),
    )


def _gpt2_arrays(name: str, x: Array) -> dict[str, Array]:
    """GPT-2 stores a block's matrices as (inputs, outputs), with the query, key and value side by side."""
    x = x.T if name.startswith("blocks.") else x
    if ".qkv." not in name:
        return {name: x}
    parts = zip(("query", "key", "value"), np.array_split(np.atleast_1d(x), 3), strict=True)
    return {name.replace("qkv", part): array for part, array in parts}


_GPT2_NAMES = {
    "wte.weight": "token_embedding",
    "wpe.weight": "position_embedding",
    "h.#.ln_1": "blocks.#.attention_norm",
    "h.#.attn.c_attn": "blocks.#.attention.qkv",
    "h.#.attn.c_proj": "blocks.#.attention.output",
    "h.#.attn.bias": None,
    "h.#.attn.masked_bias": None,
    "h.#.ln_2": "blocks.#.mlp_norm",
    "h.#.mlp.c_fc": "blocks.#.mlp.up",
    "h.#.mlp.c_proj": "blocks.#.mlp.down",
    "ln_f": "norm",
    "lm_head": "head",
}


def _rotary(config: Options, head_width: int) -> RotaryPositions:
    new, old = config.get("rope_parameters", dict, {}), config.get("rope_scaling", dict, {})
    if new and old and new != old:  # The transformers library would drop rope_parameters, and its rope_theta.
        raise config.unsupported("rope_scaling", "It differs from rope_parameters, so merge it into those.")
    given = dict(new or old)
    rope = Options({"rope_type": given.pop("type", None), **given}, config.file)
    base = rope.get("rope_theta", _Positive, config.get("rope_theta", _Positive, 10000.0))
    kind = rope.choice("rope_type", {name: name for name in ("default", "linear", "dynamic", "llama3")}, "default")
    stretch = 1.0 if kind == "default" else rope.get("factor", _Positive)
    if kind == "dynamic":  # This kind stretches only texts longer than the model's positions, which are refused.
        stretch = 1.0
    if kind == "llama3":
        # Pairs that turned often within the first context keep their rate, and those that turned seldom are stretched.
        rates = base ** (-np.arange(0, head_width, 2) / head_width)
        turns = rates * rope.get("original_max_position_embeddings", int) / (2 * math.pi)
        bounds = rope.get("low_freq_factor", float), rope.get("high_freq_factor", float)
        stretch = 1 / np.interp(turns, bounds, (1 / stretch, 1))
    for options in (config, rope):
        options.require(partial_rotary_factor=1, rope_interleaved=False)
    rope.refuse_the_rest()
    return RotaryPositions(base, stretch)


def _llama(config: Options, qkv_bias: bool = False, windows: Mapping[int, int | None] = {}) -> Layer:
    """Return a Llama. `windows` has the sliding windows of any blocks, by their numbers."""
    width, heads = config.get("hidden_size", int), config.get("num_attention_heads", _Count)
    head_width, bias = config.get("head_dim", int, width // heads), config.get("attention_bias", bool, False)
    norm = partial(RMSNorm, eps=config.get("rms_norm_eps", float, 1e-6))
    activation = config.choice("hidden_act", _ACTIVATIONS, "silu")
    blocks = [
        TransformerBlock(
            SelfAttention(
                heads,
                kv_heads=config.get("num_key_value_heads", int, heads),
                head_width=head_width,
                causal=True,
                window=windows.get(number),
                rotary=_rotary(config, head_width),
                bias=bias or qkv_bias,
                output_bias=bias,
                dropout=config.get("attention_dropout", float, 0),
            ),
            MLP(config.get("intermediate_size", int), activation, gated=True, bias=config.get("mlp_bias", bool, False)),
            norm=norm,
        )
        for number in range(config.get("num_hidden_layers", _Count))
    ]
    return LanguageModel(
        config.get("vocab_size", int),
        width,
        blocks,
        positions=config.get("max_position_embeddings", int, 2048),
        learned_positions=False,
        norm=norm,
        tied=config.get("tie_word_embeddings", bool, False),
    )


def _window(config: Options) -> int | None:
    return None if "sliding_window" in config.nulls else int(config.get("sliding_window", _Count, 4096))


def _mistral(config: Options) -> Layer:
    return _llama(config, windows=dict.fromkeys(range(config.get("num_hidden_layers", _Count)), _window(config)))


def _qwen2(config: Options) -> Layer:
    numbers, first = range(config.get("num_hidden_layers", _Count)), config.get("max_window_layers", int, 28)
    window = _window(config) if config.get("use_sliding_window", bool, False) else None
    windows = dict.fromkeys(numbers[first:] if window else (), window)
    kinds = ["sliding_attention" if number in windows else "full_attention" for number in numbers]
    config.require(use_mrope=False, layer_types=kinds)
    config.asked.add("sliding_window")  # A config gives its size even where it is turned off.
    return _llama(config, qkv_bias=True, windows=windows)


_LLAMA_NAMES = {
    "embed_tokens.weight": "token_embedding",
    "layers.#.input_layernorm": "blocks.#.attention_norm",
    "layers.#.self_attn.q_proj": "blocks.#.attention.query",
    "layers.#.self_attn.k_proj": "blocks.#.attention.key",
    "layers.#.self_attn.v_proj": "blocks.#.attention.value",
    "layers.#.self_attn.o_proj": "blocks.#.attention.output",
    "layers.#.self_attn.rotary_emb.inv_freq": None,
    "layers.#.post_attention_layernorm": "blocks.#.mlp_norm",
    "layers.#.mlp.gate_proj": "blocks.#.mlp.gate",
    "layers.#.mlp.up_proj": "blocks.#.mlp.up",
    "layers.#.mlp.down_proj": "blocks.#.mlp.down",
    "norm": "norm",
    "lm_head": "head",
}


def _encoder(config: Options, norm_first: bool, usual_dropout: float, bias: bool = True) -> dict[str, Any]:
    """Return the arguments that BERT and ViT share."""
    eps, dropout = config.get("layer_norm_eps", float, 1e-12), config.get("hidden_dropout_prob", float, usual_dropout)
    heads = config.get("num_attention_heads", _Count)
    attention_dropout = config.get("attention_probs_dropout_prob", float, usual_dropout)
    blocks = [
        TransformerBlock(
            SelfAttention(heads, bias=bias, output_bias=True, dropout=attention_dropout),
            MLP(config.get("intermediate_size", int), config.choice("hidden_act", _ACTIVATIONS, "gelu")),
            norm=partial(LayerNorm, eps=eps),
            norm_first=norm_first,
            dropout=dropout,
        )
        for _ in range(config.get("num_hidden_layers", _Count))
    ]
    return {"width": config.get("hidden_size", int), "blocks": blocks, "eps": eps, "dropout": dropout}


def _classes(config: Options) -> int:
    return int(config.get("num_labels", int, len(config.get("id2label", dict, {})) or 2))


def _bert(config: Options, task: str | None = None) -> Layer:
    config.require(position_embedding_type="absolute", tie_word_embeddings=True)
    shared, vocabulary = _encoder(config, norm_first=False, usual_dropout=0.1), config.get("vocab_size", int)
    dropout = config.get("classifier_dropout", float, shared["dropout"])
    head: Layer | None = None
    if task == "masked tokens":
        activation = config.choice("hidden_act", _ACTIVATIONS, "gelu")
        head = MaskedTokenHead(vocabulary, shared["width"], activation, shared["eps"])
    elif task:
        head = ClassHead(_classes(config), Dense(shared["width"]) if task == "texts" else None, dropout)
    positions, types = config.get("max_position_embeddings", int, 512), config.get("type_vocab_size", int, 2)
    return Bert(vocabulary, positions=positions, types=types, head=head, **shared)


_ENCODER_NAMES = {
    "encoder.layer.#.attention.output.dense": "blocks.#.attention.output",
    "encoder.layer.#.intermediate.dense": "blocks.#.mlp.up",
    "encoder.layer.#.output.dense": "blocks.#.mlp.down",
    "pooler.dense": None,
}
_BERT_NAMES = _ENCODER_NAMES | {
    "embeddings.word_embeddings": "token_embedding",
    "embeddings.position_embeddings": "position_embedding",
    "embeddings.token_type_embeddings": "type_embedding",
    "embeddings.position_ids": None,
    "embeddings.LayerNorm": "norm",
    **{f"encoder.layer.#.attention.self.{x}": f"blocks.#.attention.{x}" for x in ("query", "key", "value")},
    "encoder.layer.#.attention.output.LayerNorm": "blocks.#.attention_norm",
    "encoder.layer.#.output.LayerNorm": "blocks.#.mlp_norm",
    "cls.seq_relationship": None,
}
_MASKED_TOKEN_NAMES = {
    "cls.predictions.transform.dense": "head.transform",
    "cls.predictions.transform.LayerNorm": "head.norm",
    "cls.predictions.bias": "head.bias",
    "cls.predictions.decoder.bias": "head.bias",
    "cls.predictions.decoder.weight": "token_embedding.weight",
}


def _vit(config: Options, classifies: bool = False) -> Layer:
    side = config.get("image_size", int | tuple[int, int], 224)
    return VisionTransformer(
        (config.get("num_channels", int, 3), *(side if isinstance(side, tuple) else (side, side))),
        config.get("patch_size", int, 16),
        classes=_classes(config) if classifies else None,
        **_encoder(config, norm_first=True, usual_dropout=0, bias=config.get("qkv_bias", bool, True)),
    )


_VIT_NAMES = _ENCODER_NAMES | {
    "embeddings.cls_token": "class_token",
    "embeddings.position_embeddings": "position_embedding",
    "embeddings.patch_embeddings.projection": "patches",
    **{f"encoder.layer.#.attention.attention.{x}": f"blocks.#.attention.{x}" for x in ("query", "key", "value")},
    "encoder.layer.#.layernorm_before": "blocks.#.attention_norm",
    "encoder.layer.#.layernorm_after": "blocks.#.mlp_norm",
    "layernorm": "norm",
    "classifier": "fc",
}


class Architecture(NamedTuple):
    model: Callable[[Options], Layer]
    prefix: str  # The published names may begin with this.
    names: Mapping[str, str | None]
    arrays: Callable[[str, Array], dict[str, Array]] = lambda name, x: {name: x}


ARCHITECTURES = {
    "GPT2LMHeadModel": Architecture(_gpt2, "transformer.", _GPT2_NAMES, _gpt2_arrays),
    "LlamaForCausalLM": Architecture(_llama, "model.", _LLAMA_NAMES),
    "MistralForCausalLM": Architecture(_mistral, "model.", _LLAMA_NAMES),
    "Qwen2ForCausalLM": Architecture(_qwen2, "model.", _LLAMA_NAMES),
    "BertModel": Architecture(_bert, "bert.", _BERT_NAMES),
    "BertForMaskedLM": Architecture(partial(_bert, task="masked tokens"), "bert.", _BERT_NAMES | _MASKED_TOKEN_NAMES),
    "BertForPreTraining": Architecture(
        partial(_bert, task="masked tokens"), "bert.", _BERT_NAMES | _MASKED_TOKEN_NAMES
    ),
    "BertForSequenceClassification": Architecture(
        partial(_bert, task="texts"), "bert.", _BERT_NAMES | {"pooler.dense": "head.pooler", "classifier": "head.fc"}
    ),
    "BertForTokenClassification": Architecture(
        partial(_bert, task="tokens"), "bert.", _BERT_NAMES | {"classifier": "head.fc"}
    ),
    "BertForQuestionAnswering": Architecture(
        partial(_bert, task="tokens"), "bert.", _BERT_NAMES | {"qa_outputs": "head.fc"}
    ),
    "ViTModel": Architecture(_vit, "vit.", _VIT_NAMES),
    "ViTForImageClassification": Architecture(partial(_vit, classifies=True), "vit.", _VIT_NAMES),
}
