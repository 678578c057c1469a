import threading
import tracemalloc
from operator import itemgetter

import numpy as np
import pytest

import minidl as md
from minidl.data import Loader, Samples, sources
from minidl.data import loader as module
from minidl.data.dataset import resized, shuffled_batches
from minidl.data.images import decoders
from minidl.support.errors import FileError
from minidl.support.tree import leaves_of, map_leaves
from tests.data.files import write_pictures


def read(loader, number=1, start=0):
    return [[tensor.numpy() for tensor in batch] for batch in loader.epoch(number, start=start, draws=True)]


@pytest.fixture
def pictures(tmp_path, monkeypatch):
    monkeypatch.setattr(decoders, "FEWEST_FILES", 0)
    yield resized(sources.read(write_pictures(tmp_path, sizes=((20, 30), (50, 9), (7, 7)))).training, (3, 9, 11))
    decoders.release()


@pytest.mark.parametrize("resident", [False, True], ids=["streamed", "resident"])
@pytest.mark.parametrize("shape", [(3,), (1, 5, 3), (3, 5, 3), "channels last"])
def test_batches_are_the_planned_rows_across_many_blocks(device, monkeypatch, resident, shape):
    monkeypatch.setattr(module, "BLOCK_BATCHES", 2)
    monkeypatch.setattr(module, "GATHERED_BYTES", 2000)
    inputs = np.random.default_rng(0).integers(0, 256, (99, 5, 3, 3), np.uint8).transpose(0, 3, 1, 2)
    if shape != "channels last":
        inputs = inputs.ravel()[: 99 * np.prod(shape)].reshape(99, *shape).astype("u1" if shape[1:] else "f4")
    loader = Loader(Samples(inputs, np.arange(99)), 7, device=device, seed=3)
    loader._stays = resident
    for epoch, start in ((1, 0), (2, 5), (2, 14)):
        found, plan = read(loader, epoch, start), shuffled_batches(99, 7, 3, epoch)[start:]
        np.testing.assert_equal([batch[:2] for batch in found], [[inputs[rows], rows] for rows in plan])


@pytest.mark.parametrize("resident", [False, True], ids=["streamed", "resident"])
def test_tuples_and_dicts_of_any_arrays_keep_their_structure_and_their_rows(device, monkeypatch, resident):
    monkeypatch.setattr(module, "BLOCK_BATCHES", 2)
    monkeypatch.setattr(module, "GATHERED_BYTES", 2000)
    values = np.random.default_rng(0).integers(0, 200, (45, 2, 3, 5))
    arrays = {
        "pair": (values.astype("u1"), values[:, 0] > 99),
        "signal": values[:, :, 0].astype(">f4"),
        "tokens": values[:, 0, 0].astype("i4"),
        "price": values[:, 0, 0, 0] / 7,
    }
    loader = Loader(arrays, 7, device=device, seed=3)
    loader._stays = resident
    for start in (0, 3):
        for batch, rows in zip(loader.epoch(2, start=start), shuffled_batches(45, 7, 3, 2)[start:], strict=True):
            np.testing.assert_equal(map_leaves(md.Tensor.numpy, batch), map_leaves(itemgetter(rows), arrays))
    assert [x.dtype.name for x in leaves_of(batch)] == ["uint8", "bool", "float32", "int32", "float64"]


def test_one_array_needs_no_labels_and_draws_come_last():
    assert [x.numpy().tolist() for x in Loader([1, 2, 3, 4], 2, device="cpu")] == [[1, 2], [3, 4]]
    batch, draws = next(Loader({"x": np.ones((4, 3))}, 2, device="cpu").epoch(1, draws=True))
    assert (batch["x"].shape, draws.shape) == ((2, 3), (2,))


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ((np.ones(3), np.ones(4)), r"lengths are \[3, 4\]"),
        ((np.ones(2), np.array(["cat", "dog"])), "got an array of <U3"),
        ([np.ones(3), np.ones(3)], "as a tuple or a dict"),
        ("photos", "got 'photos'"),
        ({"x": np.ones(3), "n": 3}, "got 3"),
        (np.ones((0, 3)), "at least one sample"),
        ({}, "at least one sample"),
    ],
)
def test_what_has_no_row_of_numbers_for_each_sample_is_refused(given, message):
    with pytest.raises(md.MinidlError, match=message):
        Loader(given, 2, device="cpu")


