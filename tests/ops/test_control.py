"""`md.scan` and `md.cond`, against the Python loops and branches that they stand for."""

import contextlib

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops, optim
from minidl.devices.cpu import threads
from minidl.support import tree
from tests.support.arrays import assert_close, normal
from tests.support.tiers import exhaustive_but

REFERENCE = md.device("reference")


def python_scan(f, carry, xs=None, length=None, reverse=False):
    ys = {}
    for n in range(length or len(tree.leaves_of(xs)[0]))[:: -1 if reverse else 1]:
        carry, ys[n] = f(carry, None if xs is None else tree.map_leaves(lambda x, n=n: x[n], xs))
    rows = zip(*(tree.leaves_of(ys[n]) for n in sorted(ys)), strict=True)
    return carry, tree.flatten(ys[0])[1].unflatten([None if y[0] is None else ops.stack(y) for y in rows])


def python_cond(predicate, if_true, if_false, *operands):
    return (if_true if predicate else if_false)(*operands)


def with_derivatives(function, order):
    """A function's results, and then gradients up to an order, each of a number that depends on all before."""
    if not order:
        return lambda *inputs: [y for y in tree.leaves_of(function(*inputs)) if y is not None]

    def derived(*inputs):
        with md.Tape() as tape:
            results = with_derivatives(function, order - 1)(*map(tape.watch, inputs))
            total = sum(ops.sin(y).sum() for y in results)
        return [*results, *tape.gradients(total, inputs).values()]

    return derived


def compare(program, arrays, device, mode, order=1):
    """Assert that `program(scan, cond, *inputs)` and its derivatives are those of Python's own loops and branches."""
    md.seed(1)
    plain = with_derivatives(lambda *inputs: program(python_scan, python_cond, *inputs), order)
    expected = plain(*(md.tensor(x, REFERENCE) for x in arrays))
    md.seed(1)
    function = mode(with_derivatives(lambda *inputs: program(md.scan, md.cond, *inputs), order))
    for got, right in zip(function(*(md.tensor(x, device) for x in arrays)), expected, strict=True):
        assert got.dtype == right.dtype
        assert_close(got, right, 1e-9 if arrays[0].dtype == np.float64 else 1e-4)


def nested_structures(scan, cond, x, w, h):
    def step(carry, row):
        new = ops.tanh(ops.linear(carry["h"], w, w[0]) + row[0] @ w.T)
        return {"h": new, "n": carry["n"] + 1, "none": None}, (new * row[1].sum(), [carry["h"], row[0]])

    return scan(step, {"h": h, "n": h.sum(), "none": None}, (x, x * 2), reverse=True)


def loops_in_loops(scan, cond, x, w, h):
    return scan(lambda h, rows: scan(lambda h, row: (ops.tanh(h @ w + row), h.sum()), h, rows), h, x)


def branches_in_a_loop(scan, cond, x, w, h):
    def step(h, row):
        h = cond(row.sum() > 0, lambda h: ops.tanh(h @ w), lambda h: h * row, h)
        return h, h

    return scan(step, h, x)


def a_loop_in_a_branch(scan, cond, x, w, h):
    def looped():
        return scan(lambda h, _: (ops.sin(h @ w), None), h, length=3)[0]

    return cond(x.max() > 0, looped, lambda: h), cond(x.max() < 0, looped, lambda: h)


def swapped_carries(scan, cond, x, w, h):
    return scan(lambda pair, row: ((pair[1], pair[0] + pair[1] * row), pair[0]), (h, h * 0.5), x)


def dropout_and_attention(scan, cond, x, w, h):
    def step(h, row):
        return ops.dropout(ops.scaled_dot_product_attention(h, row, row @ w), 0.3), ops.dropout(row, 0.5)

    return scan(step, h, x), ops.dropout(h, 0.5)


@ops.with_gradient(lambda dy, y, x: dy * x)
def straight_through(x):
    return ops.floor(x)


def own_rules(scan, cond, x, w, h):
    return scan(lambda h, row: (straight_through(h * row) + straight_through(w)[0] * ops.stop_gradient(h), h), h, x)


def a_gradient_inside(scan, cond, x, w, h):
    def descend(h, row):
        with md.Tape() as tape:
            energy = ops.cos(tape.watch(h) @ w - row).sum()
        return h - 0.1 * tape.gradients(energy, [h])[h], energy

    return scan(descend, h, x)


def empty_parts(scan, cond, x, w, h):
    none = h[:0]
    return scan(lambda c, row: ((c[0] * row[0] + c[1].sum() + none.sum(), c[1]), row[1]), (h, none), (x, x[:, :0]))


