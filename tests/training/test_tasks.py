"""Each task from end to end, and a user's own loss, tokens and signals."""

import json
import signal
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from safetensors.numpy import load_file

from minidl import Variable, data, layers, ops, training
from minidl.support.errors import ArgumentError, ShapeError, StateError
from minidl.training.checkpointer import Checkpointer

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(140, 3)).astype("f4")
SPOTS = RANDOM.integers(0, 256, (140, 1, 4, 4), np.uint8)
TOKENS = RANDOM.integers(0, 6, (140, 5))


def tagger():
    return layers.Sequential(layers.Embedding(6, 8), layers.Dense(6))


def token_loss(logits, targets):
    return ops.cross_entropy(logits.reshape(-1, 6), targets.reshape(-1))


# Each has its inputs and labels, a model, and fit's options.
CASES = {
    "quantity": (X, 5000 + 300 * X[:, 0], lambda: layers.Dense(1), {}),
    "skewed quantity": (X, 1e5 * np.exp(X[:, 0]), lambda: layers.Dense(1), {}),
    "quantities": (X, X[:, :2] * [1e-3, 1e3], lambda: layers.Dense(2), {}),
    "several labels": (X, X > 0.3, lambda: layers.Dense(3), {"lr": 0.5}),
    "masks": (SPOTS, SPOTS[:, 0] // 128, lambda: layers.Convolution(2, 1), {"lr": 0.5, "augment": False}),
    "tokens": (TOKENS, (TOKENS + 1) % 6, tagger, {"loss": token_loss, "lr": 0.3}),
}


def fit(case, out="run", **options):
    inputs, labels, model, usual = CASES[case]
    options = {"epochs": 4, "batch_size": 14, "lr": 0.2, "device": "reference", "verbose": False} | usual | options
    return training.fit((inputs, labels), model(), out=out, **options)


def lines(run):
    return [line | {"seconds": 0} for line in map(json.loads, Path(run, "metrics.jsonl").read_text().splitlines())]


@pytest.mark.parametrize("case", CASES)
def test_a_task_is_learnt_opened_again_and_exported(case):
    inputs, labels, model, options = CASES[case]
    result = fit(case).evaluate((inputs, labels))
    name, score = next(iter(result.metrics.items()))
    assert score < 0.1 if name == "held_out_loss" else score > 0.85
    assert lines("run")[-1][name] == pytest.approx(score, rel=1e-4)
    opened = training.open_run("run", model(), device="reference", loss=options.get("loss"))
    assert opened.evaluate((inputs, labels)).metrics == result.metrics
    opened.export("a.onnx")
    session = onnxruntime.InferenceSession("a.onnx")
    given = inputs[:4] / np.float32(255) if case == "masks" else inputs[:4]
    (outputs,) = session.run(None, {session.get_inputs()[0].name: given})
    finish = {"multilabel": ops.sigmoid, "segmentation": lambda x: ops.softmax(x, 1)}.get(opened.task, np.asarray)
    np.testing.assert_allclose(finish(outputs), opened.predict(inputs[:4]), rtol=1e-4, atol=1e-6)
    assert session.get_modelmeta().custom_metadata_map["task"] == opened.task


@pytest.mark.parametrize("case", ["skewed quantity", "several labels", "masks", "tokens"])
@pytest.mark.thorough
def test_a_stopped_run_of_any_task_resumes_to_the_same_bits(case, device, monkeypatch):
    def stopping(checkpointer, after_step=Checkpointer.after_step):
        if (checkpointer.trainer.progress.epoch, checkpointer.trainer.progress.steps) == (2, 3):
            signal.raise_signal(signal.SIGTERM)
        after_step(checkpointer)

    options = {"epochs": 2, "batch_size": 28, "validate": True, "deterministic": True, "device": device}
    fit(case, "unbroken", **options)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Checkpointer, "after_step", stopping)
        fit(case, **options)
    assert "no score yet" in Path("run/report.html").read_text("utf-8")
    fit(case, resume=True, **options)
    assert lines("run") == lines("unbroken")
    for name in ("best", "checkpoint"):
        np.testing.assert_equal(*(load_file(f"{run}/{name}.safetensors") for run in ("run", "unbroken")))


