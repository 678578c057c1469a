import json
import shutil

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import save_file

import minidl as md
from minidl.support.errors import FileError
from tests.data.files import write_pictures
from tests.models.published import FORMULAS, TOKENS, WIDTH, Weights, bert_states, inputs_for, publish
from tests.support.arrays import assert_close


@pytest.mark.parametrize("family", FORMULAS)
def test_a_family_computes_its_formulas_and_has_each_weight_once(tmp_path, family):
    weights, inputs = publish(tmp_path, family), inputs_for(family)
    model = md.models.load(tmp_path).to_device("reference")
    assert_close(model(inputs).numpy(), np.stack([FORMULAS[family](weights, x) for x in inputs]), 1e-4)
    assert sum(x.size for x in model.parameters()) == sum(x.size for x in weights.values())


@pytest.mark.parametrize(
    ("family", "config"),
    [
        ("llama", {"rope_scaling": {"type": "dynamic", "factor": 4}}),
        ("llama", {"rope_theta": None, "rope_parameters": {"rope_type": "dynamic", "factor": 4, "rope_theta": 100}}),
        ("llama", {"max_sequence_length": 2, "unsloth_fixed": True, "bad_words_ids": [[1]], "suppress_tokens": [2]}),
        ("gpt2", {"activation_function": "gelu_fast", "n_special": 0, "predict_special_tokens": True}),
        ("bert", {"hidden_act": "gelu_python"}),
    ],
)
def test_other_spellings_of_a_config_give_the_same_logits(tmp_path, family, config):
    weights, tokens = publish(tmp_path, family, config), inputs_for(family)[:1]
    found = md.models.load(tmp_path).to_device("reference")(tokens).numpy()
    assert_close(found[0], FORMULAS[family](weights, tokens[0]), 1e-4)


def test_a_bert_from_pretraining_gives_the_logits_of_masked_tokens(tmp_path):
    unused = {"bert.pooler.dense.bias": np.ones(WIDTH, "f4"), "cls.seq_relationship.bias": np.ones(2, "f4")}
    weights, tokens = publish(tmp_path, "bert", {"architectures": ["BertForPreTraining"]}, unused), inputs_for("bert")
    found = md.models.load(tmp_path).to_device("reference")(tokens).numpy()
    assert_close(found[0], FORMULAS["bert"](weights, tokens[0]), 1e-4)


def test_a_bert_for_questions_gives_the_logits_of_the_start_and_the_end(tmp_path):
    weights, tokens = Weights(), inputs_for("bert")
    expected = weights.dense("qa_outputs", bert_states(weights, tokens[0]), 2)
    publish(tmp_path, "bert", {"architectures": ["BertForQuestionAnswering"]})
    save_file(weights, tmp_path / "model.safetensors")
    assert_close(md.models.load(tmp_path).to_device("reference")(tokens).numpy()[0], expected, 1e-4)


@pytest.mark.parametrize(("family", "kept"), [("gpt2", np.s_[3:]), ("llama", np.s_[3:]), ("bert", np.s_[:4])])
def test_padding_has_no_effect(tmp_path, family, kept):
    weights, tokens, mask = publish(tmp_path, family), inputs_for(family), np.zeros((2, 7), int)
    mask[0], mask[1, kept] = 1, 1
    found = md.models.load(tmp_path).to_device("reference")(tokens, mask).numpy()
    assert_close(found[1, kept], FORMULAS[family](weights, tokens[1, kept]), 1e-4)


@pytest.mark.parametrize("window", [None, 3])
def test_a_sliding_window_hides_earlier_tokens_with_and_without_a_cache(tmp_path, window):
    weights = publish(tmp_path, "llama", {"architectures": ["MistralForCausalLM"], "sliding_window": window})
    model = md.models.load(tmp_path).to_device("reference")
    tokens = model.generate(inputs_for("llama")[:1], 5).numpy()
    expected = FORMULAS["llama"](weights, tokens[0], window or 12)
    assert_close(model(tokens).numpy()[0], expected, 1e-4)
    assert tokens[0, -5:].tolist() == expected[-6:-1].argmax(1).tolist()


