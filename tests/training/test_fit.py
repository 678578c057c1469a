import errno
import itertools
import json
import os
import shutil
import signal
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from safetensors.numpy import load_file

import minidl as md
from minidl import layers, ops, training
from minidl.support import files, ranks
from minidl.support.errors import ArgumentError, FileError
from minidl.training import checkpointer, networks, trainer
from minidl.training.trainer import DivergenceError
from tests.data.files import stripes
from tests.support.systems import in_use

DATA = md.data.load(stripes(49), held_out=stripes(12, seed=1))
FIXTURE = Path(__file__).parents[1] / "fixtures" / "run-v1"


pytestmark = pytest.mark.usefixtures("in_an_empty_folder")


def linear():
    return layers.Sequential(layers.Flatten(), layers.Dense(3))


def stateful():
    return layers.Sequential(layers.Flatten(), layers.BatchNorm(), layers.Dropout(0.2), layers.Dense(3))


def fit(out="run", model=linear, **options):
    options = {"batch_size": 10, "epochs": 2, "device": "cpu", "precision": "fp32", "verbose": False} | options
    return training.fit(DATA, model(), out=out, **options)


def metrics(run="run"):
    lines = Path(run, "metrics.jsonl").read_text().splitlines()
    return [(line["epoch"], line["loss"], line["accuracy"]) for line in map(json.loads, lines)]


def at_step(monkeypatch, epoch, steps, action):
    after_step = checkpointer.Checkpointer.after_step

    def acting(self):
        if (self.trainer.progress.epoch, self.trainer.progress.steps) == (epoch, steps):
            monkeypatch.setattr(checkpointer.Checkpointer, "after_step", after_step)
            action(self.trainer)
        after_step(self)

    monkeypatch.setattr(checkpointer.Checkpointer, "after_step", acting)


def stop(trainer):
    signal.raise_signal(signal.SIGTERM)


def test_the_small_cnn_learns_an_easy_task_and_the_run_opens_again(device):
    trained = training.fit(DATA, out="run", epochs=4, precision="fp32", device=device, verbose=False)
    assert metrics()[-1][1] < metrics()[0][1] / 2
    images, labels = stripes(9, seed=2)
    probabilities = trained.predict(images)
    assert probabilities.argmax(1).tolist() == labels.tolist()
    np.testing.assert_allclose(training.open_run("run", device="cpu").predict(images), probabilities, atol=1e-5)
    assert trained.evaluate((images, labels)).by_class() == {"0": (3, 3), "1": (3, 3), "2": (3, 3)}
    with pytest.raises(ArgumentError, match="trained on 8-bit images, but got float32"):
        trained.predict(images / 255)


def test_loss_and_accuracy_weigh_every_sample_equally_in_every_epoch(device):
    model = fit(lr=1e-12, device=device).model
    loss = ops.cross_entropy(model(DATA.training.images / 255), DATA.training.labels).item()
    accuracy = np.mean(model(DATA.held_out.images / 255).numpy().argmax(1) == DATA.held_out.labels)
    np.testing.assert_allclose(metrics(), [(1, loss, accuracy), (2, loss, accuracy)], rtol=1e-5)


def test_augmentation_changes_only_training_images_anew_each_epoch_and_alike_on_every_device(other_device):
    for out, device in (("plain", "cpu"), ("here", "cpu"), ("there", other_device)):
        fit(out, lr=1e-12, augment=out != "plain", device=device)
    np.testing.assert_allclose(metrics("here"), metrics("there"), rtol=1e-5)
    assert len({round(loss, 4) for _, loss, _ in (*metrics("here"), metrics("plain")[0])}) == 3
    assert metrics("here")[0][2] == metrics("plain")[0][2]


def test_a_sample_left_over_never_reaches_batch_norm_alone():
    fit(model=stateful, batch_size=16, epochs=1)
    assert load_file("run/checkpoint.safetensors")["optimizer/steps"] == 3


def test_the_host_does_not_wait_for_the_device_at_each_step(device, monkeypatch):
    monkeypatch.setattr(trainer, "SECONDS_BETWEEN_READS", 1000)
    reads, numpy, seen = [], md.Tensor.numpy, []
    monkeypatch.setattr(md.Tensor, "numpy", lambda tensor: reads.append(1) or numpy(tensor))
    monkeypatch.setattr(checkpointer.Checkpointer, "after_step", lambda self: seen.append(len(reads)))
    fit(batch_size=2, epochs=1, device=device)
    assert seen[0] == seen[22] > 0


