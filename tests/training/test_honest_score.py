"""The figure that a run ends with says how the model does on new samples."""

import json
import re
import warnings
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from safetensors.numpy import load_file

from minidl import data, layers, onnx, ops, training
from minidl.support.errors import FileError

pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def memoriser():
    return layers.Sequential(layers.Flatten(), layers.Dense(64), layers.ReLU(), layers.Dense(2))


def fit(source, model=memoriser, out="run", **options):
    return training.fit(source, model(), out=out, **{"epochs": 10, "batch_size": 64, "device": "reference"} | options)


def printed_accuracy(capsys):
    return float(re.search(r"^score +accuracy ([\d.]+)%", capsys.readouterr().out, re.MULTILINE)[1]) / 100


def last_loss():
    return json.loads(Path("run/metrics.jsonl").read_text().splitlines()[-1])["loss"]


def write(path, labels, **columns):
    rows = (",".join(map(str, row)) for row in zip(*columns.values(), labels, strict=True))
    Path(path).write_text("\n".join([",".join([*columns, "label"]), *rows]))
    return path


def noise(count, seed=0, columns=20):
    random = np.random.default_rng(seed)
    return random.normal(size=(count, columns)).round(4), random.choice(["no", "yes"], count)


def named(features):
    return {f"x{number}": column for number, column in enumerate(features.T)}


@pytest.mark.parametrize("validate", [False, True])
def test_the_held_out_labels_influence_no_weight(validate, capsys):
    (x, y), (x_test, y_test), scores = noise(100), noise(20, seed=1), []
    for out, labels in (("run", y_test), ("flipped", np.where(y_test == "no", "yes", "no"))):
        np.savez("a.npz", x_train=x, y_train=y, x_test=x_test, y_test=labels)
        result = fit("a.npz", out=out, validate=validate).evaluate()
        scores.append(printed_accuracy(capsys))
        assert result.accuracy == pytest.approx(scores[-1])
    np.testing.assert_equal(load_file("run/best.safetensors"), load_file("flipped/best.safetensors"))
    assert sum(scores) == pytest.approx(1)


def test_with_val_and_test_the_first_chooses_the_epoch_and_the_second_gives_the_score(capsys):
    x = noise(160, columns=2)[0]
    y = x[:, 0] > 0
    np.savez(
        "a.npz", x_train=x[:100], y_train=y[:100], x_val=x[100:130], y_val=~y[100:130], x_test=x[130:], y_test=y[130:]
    )
    classifier = fit("a.npz", lambda: layers.Dense(2), lr=0.5)
    printed = capsys.readouterr().out
    assert "100 training, 30 validation and 30 held-out" in printed
    assert "best.safetensors (epoch 1)" in printed
    assert classifier.evaluate().labels.tolist() == y[130:].tolist()


def test_eight_tables_of_noise_score_as_chance(capsys):
    scores = []
    for seed in range(8):
        fit(noise(200, seed, columns=5), lambda: layers.Dense(2), f"run{seed}", lr=3, epochs=3)
        scores.append(printed_accuracy(capsys))
    assert np.mean(scores) == pytest.approx(0.5, abs=0.08)


def test_rows_that_come_twice_under_other_identifiers_score_as_chance(capsys):
    x, y = noise(300)
    twice = np.random.default_rng(0).permutation(600) % 300
    fit(write("a.csv", y[twice], id=range(600), **named(x[twice])), lr=0.1, validate=False)
    assert last_loss() < 0.3
    assert printed_accuracy(capsys) < 0.7


def test_a_patients_samples_score_as_chance_when_they_are_kept_together(capsys):
    (x, y), patients = noise(200), np.arange(600) % 200
    table = write("a.csv", y[patients], patient=patients, **named(x[patients] + 0.1 * noise(600, 1)[0]))
    fit(table, out="leaky", ignore="patient", lr=0.1, validate=False)
    assert printed_accuracy(capsys) > 0.85
    classifier = fit(table, group="patient", lr=0.1, validate=False)
    assert printed_accuracy(capsys) < 0.7
    later = write("b.csv", y, patient=range(200), **named(x + 0.1 * noise(200, 2)[0]))
    assert classifier.evaluate(later).left_out == 200 - len(classifier.evaluate().labels) // 3


def test_copies_of_photographs_score_as_chance_however_they_were_saved(capsys):
    random = np.random.default_rng(0)
    for number in range(40):
        image = Image.fromarray(random.integers(0, 256, (6, 6, 3), np.uint8)).resize((32, 32), Image.Resampling.BICUBIC)
        (folder := Path("photos", random.choice(["a", "b"]))).mkdir(parents=True, exist_ok=True)
        image.save(folder / f"{number}.png")
        image.save(folder / f"copy of {number}.jpg", quality=85)
        image.resize((24, 24)).save(folder / f"small {number}.png")
    classifier = fit("photos", image_size=6, augment=False, epochs=1, workers=0)
    held_out = [re.search(r"\d+", Path(file).name)[0] for file in classifier.evaluate()._samples.files]
    assert len(held_out) == 3 * len(set(held_out)) > 9
    for file in Path("photos").glob("*/*.png"):
        file.unlink()
    assert classifier.evaluate("photos").left_out == 40 - len(set(held_out))


