import functools
import itertools

import numpy as np
import pytest

import minidl as md
from minidl import distributed, optim
from tests.distributed import run

JOB = ("-m", "tests.distributed.job")


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    @functools.cache
    def by_rank(ranks, device):
        folder = tmp_path_factory.mktemp("ranks")
        done = run(ranks, *JOB, "train", device, folder)
        return [dict(np.load(folder / f"{rank}.npz")) for rank in range(ranks or 1)], done.stderr

    return by_rank


def part(arrays, run):
    return {name.partition("/")[2]: x for name, x in arrays.items() if name.startswith(run) and "engines" not in name}


def follows(arrays, expected, tolerance):
    return all(np.allclose(arrays[name], x, rtol=tolerance, atol=tolerance) for name, x in expected.items())


@pytest.mark.parametrize(
    ("ranks", "device", "engine"),
    [
        pytest.param(2, "cpu", "mpi", marks=pytest.mark.exhaustive),
        (3, "cpu", "mpi"),
        pytest.param(1, "cuda", "nccl", marks=pytest.mark.gpu),
        pytest.param(2, "cuda:0", "mpi", marks=pytest.mark.gpu),
    ],
)
@pytest.mark.thorough
def test_ranks_with_uneven_and_empty_shares_follow_one_process(trained, ranks, device, engine):
    (alone,), _ = trained(None, "reference")
    (first, *others), errors = trained(ranks, device)
    expected = part(alone, "eager")
    assert len(expected) == 10
    assert follows(part(first, "compiled"), expected, 2e-5)
    assert follows(part(first, "eager"), expected, 2e-5)
    assert list(first["compiled/engines"]) == [engine]
    assert errors.count("Warning: not every rank has a GPU") == (device == "cuda:0")
    assert follows(part(first, "bfloat16"), expected, 2e-2)
    assert not follows(part(first, "bfloat16"), expected, 2e-5)
    for other in others:
        assert all(np.array_equal(other[name], x) for name, x in first.items() if "running" not in name and "/" in name)
        assert np.array_equal(other["compiled/1.running_var"], first["compiled/1.running_var"])
        assert not np.array_equal(other["unsynchronised/1.running_var"], first["unsynchronised/1.running_var"])
        assert not np.array_equal(other["mask"], first["mask"])


@pytest.mark.thorough
def test_every_rank_undoes_an_fp16_step_in_which_one_overflowed(tmp_path):
    run(2, *JOB, "overflow", "reference", tmp_path)
    for rank, mode in itertools.product(range(2), ["eager", "compiled"]):
        before, skipped, after = (part(np.load(tmp_path / f"{rank}.npz"), f"{mode}{number}") for number in range(3))
        assert [each.pop("scale") for each in (before, skipped, after)] == [2**16, 2**15, 2**15]
        assert follows(skipped, before, 0)
        assert not np.array_equal(after["1.running_mean"], before["1.running_mean"])


@pytest.mark.thorough
def test_buckets_start_before_backward_has_ended(device):
    launches = run(1, *JOB, "order", device, "").stdout.splitlines()[-1].split()
    convolutions = [n for n, name in enumerate(launches) if name == "ConvBackwardFilter"]
    assert len(convolutions) == 4
    for earlier, later in zip(convolutions, [*convolutions[1:], None], strict=True):
        assert "AllReduce" in launches[earlier:later]


@pytest.mark.parametrize(
    ("how", "said"),
    [("raises", "the second rank met something bad"), pytest.param("killed", "signal 9", marks=pytest.mark.exhaustive)],
)
def test_a_rank_that_fails_ends_the_job_with_its_error(how, said):
    done = run(2, *JOB, "fail", "cpu", "", how, check=False)
    assert done.returncode
    assert said in done.stdout + done.stderr


def test_ranks_with_different_models_are_refused():
    assert "different Variables" in run(2, *JOB, "differ", "cpu", "", check=False).stderr


def test_an_mpiexec_of_another_library_is_refused():
    done = run(None, *JOB, "differ", "cpu", "", check=False, OMPI_COMM_WORLD_RANK="0", OMPI_COMM_WORLD_SIZE="2")
    assert done.returncode
    assert "mpiexec" in done.stderr


@pytest.mark.parametrize("ranks", [1, 2, 3, 8])
def test_the_shares_of_a_batch_hold_each_sample_once(ranks, monkeypatch):
    monkeypatch.setenv("PMI_SIZE", str(ranks))
    for count in range(20):
        shares = []
        for rank in range(ranks):
            monkeypatch.setenv("PMI_RANK", str(rank))
            shares.append(list(range(count))[distributed.share(count)])
        assert [sample for share in shares for sample in share] == list(range(count))
        assert max(map(len, shares)) - min(map(len, shares)) <= 1


def test_the_wrapper_is_its_optimiser_in_every_other_way(tmp_path):
    weight = md.Variable(np.zeros(2, np.float32))
    inner = optim.SGD([weight], lr=0.1, momentum=0.9)
    sgd = distributed.DataParallel(inner)
    sgd.lr = 0.5
    sgd.step({weight: np.ones(2, np.float32)}, samples=3)
    assert (inner.lr, sgd.momentum, weight.numpy().tolist()) == (0.5, 0.9, [-0.5, -0.5])
    md.save({"sgd": sgd}, tmp_path / "run.safetensors")
    saved = inner.state_dict()
    sgd.step({weight: np.ones(2, np.float32)})
    md.load({"sgd": sgd}, tmp_path / "run.safetensors")
    assert all(np.array_equal(inner.state_dict()[name], value) for name, value in saved.items())


@pytest.mark.parametrize(
    "call",
    [
        lambda: distributed.DataParallel([]),
        lambda: distributed.average({}),
        lambda: distributed.average({"n": np.arange(3)}),
        lambda: distributed.average({"x": np.ones(3)}, samples=-1),
        lambda: distributed.average({"x": np.ones(3)}, dtype="int8"),
        lambda: distributed.share(-1),
        lambda: distributed.synchronise_batch_norm(None),
    ],
)
def test_bad_arguments_are_refused(call):
    with pytest.raises(md.MinidlError):
        call()