@pytest.mark.parametrize("steps", [2, 5], ids=["mid-epoch", "before evaluating"])
def test_a_run_stopped_by_sigterm_resumes_to_the_bits_of_an_unbroken_one(device, monkeypatch, steps):
    options = {"model": stateful, "augment": True, "deterministic": True, "epochs": 3, "device": device}
    fit("unbroken", **options)
    at_step(monkeypatch, 2, steps, stop)
    with pytest.raises(KeyboardInterrupt, match="--resume run"):
        fit(**options)
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL
    assert len(metrics()) == 1
    training.fit(DATA, stateful(), out="run", resume=True, device=device, verbose=False)
    assert metrics() == metrics("unbroken")
    for name in ("best", "weights", "checkpoint"):
        np.testing.assert_equal(*(load_file(f"{run}/{name}.safetensors") for run in ("run", "unbroken")))


def test_a_run_resumes_on_another_device(other_device, monkeypatch):
    fit("unbroken", stateful)
    at_step(monkeypatch, 1, 3, stop)
    with pytest.raises(KeyboardInterrupt):
        fit(model=stateful, device=other_device)
    fit(model=stateful, resume=True)
    np.testing.assert_allclose(metrics(), metrics("unbroken"), rtol=1e-4)


def test_a_resumed_run_can_be_longer_but_keeps_its_data_and_recipe():
    fit()
    before = Path("run/settings.json").read_text()
    for options, message in (({"lr": 0.5}, "began with lr"), ({"epochs": 1}, "already past epoch 1")):
        with pytest.raises(ArgumentError, match=message):
            fit(resume=True, **options)
    with pytest.raises(FileError, match="is not the data that run began with"):
        training.fit(stripes(49, seed=5), linear(), out="run", resume=True)
    assert Path("run/settings.json").read_text() == before
    fit(resume=True, epochs=3)
    assert [line[0] for line in metrics()] == [1, 2, 3]


def test_the_best_weights_are_of_the_best_epoch_even_if_that_was_not_saved_at_once(device, monkeypatch):
    def spoil(trainer):
        assert trainer.progress.kept.epoch == 2
        (weight := trainer.classifier.model[1].weight).assign(-100 * weight.numpy())

    monkeypatch.setattr(checkpointer, "SHARE_FOR_SAVING", 0)
    at_step(monkeypatch, 3, 5, spoil)
    best = fit(epochs=3, lr=0.1, validate=True, device=device).evaluate(stripes(12, seed=1)).accuracy
    latest = training.open_run("run/weights.safetensors", linear()).evaluate(stripes(12, seed=1)).accuracy
    assert (best, latest) == (metrics()[1][2], metrics()[2][2]) == (1, 0)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(("steps", "save_every"), [(1, 60), (4, 60), (1, 0)], ids=["early", "last update", "saving"])
def test_divergence_stops_the_run_and_keeps_the_last_good_checkpoint(device, monkeypatch, steps, save_every):
    at_step(monkeypatch, 2, steps, lambda trainer: setattr(trainer.optimizer, "lr", 1e300))
    with pytest.raises(DivergenceError, match=r"became (nan|-?inf) in epoch 2"):
        fit(device=device, save_every=save_every)
    assert len(metrics()) == 1
    for name in ("best", "weights", "checkpoint"):
        assert all(np.isfinite(x).all() for key, x in load_file(f"run/{name}.safetensors").items() if "lr" not in key)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_divergence_loses_no_best_weights_that_were_waiting_to_be_saved(monkeypatch):
    monkeypatch.setattr(checkpointer, "SHARE_FOR_SAVING", 0)
    at_step(monkeypatch, 3, 1, lambda trainer: setattr(trainer.optimizer, "lr", 1e300))
    with pytest.raises(DivergenceError):
        fit(epochs=3, lr=0.01)
    best, saved = (load_file(f"run/{name}.safetensors")["1.weight"] for name in ("best", "weights"))
    assert metrics()[1][2] >= metrics()[0][2]
    assert np.isfinite(best).all() and not np.array_equal(best, saved)


def test_a_full_disk_leaves_the_previous_checkpoint_whole_and_the_run_resumes(monkeypatch):
    def fill_the_disk(trainer):
        def fsync(descriptor):
            os.ftruncate(descriptor, 10)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        full.setattr(os, "fsync", fsync)
        before.update({path: path.read_bytes() for path in Path("run").glob("*.safetensors")})

    fit("unbroken")
    before = {}
    with monkeypatch.context() as full, pytest.raises(FileError, match="No space left"):
        at_step(full, 2, 2, fill_the_disk)
        fit(save_every=0)
    assert len(before) == 4
    assert {path: path.read_bytes() for path in before} == before
    assert not list(Path("run").glob("*.partial"))
    fit(resume=True)
    assert metrics() == metrics("unbroken")