def test_shards_are_joined_and_a_lost_one_is_an_error(tmp_path):
    weights = publish(tmp_path, "llama")
    (tmp_path / "model.safetensors").unlink()
    with pytest.raises(FileError, match="only from safetensors"):
        md.models.load(tmp_path)
    shards = {name: f"{number % 2}.safetensors" for number, name in enumerate(weights)}
    for shard in set(shards.values()):
        save_file({name: x for name, x in weights.items() if shards[name] == shard}, tmp_path / shard)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    np.testing.assert_array_equal(md.models.load(tmp_path).head.weight.numpy(), weights["lm_head.weight"])
    (tmp_path / "1.safetensors").unlink()
    with pytest.raises(FileError, match=r"there is no .*1\.safetensors"):
        md.models.load(tmp_path)


@pytest.mark.parametrize(
    ("family", "config", "arrays", "message"),
    [
        ("llama", {"architectures": ["T5Model"]}, {}, "T5Model.*It has GPT2LMHeadModel"),
        ("llama", {"rope_scaling": {"type": "yarn", "factor": 2}}, {}, "rope_type='yarn'"),
        ("llama", {"rope_scaling": {"type": "linear"}, "rope_parameters": {"rope_theta": 9}}, {}, "merge it"),
        ("llama", {"sliding_window": 4}, {}, "sliding_window=4"),
        ("llama", {"hidden_act": "mish"}, {}, "hidden_act='mish'"),
        ("llama", {"hidden_size": "wide"}, {}, "hidden_size='wide'"),
        ("llama", {"num_key_value_heads": 3}, {}, "multiple of kv_heads"),
        ("llama", {"tie_word_embeddings": True}, {}, "tied to another weight"),
        ("llama", {"num_hidden_layers": 1}, {}, r"Surplus: blocks\.1"),
        ("llama", {}, {"lm_head.weight": None}, r"Missing: head\.weight"),
        ("llama", {}, {"lm_head.weight": np.ones((TOKENS, WIDTH + 1), "f4")}, "17 input features"),
        ("llama", {}, {"model.layers.0.self_attn.q_norm.weight": np.ones(4, "f4")}, "q_norm"),
        ("gpt2", {"scale_attn_by_inverse_layer_idx": True}, {}, "only False"),
        ("gpt2", {"n_special": 2}, {}, "n_special=2"),
        ("gpt2", {"n_positions": 5}, {}, r"position_embedding has shape \(5, 16\)"),
        ("gpt2", {}, {"ln_f.bias": np.full(WIDTH, np.nan, "f4")}, "holds NaN"),
        ("bert", {"position_embedding_type": "relative_key"}, {}, "relative_key"),
        ("bert", {"is_decoder": True}, {}, "is_decoder"),
        ("vit", {"hidden_size": None}, {}, "does not give hidden_size"),
    ],
)
def test_what_is_not_supported_or_does_not_fit_is_refused(tmp_path, family, config, arrays, message):
    publish(tmp_path, family, config, arrays)
    with pytest.raises(FileError, match=message):
        md.models.load(tmp_path)


def test_a_vit_opens_however_its_pictures_were_cut_to_size(tmp_path):
    publish(tmp_path, "vit")
    cropped = {"size": 20, "resample": 3, "do_center_crop": True, "crop_size": 16, "image_mean": 0.4}
    (tmp_path / "preprocessor_config.json").write_text(json.dumps(cropped))
    assert md.models.load(tmp_path).input_statistics == ((0.4,) * 3, (0.5,) * 3)


def test_a_vit_is_fine_tuned_on_its_own_kind_of_input_and_its_run_needs_no_other_file(tmp_path):
    publish(source := tmp_path / "vit", "vit")
    (source / "preprocessor_config.json").write_text('{"size": 16, "image_mean": [0.1, 0.2, 0.3], "image_std": 0.5}')
    photos = write_pictures(tmp_path / "photos", names=["a", "b", "c"], count=18)
    trained = md.training.fit(photos, pretrained=source, epochs=1, out=tmp_path / "run", device="reference")
    shutil.rmtree(source)
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(20, 50, 3), dtype=np.uint8))
    pixels = (np.asarray(image.resize((16, 16), Image.Resampling.BILINEAR)) / 255 - [0.1, 0.2, 0.3]) / 0.5
    expected = md.ops.softmax(trained.model.eval()(pixels.transpose(2, 0, 1)[None].astype("f4"))).numpy()
    assert_close(md.training.open_run(tmp_path / "run", device="reference").predict([image]), expected, 1e-4)