PROGRAMS = [
    nested_structures,
    loops_in_loops,
    branches_in_a_loop,
    a_loop_in_a_branch,
    swapped_carries,
    dropout_and_attention,
    own_rules,
    a_gradient_inside,
    empty_parts,
]


def operands(dtype, steps=3):
    return [normal(*shape, seed=n).astype(dtype) for n, shape in enumerate([(steps, 2, 3), (3, 3), (2, 3)])]


@pytest.mark.parametrize("program", PROGRAMS)
def test_results_and_two_derivatives_are_those_of_python(program):
    compare(program, operands(np.float64), REFERENCE, md.compile, order=2)


@pytest.mark.thorough
@pytest.mark.parametrize("program", PROGRAMS)
def test_so_are_those_of_plain_calls(program):
    compare(program, operands(np.float64), REFERENCE, lambda function: function, order=2)


def test_a_backward_pass_that_recurs_follows_its_inputs():
    for scale in (1, -1, 0.5, -2):
        compare(branches_in_a_loop, [x * scale for x in operands(np.float64)], REFERENCE, lambda function: function)


def test_a_third_derivative():
    compare(swapped_carries, operands(np.float64), REFERENCE, md.compile, order=3)


@pytest.mark.thorough
@pytest.mark.parametrize("program", [nested_structures, branches_in_a_loop, a_loop_in_a_branch])
def test_each_device_runs_them(program, device, mode):
    compare(program, operands(np.float32), device, mode)


@pytest.mark.parametrize("program", exhaustive_but([nested_structures], PROGRAMS))
def test_the_cpu_runs_many_steps_from_machine_code(program):
    compare(program, operands(np.float64, steps=9), md.device("cpu"), md.compile)


def test_so_it_does_with_products_that_pack_their_weights(mode):
    def recurrence(scan, cond, x, w, h):
        return scan(lambda h, row: (ops.tanh(h @ w + row),) * 2, h, x)

    arrays = [normal(*shape, seed=n) / 8 for n, shape in enumerate([(9, 24, 64), (64, 64), (24, 64)])]
    compare(recurrence, arrays, md.device("cpu"), mode, order=0)


def test_a_signal_handler_may_run_ops_and_loops_while_a_step_is_recorded(monkeypatch):
    x, recording, sums = md.tensor(np.arange(9, dtype=np.float32)), threads.recording, []

    def total(x):
        return md.scan(lambda total, row: (total + row, None), 0.0, x)[0].item()

    @contextlib.contextmanager
    def interrupted(*arguments):
        monkeypatch.undo()
        with recording(*arguments) as recorded:
            sums.append(total(x * 2))
            yield recorded

    monkeypatch.setattr(threads, "recording", interrupted)
    assert (total(x), sums) == (36, [72])


@pytest.mark.gpu
@pytest.mark.parametrize("program", PROGRAMS)
def test_a_gpu_runs_rows_of_whole_vectors(program, mode):
    arrays = [normal(*shape, seed=n) / 2 for n, shape in enumerate([(5, 4, 8), (8, 8), (4, 8)])]
    compare(program, arrays, md.device("cuda"), mode)


def test_a_long_loop(device, mode):
    xs = np.arange(3000 * 4).reshape(3000, 4)
    last, sums = mode(lambda xs: md.scan(lambda c, x: (c + x, c + x), xs[0] * 0, xs))(md.tensor(xs, device))
    assert (sums.numpy() == xs.cumsum(0)).all()
    assert (last.numpy() == xs.sum(0)).all()


def test_the_graph_does_not_grow_with_the_length():
    function = with_derivatives(lambda *inputs: nested_structures(md.scan, md.cond, *inputs), 1)

    def size(steps):
        inputs = [md.tensor(x, REFERENCE) for x in operands(np.float32, steps)]
        return len(md.compile(function).explain(*inputs).graph.nodes)

    assert size(10) == size(1000)


def test_inference_keeps_nothing_for_backward():
    w, h = md.tensor(normal(64, 64), REFERENCE), md.tensor(normal(64, 64), REFERENCE)
    last = md.compile(lambda h: md.scan(lambda h, _: (ops.tanh(h @ w), None), h, length=1000)[0])
    assert last.explain(h).peak_bytes < 10 * 64 * 64 * 4


def test_numbers_and_arrays_take_the_type_of_what_they_meet(mode):
    xs = md.tensor(np.float32([1.5, 2]), REFERENCE)
    for first in (0, 0.0, np.zeros(())):
        last, ys = mode(lambda first=first: md.scan(lambda c, x: (c + x, 1), first, xs))()
        assert (last.item(), last.dtype, ys.numpy().tolist()) == (3.5, np.float32, [1, 1])
    assert mode(lambda: md.cond(xs[0] < 0, lambda: xs[0], lambda: 0))().dtype == np.float32


