import copy
import weakref

import numpy as np
import pytest

import minidl as md
from minidl.models.sampling import Sampler
from minidl.support.context import without_collecting
from tests.models.published import FORMULAS, POSITIONS, TOKENS, publish

PROMPTS = [list(range(29)) + list(range(9)), [5, 3]]  # The first is read in two chunks.


def continued(family, weights, prompt, n):
    for _ in range(n):
        prompt = [*prompt, int(FORMULAS[family](weights, prompt)[-1].argmax())]
    return prompt


@pytest.fixture(scope="module")
def gpt2(tmp_path_factory):
    weights = publish(folder := tmp_path_factory.mktemp("gpt2"), "gpt2")
    return md.models.load(folder).to_device("reference"), weights


def test_unequal_prompts_continue_as_each_would_alone_without_a_cache(tmp_path, device):
    weights = publish(tmp_path, "llama")
    model = md.models.load(tmp_path).to_device(device)
    for prompts, n in ((PROMPTS, 10), ([[1, 2, 3], [4]], 5)):  # The second finds the caches filled.
        found = model.generate(prompts, n).numpy().tolist()
        assert found == [[0] * (len(prompts[0]) - len(p)) + continued("llama", weights, p, n) for p in prompts]
    assert model._programs.read_chunk._traces == model._programs.read_token._traces == 1


def test_a_long_prompt_is_read_in_long_chunks_and_then_in_short_ones(gpt2, monkeypatch):
    monkeypatch.setattr("minidl.models.language.CHUNK", 4)
    monkeypatch.setattr("minidl.models.language.LONG_CHUNK", 16)
    model, weights = copy.deepcopy(gpt2[0]), gpt2[1]
    assert model.generate(PROMPTS[:1], 3).numpy().tolist() == [continued("gpt2", weights, PROMPTS[0], 3)]
    assert model._programs.read_long_chunk._traces == model._programs.read_chunk._traces == 1


def test_generating_uses_no_dropout_keeps_the_mode_and_follows_new_weights(gpt2):
    model, weights = copy.deepcopy(gpt2[0]).train(), copy.deepcopy(gpt2[1])
    for _ in range(2):
        found = model.generate(PROMPTS, POSITIONS - 38).numpy()
        assert found[:, -10:].tolist() == [continued("gpt2", weights, p, 10)[-10:] for p in PROMPTS]
        assert model.training
        assert model.blocks[0].dropout.training
        weights["ln_f.weight"] *= -1
        model.norm.weight.assign(weights["ln_f.weight"])


def test_a_row_ends_at_stop_and_a_seed_repeats_a_sample(gpt2):
    def sampled(**options):
        md.seed(1)
        return gpt2[0].generate(np.array([[1], [2]]), 8, temperature=5, **options).numpy()[:, 1:]

    free = sampled()
    stop = int(free[0, 2])
    assert len(set(free[0, 2:])) > 1
    np.testing.assert_array_equal(sampled(stop=stop), np.where((free == stop).cumsum(1), stop, free))
    stops = [int(free[1, 4]), stop]
    ends = np.isin(free, stops).argmax(1, keepdims=True)
    np.testing.assert_array_equal(sampled(stop=stops), np.take_along_axis(free, np.minimum(range(8), ends), 1))


def test_other_values_of_the_sampling_options_compile_nothing(gpt2):
    model = copy.deepcopy(gpt2[0])
    for top_k in (1, 2, 3):
        model.generate([[1]], 2, temperature=1 / top_k, top_k=top_k, top_p=1 / top_k)
    assert model._programs.sample._traces == 1


@pytest.mark.parametrize("options", [{}, {"top_k": 2}])
def test_logits_that_are_not_finite_are_an_error(gpt2, options):
    model = copy.deepcopy(gpt2[0])
    model.norm.weight.assign(model.norm.weight * np.nan)
    with pytest.raises(md.MinidlError, match="not finite"):
        model.generate([[1]], 2, **options)


@pytest.mark.parametrize(
    ("options", "weights"),
    [
        ((0.5, None, None), [1, 16, 4, 9]),
        ((None, 3, None), [0, 4, 2, 3]),
        ((None, None, 0.65), [0, 4, 0, 3]),
        ((None, 2, 0.5), [0, 1, 0, 0]),
    ],
)
def test_tokens_are_drawn_in_proportion(options, weights, device):
    count = 10 * sum(weights)
    logits = md.tensor(np.log(np.tile([1.0, 4, 2, 3], (300, 1))), device, "float32")
    uniform = np.resize((np.arange(count) + 0.5) / count, (300, 1))
    drawn = md.compile(Sampler.choose)(Sampler.of(4, *options), logits, uniform).read()
    assert np.bincount(drawn[:count], minlength=4).tolist() == [10 * weight for weight in weights]


@pytest.mark.parametrize(
    ("tokens", "n", "options", "message"),
    [
        (PROMPTS, 11, {}, "has 48 positions.*need 49"),
        ([[TOKENS]], 1, {}, "token 30"),
        ([[1], []], 1, {}, "no row may be empty"),
        ([1, 2], 1, {}, r"\(batch, length\)"),
        ([[1.5]], 1, {}, "integers"),
        ([[1]], 1, {"top_p": 2}, "top_p"),
        ([[1]], 1, {"stop": TOKENS}, "stop"),
    ],
)
def test_a_bad_request_is_refused(gpt2, tokens, n, options, message):
    with pytest.raises(md.MinidlError, match=message):
        gpt2[0].generate(tokens, n, **options)


@pytest.mark.parametrize("wrap", [lambda model: model, md.compile], ids=["plain", "compiled"])
def test_a_model_that_has_written_frees_its_weights_and_caches_as_soon_as_it_is_dropped(gpt2, wrap):
    model = wrap(copy.deepcopy(gpt2[0]))
    with without_collecting():
        model.generate([[5, 3]], 2, top_k=2)
        held = list(map(weakref.ref, [*model.variables(), model._caches.each[0].keys]))
        del model
        assert all(each() is None for each in held)
