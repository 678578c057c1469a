"""The search: what it rejects, what it survives, and the bounds that it keeps to."""

import itertools

import numpy as np
import pytest

import minidl as md
from minidl import layers
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.tuning import measure
from minidl.tuning.search import Budget
from minidl.tuning.solver import Binding, Candidate
from tests.support.arrays import assert_close, normal
from tests.tuning.fakes import HUGE, MEDIUM, MIB, NONE, Fake, FakeDevice, problem

FAULTS = {
    "wrong in one cell": "off by 0.01",
    "skips a cell": "off by 1",
    "spoils its input": "off by 1",
    "overruns its output": "outside its buffers",
    "underruns its workspace": "outside its buffers",
    "raises": "no such kernel",
}


@pytest.mark.parametrize("fault", FAULTS)
def test_the_fastest_candidate_is_rejected_with_a_warning_if_it_is_faulty_and_stays_so(fault):
    solver = Fake(Candidate(fault, 0, 0.5), NONE)
    with pytest.warns(UserWarning, match=f"{fault} is rejected.*{FAULTS[fault]}"):
        assert FakeDevice(solver).tune().algorithm == "none"
    assert FakeDevice(solver).pick().algorithm == "none"


def test_a_fault_is_found_in_the_last_cell_of_a_large_result():
    large = problem(width=2**16)
    large = large._replace(inputs=(large.inputs[0]._replace(shape=(7, 1, 4, 2**16)), large.inputs[1]))
    with pytest.warns(UserWarning, match="rejected"):
        assert FakeDevice(Fake(Candidate("wrong in one cell", 0, 0.5), NONE)).tune(of=large).algorithm == "none"


def test_the_winner_of_a_lower_limit_is_checked_too():
    solver = Fake(Candidate("fast", MIB, 0.1), Candidate("skips a cell", 0, 0.5), NONE)
    with pytest.warns(UserWarning, match="rejected"):
        assert FakeDevice(solver).tune().algorithm == "fast"
    assert FakeDevice(solver).pick(prefer="no_workspace").algorithm == "none"


def test_it_is_an_error_if_every_candidate_is_wrong():
    with pytest.warns(UserWarning, match="rejected"), pytest.raises(md.MinidlError, match="off by"):
        FakeDevice(Fake(Candidate("skips a cell", 0, 0.5))).tune()


def test_a_slow_spell_does_not_decide():
    device = FakeDevice(Fake(Candidate("faster", 0, 1.0), Candidate("slower", 0, 1.04)))
    calls, time_each = itertools.count(), device.time_each
    device.time_each = lambda launches: [t * (1.08 if n < 2 else 1) for n in [next(calls)] for t in time_each(launches)]
    assert device.tune().algorithm == "faster"


def test_running_out_of_memory_drops_a_candidate_until_there_is_more():
    solver = Fake(Candidate("large", 8 * MIB, 1.0), NONE)
    assert FakeDevice(solver, memory=MIB).tune().algorithm == "none"
    assert FakeDevice(solver).tune().algorithm == "large"


def test_the_heuristic_serves_where_not_even_scratch_operands_fit():
    assert FakeDevice(memory=10).tune().source == "heuristic"


@pytest.mark.filterwarnings("ignore:this compiled step would take")
def test_a_workspace_that_free_memory_lacks_gives_way_to_a_leaner_algorithm(mode):
    device, x = FakeDevice(Fake(HUGE, MEDIUM, NONE), memory=MIB), normal(2, 3, 5, 5)
    layer = layers.Convolution(4, 3).to_device(device)
    y = mode(layer)(x)
    assert layer._log.latest.by_direction["forward"].algorithm == "none"
    with md.settings(deterministic=True), pytest.raises(MemoryError):
        mode(layer)(x)
    assert_close(y, layer.to_device("reference")(x))