def test_arrays_alone_serve_and_a_dicts_keys_may_come_in_any_order(mode):
    function = mode(lambda x: md.cond(x[0], lambda: {"a": x[0], "b": x[1]}, lambda: {"b": x[0], "a": x[1]}))
    assert [function(np.array([first, 2.0]))["a"].item() for first in (0.5, 0)] == [0.5, 2]


def test_a_variable_that_is_passed_on_is_not_aliased(mode):
    xs = md.Variable([1.0, 2], device=REFERENCE)
    _, ys = mode(lambda: md.scan(lambda c, x: (c, x), None, xs))()
    xs.assign(0)
    assert ys.numpy().tolist() == [1, 2]


def test_no_steps_give_the_first_carry_and_an_empty_stack(mode):
    last, ys = mode(lambda h: md.scan(lambda c, x: (c + x, c), h, np.zeros((0, 2))))(md.tensor([1.0, 2], REFERENCE))
    assert (last.numpy().tolist(), ys.shape) == ([1, 2], (0, 2))


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_layers_train_inside_a_loop_as_in_python(mode, precision):
    def trained(scan, mode):
        md.seed(0)
        cell = layers.Sequential(layers.Embedding(5, 4), layers.BatchNorm(), layers.Dense(4)).to_device(REFERENCE)
        cell.setup((), dtype="int64")
        sgd = optim.SGD(cell.parameters(), 0.1)

        @mode
        def step(tokens):
            with md.settings(precision=precision), md.Tape() as tape:
                h, _ = scan(lambda h, x: (ops.tanh(cell(x) + h), None), np.zeros((3, 4), np.float32), tokens)
                loss = (h[0] ** 2).sum()
            sgd.step(tape.gradients(loss))

        for _ in range(2):
            step(np.array([[0, 1, 2], [3, 4, 1]]))
        return cell.state_dict(), step

    (got, step), (expected, _) = trained(md.scan, mode), trained(python_scan, lambda function: function)
    for name, values in expected.items():
        assert_close(got[name], values, 1e-5 if precision == "fp32" else 0.03)
    with pytest.raises(md.MinidlError, match="got the index 7"):
        step(np.array([[0, 7, 2], [3, 4, 1]]))


def test_an_optimiser_steps_inside_a_loop(mode):
    w = md.Variable(4.0, device=REFERENCE)
    sgd = optim.SGD([w], 0.25)

    def step(_, target):
        with md.Tape() as tape:
            loss = (w - target) ** 2
        sgd.step(tape.gradients(loss))
        return None, loss

    assert mode(lambda: md.scan(step, None, np.float32([0, 0, 0]))[1])().numpy().tolist() == [16, 4, 1]
    assert w.item() == 0.5


def test_the_branch_not_taken_has_no_effect(device, mode):
    w, count = md.Variable(2.0, device=device), md.Variable(0, trainable=False, device=device)

    def spoiled(x):
        count.assign(count + 1)
        return ops.sqrt(x) * w + ops.take(x.reshape(1), x.astype("int64") - 4)

    @mode
    def function(x):
        with md.Tape() as tape:
            y = md.cond(tape.watch(x) > 0, spoiled, lambda x: x * x, x)
        return [y, *tape.gradients(y, [x, w]).values()]

    assert [y.item() for y in (*function(md.tensor(-3.0, device)), count)] == [9, -6, 0, 0]
    assert [y.item() for y in (*function(md.tensor(4.0, device)), count)] == [8, 1.5, 2, 1]


def test_a_nan_in_a_row_that_is_masked_reaches_no_gradient(mode):
    def gradient(padding):
        x, w, h = operands(np.float64)
        x[1] = padding

        def step(h, row, w):
            return ops.where(row[1], ops.tanh((row[0] + h) @ w), h), None

        kept = np.array([True, False, True])
        function = with_derivatives(lambda w: md.scan(lambda h, row: step(h, row, w), h, (x, kept))[0], 1)
        return mode(function)(md.tensor(w, REFERENCE))[1]

    assert_close(gradient(np.nan), gradient(1.0))


def test_a_branch_draws_the_same_numbers_plain_and_compiled():
    def function(flag):
        def draw():
            return ops.random_uniform(2, device=REFERENCE)

        return ops.stack([md.cond(flag, draw, lambda: draw() + draw()), draw()])

    def drawn(function):
        md.seed(0)
        return np.stack([function(md.tensor(flag, REFERENCE)).numpy() for flag in (True, False, True)])

    assert (drawn(function) == drawn(md.compile(function))).all()
    assert len(np.unique(drawn(function))) == 12


