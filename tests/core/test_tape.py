"""The Tape."""

import weakref

import numpy as np
import pytest

import minidl as md
from minidl import ops
from tests.support.arrays import assert_close
from tests.support.training import batch, tiny_cnn


def test_by_default_gradients_are_for_the_trainable_variables_that_were_used():
    used, aside, fixed = md.Variable(2.0), md.Variable(1.0), md.Variable(5.0, trainable=False)
    with md.Tape() as tape:
        y, _ = used * used * fixed, aside + 1
    assert {id(w): g.item() for w, g in tape.gradients(y).items()} == {id(used): 20}


def test_wrt_takes_variables_watched_inputs_and_intermediates(device, mode):
    w, unused = md.Variable([2.0, 3.0], device=device), md.Variable(1.0, device=device)

    @mode
    def gradients(x):
        with md.Tape() as tape:
            hidden = tape.watch(x) * w
            y = hidden * hidden
        return list(tape.gradients(y, [w, x, hidden, unused], seed=np.float32([1, 10])).values())

    found = gradients(md.tensor([1.0, 2.0], device))
    assert [g.numpy().tolist() for g in found] == [[4, 240], [8, 360], [4, 120], 0]


def test_only_keep_allows_another_query():
    w = md.Variable(3.0)
    with md.Tape() as tape:
        y = w * w
    assert tape.gradients(y, keep=True)[w].item() == tape.gradients(y)[w].item() == 6
    with pytest.raises(md.MinidlError, match="keep=True"):
        tape.gradients(y)


def test_a_variable_changed_since_forward_is_refused(mode):
    w = md.Variable(3.0)
    reset = mode(lambda: w.assign(0))
    reset()
    with md.Tape() as tape:
        y = w * w
    reset()
    with pytest.raises(md.MinidlError, match="changed since"):
        tape.gradients(y)


def test_a_result_from_outside_the_block_is_refused():
    w = md.Variable(3.0)
    with md.Tape() as tape:
        y = w * w
    with pytest.raises(md.MinidlError, match="inside the `with` block"):
        tape.gradients(y + 1)


def test_a_tape_keeps_alive_only_what_backward_reads():
    w = md.Variable(3.0)
    with md.Tape() as tape:
        shifted = w + 1
        y, alive = shifted + 1, weakref.ref(shifted)
    del shifted
    assert alive() is None
    assert tape.gradients(y)[w].item() == 1


def test_a_recorded_inner_output_has_a_gradient_in_eval_mode(device):
    model = tiny_cnn(device).eval()
    with md.Tape() as tape, md.record(model[4]) as seen:
        score = ops.sum(model(batch()[0])[:, 1])
    (features,) = seen
    assert_close(tape.gradients(score, seen)[features], np.tile(model[5].weight.numpy()[1], (4, 1)))


@pytest.mark.parametrize(
    "through_numpy",
    [
        lambda w: np.mean([w * 3, w * 5]),
        lambda w: np.sum((w, w), axis=0),
        lambda w: np.asarray(w),
        lambda w: np.from_dlpack(w * 2),
        lambda w: np.array(w * 2),
        lambda w: np.median(w),
        lambda w: np.exp([w]),
        lambda w: np.copyto(np.zeros(()), w),
        lambda w: np.add.at(np.zeros(1), 0, w),
    ],
)
def test_no_gradient_is_dropped_on_the_way_through_numpy(mode, through_numpy):
    w = md.Variable(1.0)

    @mode
    def gradient():
        with md.Tape():
            through_numpy(w)

    with pytest.raises(md.MinidlError, match=r"gradient|compiled function"):
        gradient()


@pytest.mark.parametrize("index", [0, slice(None)])
def test_a_tensor_with_a_gradient_cannot_be_stored_in_an_array(index):
    w, array = md.Variable(1.0), np.zeros(2)
    with md.Tape(), pytest.raises((ValueError, md.MinidlError)) as raised:
        array[index] = w * 2
    assert "cuts off its gradient" in str(raised.value.__cause__ or raised.value)  # NumPy may wrap the error.
    with md.Tape():
        array[0], array[1] = float(w * 2), ops.stop_gradient(w * 3)
    assert array.tolist() == [2, 3]


def test_numpy_may_read_under_a_tape_what_has_no_gradient():
    w, data = md.Variable([1.0, 3.0]), md.tensor([5.0])
    with md.Tape():
        y = w * 2
        found = [np.asarray(x).tolist() for x in (data, ops.stop_gradient(y), y > 2, y.numpy(), np.argsort(y))]
    assert found == [[5], [2, 6], [False, True], [2, 6], [0, 1]]


@pytest.mark.parametrize(
    "penalty", [lambda w, g: g * g, lambda w, g: md.optim.global_norm({w: g})], ids=["square", "global_norm"]
)
def test_a_gradient_under_a_later_tape_is_never_taken_for_a_constant(mode, penalty):
    w = md.Variable(3.0)

    @mode
    def penalised(as_used):
        with md.Tape() as first:
            y = w * w
        slope = first.gradients(y)[w]
        with md.Tape() as second:
            loss = w + penalty(w, as_used(slope))
        return second.gradients(loss)[w]

    with pytest.raises(md.MinidlError, match="stop_gradient"):
        penalised(lambda slope: slope)
    assert penalised(ops.stop_gradient).item() == 1


@pytest.mark.parametrize("compiled", ["first", "second", "both"])
def test_a_gradient_stays_one_on_its_way_into_or_out_of_a_compiled_function(compiled):
    w = md.Variable(3.0)

    def first():
        with md.Tape() as tape:
            y = w * w
        return tape.gradients(y)[w]

    def second(slope):
        with md.Tape() as tape:
            y = w + slope * slope
        return tape.gradients(y)[w]

    first, second = (md.compile(f) if compiled in (f.__name__, "both") else f for f in (first, second))
    assert second(ops.stop_gradient(first())).item() == 1
    with pytest.raises(md.MinidlError, match="stop_gradient"):
        second(first())


def test_a_gradient_is_a_constant_for_what_it_does_not_depend_on():
    w, other, seed = md.Variable(3.0), md.Variable(1.0), md.tensor(1.0)
    with md.Tape() as first:
        y, shifted = w * w, w + 1
    slope, _ = first.gradients(y, keep=True)[w], first.gradients(shifted, seed=seed)

    def gradient_of(function, x):
        with md.Tape() as tape:
            y = function()
        return tape.gradients(y, [x])[x].item()

    assert gradient_of(lambda: slope * other, other) == 6
    assert gradient_of(lambda: seed * w, w) == 1
    w.assign(4)
    assert gradient_of(lambda: slope * w, w) == 6