def test_searching_stops_with_one_warning_once_its_time_is_spent(monkeypatch):
    device = FakeDevice()
    monkeypatch.setenv("MINIDL_TUNING_SECONDS", "0.000001")
    with pytest.warns(UserWarning, match="MINIDL_TUNING_SECONDS") as warned:
        assert [device.tune(width=width).source for width in (1, 2, 3)] == ["measured", "heuristic", "heuristic"]
    assert len(warned) == 1
    monkeypatch.setenv("MINIDL_TUNING_SECONDS", "soon")
    with pytest.raises(md.MinidlError, match="'soon'"):
        device.tune(width=4)


def test_a_last_resort_is_timed_only_where_nothing_else_fits():
    slow = Fake(Candidate("last", 0, 0.1), engine="cuda")
    slow.last_resort = True
    assert FakeDevice(Fake(MEDIUM), slow).tune().algorithm == "medium"
    again = FakeDevice(Fake(MEDIUM), slow)
    assert (again.tune().source, again.timings) == ("database", 0)
    assert (again.tune(0).algorithm, again.tune(0).source) == ("last", "measured")


def test_a_search_for_one_engine_does_not_stand_for_the_others():
    solvers = Fake(MEDIUM), Fake(NONE, engine="cuda")
    assert FakeDevice(*solvers).tune(engine="cudnn").algorithm == "medium"
    assert FakeDevice(*solvers).tune().algorithm == "none"
    assert FakeDevice(*solvers).pick(engine="cudnn").source == "database"


@pytest.mark.parametrize("precision", ["fp32", "tf32", "bf16", "fp16"])
@pytest.mark.filterwarnings("error")
def test_no_honest_winner_is_rejected_and_training_data_is_untouched(device, precision):
    device.selector.forget()
    layer, x = layers.Convolution(16, 3, stride=(1, 2), padding=1, prefer="autotune"), normal(9, 8, 13, 11)
    layer.to_device(device).setup(x.shape[1:])
    before = layer.state_dict()
    with md.settings(precision=precision):
        layer.backward(layer(x))
    assert {plan.source for plan in layer.plans().values()} == {"measured"}
    assert all(np.array_equal(before[name], now) for name, now in layer.state_dict().items())


@pytest.mark.gpu
def test_a_network_fed_200_sizes_holds_its_gpu_memory_flat(monkeypatch):
    device = md.device("cuda")
    monkeypatch.setattr(device.selector, "budget", Budget())
    monkeypatch.setenv("MINIDL_TUNING_SECONDS", "2")
    model = layers.Sequential(*(layers.Convolution(64, 3, padding=1, bias=False) for _ in range(2))).eval()
    images = normal(4, 64, 200, 400)
    model.to_device(device)
    monkeypatch.setattr(device.runtime, "pool_bound", 8 * images.nbytes)  # Earlier tests may have raised it.
    assert device.runtime.allocate(2**50) is None
    device.runtime.pool.free_all_blocks()
    start, held = device.runtime.pool.total_bytes(), []
    with md.settings(prefer="autotune", workspace_byte_limit="8MiB"), pytest.warns(UserWarning, match="heuristic"):
        for width in range(200, 400):
            model(images[..., :width])
            held.append(device.runtime.pool.total_bytes() - start)
    assert max(held) < device.runtime.pool_bound + images.nbytes < 100 * images.nbytes


@pytest.mark.parametrize("name", ["honest", "wrong in one cell", "skips a cell"])
def test_a_fault_is_found_in_the_last_of_many_samples_that_repeat(name, monkeypatch):
    monkeypatch.setattr(measure, "READ_BYTES", 1)
    device, (op, (image, weight)) = FakeDevice(Fake(Candidate(name, 0, 1.0))), problem()
    many = Problem(op, (Spec((32, *image.shape[1:]), image.dtype), weight))
    _, fault = measure.Bench(device, many).check(Binding.of(device.pick(of=many)))
    assert (fault is None) == (name == "honest")