def test_without_compiling_the_functions_can_read_values():
    seen = []
    with md.settings(compile=False):
        md.scan(lambda c, x: (md.cond(x > 1, lambda: seen.append(x.item()), lambda: None), x), None, md.tensor([1, 2]))
    assert seen == [2]


X = np.zeros((3, 2), np.float32)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: md.scan(lambda c, x: c, X[0], X), r"return \(carry, None\)"),
        (lambda: md.scan(lambda c, x: (c + x, None), 0.0, X), r"like the one that it gets, float32\[\]"),
        (lambda: md.scan(lambda c, x: ((c, c), None), X[0], X), "like the one that it gets"),
        (lambda: md.scan(lambda c, x: (c > 0, None), md.tensor(1.0), X), "like the one that it gets"),
        (lambda: md.scan(lambda c, x: (c, None), 0.0, (X, X[:2])), r"first axis, but got \[2, 3\]"),
        (lambda: md.scan(lambda c, x: (c, None), 0.0), "length="),
        (lambda: md.scan(lambda c, x: (c, None), 0.0, [1, 2]), "Stack them"),
        (lambda: md.scan(lambda c, x: (c, "y"), 0.0, X), "but got str"),
        (lambda: md.scan(lambda c, x: (c, x.sum().item()), 0.0, X), "compile=False"),
        (lambda: md.scan(lambda c, x: (c, md.print(x)), 0.0, X), "compile=False"),
        (lambda: md.cond(X > 0, lambda: 0, lambda: 1), "ops.where"),
        (lambda: md.cond(True, lambda: X, lambda: X[0]), "same structure, shapes and types"),
        (lambda: md.cond(True, lambda: (X, X), lambda: X), "same structure, shapes and types"),
        (lambda: md.cond(True, X, X), "must be a function"),
    ],
)
def test_misuse_is_explained(call, message):
    with pytest.raises(md.MinidlError, match=message):
        call()


class Cached(layers.Layer):
    """It makes a table and a projection at its first call, and keeps its latest result for whoever wants to look."""

    def __init__(self, keeps_latest):
        super().__init__()
        self.weight, self.keeps_latest, self.cache = md.Variable([1.0, 2.0], device=REFERENCE), keeps_latest, None

    def forward(self, x):
        if self.cache is None:
            self.cache = ops.arange(2.0, like=x) + 1, self.weight * 3
        y = x * self.cache[0] + self.cache[1]
        self.latest = y if self.keeps_latest else None
        return y


@pytest.mark.parametrize(
    "twice",
    [
        lambda f, x: md.scan(lambda h, _: (f(h), None), x, length=2)[0],
        lambda f, x: f(md.cond(x.sum() > 0, f, lambda x: -f(x), x)),
        lambda f, x: md.scan(lambda h, _: (md.cond(h.sum() > 0, f, ops.negative, h), None), x, length=2)[0],
    ],
)
def test_what_a_layer_first_caches_inside_has_its_values_and_its_gradient(twice, mode):
    layer, x = Cached(keeps_latest=mode is not md.compile), md.tensor([1.0, 1.0], REFERENCE)

    @mode
    def step(x):
        layer.cache = None
        with md.Tape() as tape:
            y = twice(layer, x)
        return y, tape.gradients(y, seed=[1.0, 1.0])[layer.weight]

    for _ in range(2):
        assert [each.tolist() for each in step(x)] == [[7, 22], [6, 9]]
        assert [each.tolist() for each in layer.cache] == [[1, 2], [3, 6]]


@pytest.mark.parametrize("new", [lambda old, x: old + x, lambda old, x: old + 1, lambda old, x: x])
def test_state_that_is_kept_in_python_from_step_to_step_is_refused(new, mode):
    state = {"hidden": md.tensor(0.0, REFERENCE)}

    def step(_, x):
        old, state["hidden"] = state["hidden"], new(state["hidden"], x)
        return None, old

    with pytest.raises(md.MinidlError, match="keeps a tensor in an attribute"):
        mode(lambda xs: md.scan(step, None, xs))(md.tensor([1.0, 1.0, 1.0], REFERENCE))


def test_a_function_that_keeps_nothing_is_called_once():
    cell, calls = layers.Sequential(layers.Dense(2), layers.BatchNorm(), layers.Dropout()).to_device(REFERENCE), []

    def step(h, _):
        calls.append(None)
        with md.Tape() as tape:
            y = cell(tape.watch(h)).sum()
        return cell(h) + tape.gradients(y, [h])[h], None

    md.scan(step, md.tensor(normal(3, 2), REFERENCE), length=2)
    assert len(calls) == 1
