import numpy as np
import pytest

import minidl as md
from minidl import layers, models, ops
from minidl.training import trainer as module
from minidl.training.trainer import DivergenceError, Recipe, Trainer
from tests.data.files import write_folder


@pytest.fixture
def dataset(tmp_path):
    return md.data.load(write_folder(tmp_path, training=49))


def linear(device="cpu"):
    return layers.Sequential(layers.Flatten(), layers.Dense(3)).to_device(device)


def test_the_small_cnn_learns_an_easy_task(dataset, device):
    trainer = Trainer(models.small_cnn(3).to_device(device), dataset, Recipe(epochs=4, batch_size=8))
    first, *_, last = (trainer.run_epoch(epoch) for epoch in range(1, 5))
    assert last.loss < first.loss / 2
    assert (last.epoch, last.accuracy) == (4, 1)


def test_loss_and_accuracy_weigh_every_sample_equally_in_every_epoch(dataset, device):
    model = linear(device)
    trainer = Trainer(model, dataset, Recipe(batch_size=10, lr=1e-12))
    training, held_out = dataset.training, dataset.held_out
    loss = ops.cross_entropy(model(training.images / 255), training.labels).item()
    accuracy = np.mean(model(held_out.images / 255).numpy().argmax(1) == held_out.labels)
    for epoch in (1, 2):
        metrics = trainer.run_epoch(epoch)
        assert (metrics.loss, metrics.accuracy) == pytest.approx((loss, accuracy), rel=1e-5)


def test_augmentation_changes_only_the_training_images_and_alike_on_every_device(dataset, other_device):
    def epoch(device, augment):
        md.seed(0)
        return Trainer(linear(device), dataset, Recipe(batch_size=10, lr=1e-12, augment=augment)).run_epoch(1)

    plain, here, there = epoch("cpu", False), epoch("cpu", True), epoch(other_device, True)
    assert here.loss == pytest.approx(there.loss, rel=1e-5)
    assert here.loss != pytest.approx(plain.loss, rel=1e-4)
    assert here.accuracy == there.accuracy == plain.accuracy


def test_a_sample_left_over_never_reaches_batch_norm_alone(dataset):
    model = layers.Sequential(layers.Flatten(), layers.BatchNorm(), layers.Dense(3))
    trainer = Trainer(model, dataset, Recipe(batch_size=16))
    trainer.run_epoch(1)
    assert trainer.optimizer.state_dict()["steps"] == trainer.steps_per_epoch == 3


def test_the_host_does_not_wait_for_the_device_at_each_step(dataset, device, monkeypatch):
    monkeypatch.setattr(module, "SECONDS_BETWEEN_READS", 1000)
    trainer = Trainer(linear(device), dataset, Recipe(batch_size=2))
    trainer.run_epoch(1)
    reads, numpy = [], md.Tensor.numpy
    monkeypatch.setattr(md.Tensor, "numpy", lambda tensor: reads.append(tensor) or numpy(tensor))
    trainer.run_epoch(2)
    assert len(reads) == 3  # two losses and the count of right answers, for 24 steps


def test_divergence_stops_the_epoch_at_the_next_read(dataset, device, monkeypatch):
    monkeypatch.setattr(module, "SECONDS_BETWEEN_READS", 0)
    trainer, reported = Trainer(linear(device), dataset, Recipe(batch_size=2, lr=1e30)), []
    with pytest.raises(DivergenceError, match=r"training loss became (nan|inf) in epoch 1"):
        trainer.run_epoch(1, lambda steps, loss: reported.append(steps))
    assert reported in ([1], [1, 2], [1, 2, 3])


def test_divergence_in_the_last_update_is_noticed(dataset):
    with pytest.raises(DivergenceError, match="held-out loss"):
        Trainer(linear(), dataset, Recipe(batch_size=49, lr=1e300)).run_epoch(1)