def test_the_metrics_follow_their_definitions():
    result = fit("quantity", epochs=1, lr=0.003).evaluate((X[:50] + 0.1, CASES["quantity"][1][:50]))
    errors = result.predicted.astype(float) - result.labels
    r2 = 1 - np.mean(errors**2) / result.labels.var()
    assert result.metrics == pytest.approx({"r2": r2, "rmse": np.mean(errors**2) ** 0.5, "mae": np.abs(errors).mean()})
    assert result.interval[0] < r2 < result.interval[1]
    assert result.baseline["r2"] == pytest.approx(0, abs=1e-9)
    with pytest.raises(StateError, match="has no accuracy"):
        _ = result.accuracy
    result = fit("several labels", "labels", epochs=1, lr=0.003).evaluate((X + 0.1, X > 0.3))
    true, given = result.labels > 0, result.predicted > 0
    f1 = np.mean(2 * (true & given).sum(0) / (true.sum(0) + given.sum(0)))
    assert result.metrics == pytest.approx({"f1": f1, "accuracy": (true == given).all(1).mean()})
    classifier, masks = fit("masks", "masks", epochs=1, lr=0.01), SPOTS[:9, 0] // 64 % 2
    masks[:, 0] = 255
    given = classifier.predict(~SPOTS[:9]).argmax(1)[:, 1:]
    iou = np.mean(
        [((given == c) & (masks[:, 1:] == c)).sum() / ((given == c) | (masks[:, 1:] == c)).sum() for c in (0, 1)]
    )
    assert classifier.evaluate((~SPOTS[:9], masks)).metrics["iou"] == pytest.approx(iou)


def test_a_few_samples_without_a_mistake_leave_the_score_in_doubt():
    classifier, corners = fit("several labels"), 3 * np.sign(X[:20]) + X[:20]
    result = classifier.evaluate((corners, corners > 0))
    assert result.metrics["f1"] == 1
    assert result.interval == pytest.approx((0.839, 1), abs=1e-3)  # This is Wilson's for 20 of 20.


def test_a_loss_of_the_users_own_is_minimised_and_is_needed_to_resume():
    def upper_decile(outputs, labels):
        errors = labels - outputs[:, 0]
        return ops.maximum(0.9 * errors, -0.1 * errors).mean()

    options = {"out": "run", "epochs": 8, "lr": 0.3, "device": "reference", "verbose": False}
    labels = np.random.default_rng(1).uniform(0, 10, len(X))
    classifier = training.fit((X, labels), layers.Dense(1), loss=upper_decile, **options)
    assert classifier.predict(X).mean() == pytest.approx(9, abs=0.5)
    with pytest.raises(ArgumentError, match="began with a loss of your own"):
        training.fit((X, labels), layers.Dense(1), resume=True, **options)
    with pytest.raises(ShapeError, match="Tensor of one number, but this gave shape"):
        training.fit((X, labels), layers.Dense(1), loss=lambda y, labels: y, **options | {"out": "other"})


def test_a_data_set_that_was_loaded_beforehand_gives_a_loss_its_labels_unchanged():
    dataset = data.load(CASES["tokens"][:2])
    classifier = training.fit(
        dataset, tagger(), loss=token_loss, out="run", epochs=1, device="reference", verbose=False
    )
    assert classifier.evaluate(dataset).metrics == {"held_out_loss": pytest.approx(lines("run")[0]["held_out_loss"])}


def test_tokens_reach_a_model_that_looks_them_up_without_an_embedding():
    class Lookup(layers.Layer):
        def __init__(self):
            super().__init__()
            self.table = Variable(np.zeros((6, 2), "f4"))

        def forward(self, tokens):
            return ops.take(self.table, tokens[:, 0], 0)

    labels = TOKENS[:, 0] % 2
    classifier = training.fit((TOKENS, labels), Lookup(), out="run", epochs=1, device="reference", verbose=False)
    assert classifier.predict(TOKENS).argmax(1).tolist() == labels.tolist()

    tokens = np.resize(TOKENS, (1030, TOKENS.shape[1]))  # The last batch is short, and has a token that is unknown.
    expected = classifier.predict(tokens)
    tokens[1027, 0], expected[1027] = 6, np.nan
    with pytest.warns(UserWarning, match="1 of 1,030 samples get NaN.*the index 6 is outside"):
        np.testing.assert_array_equal(classifier.predict(tokens), expected)


class Recurrent(layers.Layer):
    def __init__(self):
        super().__init__()
        self.gru, self.head = layers.GRU(16), layers.Dense(2)

    def forward(self, x):
        return self.head(self.gru(x)[0].mean(1))


def convolutional():
    return layers.Sequential(layers.Convolution1D(4, 3), layers.GlobalAveragePooling(), layers.Dense(2))


@pytest.mark.parametrize(
    ("shape", "model"), [((2, 16), convolutional), ((16,), convolutional), ((4, 2), Recurrent), ((16, 2), lambda: None)]
)
def test_signals_reach_the_model_with_one_axis_of_time(shape, model):
    labels = np.arange(60) % 2
    signals = (np.random.default_rng(0).normal(size=(*shape[::-1], 60)) + 3 * labels).T * 40 + 900
    options = {"epochs": 3, "batch_size": 18, "lr": 0.05, "device": "reference", "verbose": False}
    training.fit((signals, labels), model(), out="run", **options)
    assert training.open_run("run", model(), device="reference").predict(signals[:6]).argmax(1).tolist() == [0, 1] * 3