def test_a_file_that_a_reader_holds_puts_saving_off_and_the_final_save_waits(monkeypatch):
    def replace(source, target, replace=os.replace):
        if Path(target).name == "weights.safetensors" and next(attempts) < 20:
            raise in_use()
        replace(source, target)

    fit("unbroken")
    attempts = itertools.count()
    monkeypatch.setattr(os, "replace", replace)
    monkeypatch.setattr(files, "SECONDS_FOR_READERS", 0)
    with pytest.warns(UserWarning, match="is open in a program") as caught:
        fit(save_every=0)
    assert "goes on" in str(caught[0].message) and "Waiting" in str(caught[-1].message)
    assert Path("run/weights.safetensors").read_bytes() == Path("unbroken/weights.safetensors").read_bytes()


def test_tensorboard_gets_every_epoch():
    events = pytest.importorskip("tensorboardX.proto.event_pb2")
    fit(tensorboard=True)
    (path,) = Path("run/tensorboard").iterdir()
    data, found = path.read_bytes(), []
    while data:  # records of a length, its checksum, an event and its checksum
        end = 12 + int.from_bytes(data[:8], "little")
        event, data = events.Event.FromString(data[12:end]), data[end + 4 :]
        found += [(event.step, value.simple_value) for value in event.summary.value if value.tag == "loss"]
    np.testing.assert_allclose(found, [line[:2] for line in metrics()], rtol=1e-6)


def test_a_run_of_version_1_opens_and_resumes_and_a_newer_or_damaged_one_is_refused():
    def resume():
        return training.fit("table.csv", model, out="run", resume=True, epochs=3, device="cpu", verbose=False)

    shutil.copytree(FIXTURE, "run")
    shutil.move("run/table.csv", "table.csv")
    model = layers.Dense(2)
    assert training.open_run("run", model).predict([[10, 1], [90, 1]]).argmax(1).tolist() == [1, 0]
    assert training.open_run("run", model).evaluate("table.csv").origin == "the held-out part of table.csv"
    assert md.data.load("table.csv").held_out.images[:, 0].tolist() == [15, 80]  # as when the run was made
    assert resume().classes == ("high", "low")
    assert [line[0] for line in metrics()] == [1, 2, 3]
    settings = Path("run/settings.json").read_text()
    for old, new, message in (('"version": 2', '"version": 3', "Upgrade"), ('"seed": 0', '"seed": []', "damaged")):
        Path("run/settings.json").write_text(settings.replace(old, new))
        with pytest.raises(FileError, match=message):
            resume()


@pytest.mark.parametrize(
    ("name", "weights"),
    [("dense", "1.weight 3.weight 5.weight"), ("small_cnn", "0.weight 1.weight 4.weight 5.weight 9.weight")],
)
def test_a_model_that_runs_record_by_name_keeps_the_names_of_its_weights(name, weights):
    (model := networks.make(name, None, 3)).setup((1, 8, 8))
    assert [key for key in model.state_dict() if key.endswith("weight")] == weights.split()


@pytest.mark.parametrize(("name", "message"), [("checkpoint", "would overwrite the run"), ("best", "has lost its")])
def test_a_run_that_has_lost_a_file_is_not_resumed_over_the_rest(name, message):
    fit()
    Path(f"run/{name}.safetensors").unlink()
    before = {path: path.read_bytes() for path in Path("run").iterdir()}
    with pytest.raises(FileError, match=message):
        fit(resume=True, epochs=3)
    assert {path: path.read_bytes() for path in Path("run").iterdir()} == before


def test_settings_with_a_gap_are_refused():
    fit()
    (path := Path("run/settings.json")).write_text(path.read_text().replace('"lr": 0.', '"lr": null, "was": 0.'))
    with pytest.raises(FileError, match="is damaged: its recipe needs"):
        fit(resume=True)


WRONG = [{"resume": "run"}, {"out": 5}, {"out": ""}, {"out": "\0"}, {"workers": 10**5}]
WRONG += [{"label": 3}, {"pretrained": ""}, {"tensorboard": "no"}]


@pytest.mark.parametrize("options", WRONG, ids=str)
def test_a_wrong_argument_is_refused_and_leaves_nothing(options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        fit(**options)
    assert not list(Path().iterdir())


def test_a_step_asks_nothing_about_the_ranks(monkeypatch):
    """Reading the environment would cost more than the rest of the host's work for a step."""

    def reads(batch_size):
        with monkeypatch.context() as patch:
            patch.setattr(ranks, "Place", mock.Mock(wraps=ranks.Place))
            fit(f"run{batch_size}", batch_size=batch_size, epochs=1)
            return ranks.Place.call_count

    assert reads(2) == reads(24)