def test_each_loop_over_a_loader_is_the_next_epoch():
    loader = Loader(Samples(np.zeros((20, 1), "f4"), np.arange(20)), 8, device="cpu", seed=3)
    for epoch in (1, 2):
        np.testing.assert_equal([labels.numpy() for _, labels in loader], shuffled_batches(20, 8, 3, epoch))


def test_labels_that_are_no_class_numbers_are_refused():
    with pytest.raises(md.MinidlError, match="labels are numbers"):
        Samples(np.zeros((2, 1), "f4"), np.array(["cat", "dog"]))
    with pytest.raises(md.MinidlError, match="position of one of the classes 'cat', 'dog'"):
        Samples(np.zeros((2, 1), "f4"), np.array([1, 2]), ("cat", "dog"))


@pytest.mark.thorough
def test_0_1_and_4_workers_give_the_same_batches(pictures):
    alone, *others = (read(Loader(pictures, 8, device="cpu", seed=1, workers=n)) for n in (0, 1, 4))
    np.testing.assert_equal(others, [alone, alone])
    np.testing.assert_array_equal(alone[1][0], pictures.images[shuffled_batches(30, 8, 1, 1)[1]])


def test_a_samples_draw_depends_on_the_seed_and_the_epoch_but_not_on_the_batches():
    def draws(size, seed, epoch):
        batches = read(Loader(Samples(np.zeros((50, 1), "f4"), np.arange(50)), size, device="cpu", seed=seed), epoch)
        return tuple(sorted(pair for _, *both in batches for pair in zip(*both, strict=True)))

    assert draws(4, 0, 1) == draws(16, 0, 1)
    assert len({draws(4, 0, 1), draws(4, 0, 2), draws(4, 1, 1)}) == 3


def test_a_decoders_error_or_death_is_reported_and_leaves_no_thread(pictures):
    loader, threads = Loader(pictures, 8, device="cpu", workers=1), threading.active_count()
    read(loader)
    for process in decoders._idle:
        process.kill()
    with pytest.raises(FileError, match="a process ended while it decoded"):
        read(loader)
    with open(pictures.files[20], "wb"):
        pass
    with pytest.raises(FileError, match=pictures.files[20][-8:]):
        read(loader)
    assert threading.active_count() == threads


def test_memory_does_not_grow_with_the_set():
    """On the reference device, as the CPU's reuses whatever blocks earlier tests have left."""

    def peak(count):
        image = np.zeros((64, 64, 3), np.uint8)
        loader = Loader(sources.read([(image, n % 2) for n in range(count)]).training, 8, device="reference", seed=0)
        tracemalloc.start()
        assert sum(len(labels) for _, labels in loader) == count
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return most

    peak(600)  # which imports the thread pool
    assert peak(6000) < 1.2 * peak(600)


@pytest.mark.gpu
def test_a_block_is_not_sent_into_memory_that_queued_launches_still_read(monkeypatch):
    """The device lags far behind, and each block's memory is freed and handed out again while it does."""
    monkeypatch.setattr(module, "RESIDENT_BYTES", 0)
    monkeypatch.setattr(module, "BLOCK_BATCHES", 1)
    rows = np.repeat(np.arange(200, dtype=np.float32)[:, None], 2**16, 1)
    slow = md.tensor(np.zeros((4096, 4096), np.float32), "cuda")
    step = md.compile(lambda x: x.mean(1) + (slow @ slow).sum())
    results = [step(x) for x, _ in Loader(Samples(rows, np.arange(200)), 4, device="cuda")]
    np.testing.assert_allclose(np.concatenate([x.numpy() for x in results]), np.arange(200), rtol=1e-5)