def test_evaluate_leaves_out_and_counts_the_rows_that_were_trained_on():
    x, y = noise(200, columns=3)
    classifier = fit(write("a.csv", y, **named(x)), epochs=1, validate=True, verbose=False)
    own = classifier.evaluate()
    Path("a.csv").unlink()
    result = classifier.evaluate(write("b.csv", y[::-1], **dict(reversed(named(x[::-1]).items()))))
    assert (result.left_out, result.accuracy) == (200 - len(own.labels), own.accuracy)
    assert classifier.evaluate(write("c.csv", y, **named(x + 0.5))).left_out == 0


def test_evaluate_refuses_codes_for_a_model_that_was_trained_on_names():
    x, y = noise(40)
    classifier = fit((x, y), epochs=1, verbose=False)
    with pytest.raises(FileError, match=r"class '0', .* only 'no', 'yes'. Replace the codes"):
        classifier.evaluate((x + 1, (y == "no").astype(int)))


def test_a_rare_class_is_learnt_and_a_model_that_finds_none_of_it_says_so(capsys):
    x = noise(2000, columns=2)[0]
    y = np.where(np.arange(2000) < 90, "sick", "well")
    fit((x, y), lambda: layers.Dense(2), epochs=3)
    for text in (capsys.readouterr().out, Path("run/report.html").read_text("utf-8").replace("&#39;", "'")):
        assert "always guessing the commonest class: accuracy 95.50%" in text
        assert "sick: 0.0% of 9" in text
        assert "finds none of the samples of 'sick'" in text
        assert "95% interval of the accuracy: 91.67% to 97.61%" in text  # This is Wilson's for 191 of 200.
    # Unweighted, the best rule for classes that overlap this much finds 13% of the sick; weighted, it finds 47%.
    classifier = fit((x + [1.6, 0] * (y == "sick")[:, None], y), lambda: layers.Dense(2), "other", lr=0.3)
    assert np.mean(classifier.predict(noise(500, 1, columns=2)[0] + [1.6, 0]).argmax(1) == 0) > 0.3


def test_a_test_part_of_nothing_but_copies_gives_way_to_a_split(capsys):
    x, y = noise(200)
    np.savez("a.npz", x_train=x, y_train=y, x_test=x[:50], y_test=y[:50])
    with pytest.warns(UserWarning, match="all the held-out samples are copies"):
        classifier = fit("a.npz", epochs=1, validate=False)
    assert "179 training and 21 held-out" in capsys.readouterr().out
    assert len(classifier.evaluate().labels) == 21
    assert classifier.evaluate((x[1:], y[1:])).left_out == 178


def test_a_test_part_that_repeats_the_validation_part_chooses_no_epoch():
    x, y = noise(40)
    np.savez("a.npz", x_train=x[:30], y_train=y[:30], x_val=x[30:], y_val=y[30:], x_test=x[30:], y_test=y[30:])
    with pytest.warns(UserWarning, match="repeat the validation samples"):
        dataset = data.load("a.npz")
    assert (len(dataset.training), dataset.validation, len(dataset.held_out)) == (30, None, 10)


def test_a_score_on_nothing_but_training_samples_is_called_a_fit_and_has_no_interval():
    dataset = data.load(noise(40))
    result = fit(dataset, epochs=1, verbose=False).evaluate(dataset.training)
    assert result._lines()[0][0] == "fit"
    assert (result.interval, result._record()["trained_on"]) == (None, len(dataset.training))


def sorted_noise(counter):
    return np.column_stack([noise(len(counter), columns=3)[0], counter]), np.arange(len(counter)) >= len(counter) // 2


@pytest.mark.parametrize("saved", [False, True], ids=["arrays", "npz"])
def test_a_column_that_numbers_an_arrays_rows_reaches_neither_the_model_nor_its_export(saved, capsys):
    x, y = sorted_noise(np.arange(400))
    np.savez("a.npz", x=x, y=y)
    with pytest.warns(UserWarning, match=r"only numbers the rows: x\[:, 3\]"):
        fit("a.npz" if saved else (x, y), lambda: layers.Dense(2), epochs=2, lr=0.5)
    assert printed_accuracy(capsys) < 0.7
    classifier = training.open_run("run", layers.Dense(2), device="reference")
    renumbered = np.column_stack([x[:, :3], [np.nan, *range(10**6, 10**6 + 399)]]).astype(np.float32)
    with warnings.catch_warnings(action="error"):
        np.testing.assert_array_equal(classifier.predict(renumbered), classifier.predict(x))
    assert classifier.evaluate((renumbered[1:], y[1:])).left_out in (359, 360)
    classifier.export("a.onnx")
    exported = ops.softmax(onnx.load("a.onnx").to_device("reference")(renumbered)).numpy()
    np.testing.assert_allclose(exported, classifier.predict(x), atol=1e-6)


def test_a_run_from_before_counters_were_looked_for_keeps_its_features_and_its_split(monkeypatch):
    x, y = sorted_noise(np.arange(100))
    with monkeypatch.context() as earlier:
        earlier.setattr("minidl.data.arrays.counters_in", lambda values: ())
        labels = fit((x, y), epochs=1, verbose=False).evaluate((x, y)).labels
    classifier = fit(data.load((x, y)), resume=True, epochs=2, verbose=False)
    assert classifier.evaluate(data.load((x, y))).labels.tolist() == labels.tolist()
    assert not np.allclose(classifier.predict(x), classifier.predict(x * [1, 1, 1, 0]))
