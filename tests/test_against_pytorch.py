"""Where the conventions are PyTorch's, so are the numbers. These tests need the `bench` extra."""

import numpy as np
import pytest
from hypothesis import assume
from hypothesis import strategies as st

import minidl as md
from minidl import models, optim
from minidl.ir.dtypes import FLOAT64, FLOATS
from minidl.layers import init
from minidl.ops.pooling import Pool
from tests.ops.check import assert_all_match, on_the_reference, seed_for
from tests.ops.strategies import shapes
from tests.ops.table import BY_NAME
from tests.support.arrays import assert_close, assert_close_to_scale, assert_same_state, normal
from tests.support.sampling import for_all
from tests.support.training import step_of

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def of_rank(name, x):
    return getattr(F, f"{name}{x.ndim - 2}d")


def convolution(x, weight, bias=None, *, stride, padding, dilation, groups):
    edges = []
    for axis in reversed(range(x.ndim - 2)):
        if padding == "same":
            size, reach = x.shape[2 + axis], dilation[axis] * (weight.shape[2 + axis] - 1) + 1
            total = max(reach - (size % stride[axis] or stride[axis]), 0)
            edges += [total // 2, (total + 1) // 2]
        else:
            edges += np.broadcast_to(padding[axis], 2).tolist()
    return of_rank("conv", x)(F.pad(x, edges), weight, bias, stride, 0, dilation, groups)


def average_pool(x, **options):
    assume(x.ndim < 5 or all(np.greater_equal(x.shape[2:], options["kernel_size"])))  # PyTorch refuses the others.
    return of_rank("avg_pool", x)(x, **options)


def cross_entropy(logits, labels, ignore_index):
    total = F.cross_entropy(logits, labels.long(), ignore_index=ignore_index, reduction="sum")
    return total / max((labels.long() != ignore_index).sum(), 1)  # PyTorch's mean of no labels is NaN


EQUIVALENTS = {
    "conv2d": convolution,
    "conv_1d_3d": convolution,
    "conv_transpose_1d_3d": lambda x, weight, **options: of_rank("conv_transpose", x)(x, weight, **options),
    "max_pool_1d_3d": lambda x, **options: of_rank("max_pool", x)(x, **options),
    "average_pool_1d_3d": average_pool,
    "max_pool": F.max_pool2d,
    "max_pool_of_ties": F.max_pool2d,
    "large_max_pool": F.max_pool2d,
    "average_pool": F.avg_pool2d,
    "large_average_pool": F.avg_pool2d,
    "batch_norm": lambda x, weight, bias: F.batch_norm(x, None, None, weight, bias, True, eps=2**-6),
    "cross_entropy": cross_entropy,
    "maximum_of_ties": torch.maximum,
    "max_of_ties": lambda x, axis, keepdims: x.amax(() if axis is None else axis, keepdims),
}


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_an_op_and_its_gradients_are_pytorchs(name):
    def test(case):
        inputs = [torch.tensor(array, requires_grad=array.dtype in FLOATS) for array in case.arrays]
        y = EQUIVALENTS[name](*inputs, **case.options)
        gradients = torch.autograd.grad(y, [x for x in inputs if x.requires_grad], torch.tensor(seed_for(y.shape)))
        assert_all_match(on_the_reference(BY_NAME[name], case), [x.detach().numpy() for x in (y, *gradients)], case)

    for_all(BY_NAME[name].cases(FLOAT64), test, name)


@pytest.mark.parametrize("kind", ["max", "average"])
@pytest.mark.parametrize(
    ("size", "window"),
    [
        ((300,), (300,)),
        ((41, 35), ((41, 35),)),
        ((9, 37), ((3, 37), 2, (1, 0), True)),
        ((5, 9, 8), ((1, 7, 6), 2, 0, True)),
    ],
    ids=str,
)
def test_a_large_window_is_pooled_in_short_passes_with_pytorchs_ties(kind, size, window):
    def pooled(x):
        with md.Tape() as tape:
            y = getattr(md.ops, f"{kind}_pool{len(size)}d")(tape.watch(x), *window)
        return y, tape.gradients(y, [x], y + 9)[x]

    theirs = torch.tensor(normal(2, 3, *size).round(), requires_grad=True)
    options = dict(zip(("kernel_size", "stride", "padding", "ceil_mode"), window, strict=False))
    y = of_rank("max_pool" if kind == "max" else "avg_pool", theirs)(theirs, **options)
    x, compiled = md.tensor(theirs.detach().numpy(), "reference"), md.compile(pooled)
    for got, wanted in zip(compiled(x), (y, *torch.autograd.grad(y, theirs, y + 9)), strict=True):
        assert_close(got, wanted.detach().numpy())
    windows = [node.op.window for node in compiled.explain(x).graph.nodes if isinstance(node.op, Pool)]
    assert all(each.cells <= 32 for each in windows)


@pytest.mark.parametrize(("size", "kernel"), [((9, 40), (3, 40)), ((33,), (33,)), ((3, 4, 35), (2, 2, 35))], ids=str)
def test_a_filter_that_spans_long_rows_takes_them_as_channels(size, kernel):
    def convolved(*operands):
        with md.Tape() as tape:
            y = getattr(md.ops, f"conv{len(size)}d")(*map(tape.watch, operands), stride=2)
        return y, *tape.gradients(y, operands, y).values()

    arrays = normal(2, 3, *size), normal(4, 3, *kernel), normal(4)
    theirs, ours = [torch.tensor(x, requires_grad=True) for x in arrays], [md.tensor(x, "reference") for x in arrays]
    y, compiled = of_rank("conv", theirs[0])(*theirs, stride=2), md.compile(convolved)
    for got, wanted in zip(compiled(*ours), (y, *torch.autograd.grad(y, theirs, y)), strict=True):
        assert_close_to_scale(got, wanted.detach().numpy(), 1e-5)
    assert f"[4×{3 * size[-1]}×" in str(compiled.explain(*ours).graph)


def their_class(name):
    return getattr(torch.optim, {"RMSProp": "RMSprop", "AdaGrad": "Adagrad"}.get(name, name))


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
        ("AdamW", {}),
        ("RMSProp", {"eps": 0.1, "momentum": 0.5, "centered": True}),
        ("AdaGrad", {"lr_decay": 0.1}),
    ],
    ids=str,
)
def test_an_optimiser_under_one_cycle_is_pytorchs(device, mode, name, options):
    w, theirs = md.Variable(normal(2, 3, 2, 2), device=device), torch.tensor(normal(2, 3, 2, 2))
    optimiser = getattr(optim, name)([w], optim.OneCycle(0.1, 10), **options)
    their_optimiser = their_class(name)([theirs], 0.1, **options)
    schedule = torch.optim.lr_scheduler.OneCycleLR(their_optimiser, 0.1, 10, cycle_momentum=False)
    step = mode(lambda gradient: optimiser.step({w: gradient}))
    for number in range(10):
        theirs.grad = torch.tensor(normal(*w.shape, seed=number))
        assert optimiser.lr(number) == pytest.approx(schedule.get_last_lr()[0], rel=1e-9)
        step(theirs.grad.numpy())
        their_optimiser.step()
        schedule.step()
        assert_close(w, theirs.numpy(), 2e-6)


SHARES = st.sampled_from([0.0, 0.1, 0.9])
OPTIONS = {
    "SGD": {"momentum": st.sampled_from([0.5, 0.9]), "nesterov": st.booleans()},
    "Adam": {"betas": st.tuples(SHARES, SHARES)},
    "AdamW": {"betas": st.tuples(SHARES, SHARES)},
    "RMSProp": {"alpha": st.sampled_from([0.5, 0.99]), "momentum": SHARES, "centered": st.booleans()},
    "AdaGrad": {"lr_decay": SHARES, "initial_accumulator_value": SHARES},
}


@pytest.mark.parametrize("name", OPTIONS)
@pytest.mark.thorough
def test_an_optimiser_with_groups_clipping_and_accumulation_is_pytorchs(name):
    def groups(weights):
        return [{"params": weights[:1]}, {"params": weights[1:], "lr": 0.02, "weight_decay": 0.3}]

    def test(example):
        options, sizes, batches, max_norm = example
        values = [np.asarray(normal(*shape, seed=9) if shape else 0.5, FLOAT64) for shape in sizes]
        ours, theirs = [md.Variable(x) for x in values], [torch.tensor(x, requires_grad=True) for x in values]
        optimiser, their_optimiser = (
            getattr(optim, name)(groups(ours), 0.1, **options),
            their_class(name)(groups(theirs), 0.1, **options),
        )
        accumulator, generator = optim.Accumulator(), np.random.default_rng(0)
        for _ in range(3):
            their_optimiser.zero_grad()
            for _ in range(batches):
                gradients = [np.asarray(generator.standard_normal(x.shape)) for x in values]
                accumulator.add(dict(zip(ours, gradients, strict=True)))
                torch.autograd.backward(theirs, [torch.tensor(g) / batches for g in gradients])
            mean = accumulator.take()
            assert_close(optim.global_norm(mean), nn.utils.clip_grad_norm_(theirs, max_norm).item(), 1e-12)
            optimiser.step(optim.clip_by_global_norm(mean, max_norm))
            their_optimiser.step()
        for x, y in zip(ours, theirs, strict=True):
            assert_close(x, y.detach().numpy(), 1e-11)

    options = st.fixed_dictionaries(OPTIONS[name] | {"weight_decay": SHARES})
    for_all(
        st.tuples(options, st.tuples(shapes(), shapes()), st.integers(1, 3), st.sampled_from([0.5, 1e9])), test, name
    )


@pytest.mark.filterwarnings("ignore:.*(lr_scheduler.step|epoch parameter)")
@pytest.mark.parametrize("name", ["step", "exponential", "cosine", "warm-up", "warm-up and cosine"])
def test_a_schedule_is_pytorchs(device, mode, name):
    their, sgd = torch.optim.lr_scheduler, torch.optim.SGD([torch.zeros(1)], 0.5)
    schedule, make = {
        "step": (optim.StepDecay(0.5, 3, 0.3), lambda: their.StepLR(sgd, 3, 0.3)),
        "exponential": (optim.ExponentialDecay(0.5, 0.9), lambda: their.ExponentialLR(sgd, 0.9)),
        "cosine": (optim.CosineDecay(0.5, 9, 0.1), lambda: their.CosineAnnealingLR(sgd, 9, 0.1)),
        "warm-up": (optim.WarmUp(0.5, 4, start_factor=0.2), lambda: their.LinearLR(sgd, 0.2, 1, 4)),
        "warm-up and cosine": (
            optim.WarmUp(optim.CosineDecay(0.5, 6), 3, start_factor=0.1),
            lambda: their.SequentialLR(sgd, [their.LinearLR(sgd, 0.1, 1, 3), their.CosineAnnealingLR(sgd, 6)], [3]),
        ),
    }[name]
    theirs, w = make(), md.Variable(np.float64(0), device=device)
    optimiser = optim.SGD([w], schedule)
    step = mode(lambda: optimiser.step({w: -1.0}))
    for number in range(10):
        w.assign(0)
        step()
        assert [w.item(), schedule(number)] == pytest.approx(theirs.get_last_lr() * 2, abs=1e-12)
        theirs.step()


@pytest.mark.parametrize(
    ("ours", "name", "options"),
    [
        (init.constant(0.3), "constant_", {"val": 0.3}),
        (init.uniform(-1, 3), "uniform_", {"a": -1, "b": 3}),
        (init.normal(1, 2), "normal_", {"mean": 1, "std": 2}),
        (init.xavier_uniform(2), "xavier_uniform_", {"gain": 2}),
        (init.xavier_normal(), "xavier_normal_", {}),
        (init.he_uniform(0.5), "kaiming_uniform_", {"a": 0.5}),
        (init.he_normal(mode="fan_out"), "kaiming_normal_", {"mode": "fan_out"}),
        (init.orthogonal(3), "orthogonal_", {"gain": 3}),
    ],
)
def test_an_initialiser_has_pytorchs_distribution(ours, name, options):
    torch.manual_seed(0)
    w, shares = md.Variable(np.zeros((200, 80, 3, 2), "float32")), np.linspace(0.02, 0.98, 9)
    init.fill(w, ours)
    theirs = getattr(nn.init, name)(torch.empty(w.shape), **options).numpy()
    assert np.quantile(w.numpy(), shares) == pytest.approx(np.quantile(theirs, shares), abs=0.04 * float(theirs.std()))


def test_ten_steps_of_the_small_cnn_follow_pytorchs(device, mode):
    def block(inputs, outputs):
        return nn.Conv2d(inputs, outputs, 3, padding=1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU(), nn.MaxPool2d(2)

    def state_of(module):
        return {name: x.numpy() for name, x in module.state_dict().items() if "num_batches" not in name}

    torch.manual_seed(0)
    theirs = nn.Sequential(*block(1, 32), *block(32, 64), nn.Flatten(), nn.Linear(64 * 3 * 3, 10))
    model = models.small_cnn().to_device(device)
    model.load_state_dict(state_of(theirs))
    theirs.double()  # so that only one side rounds
    options = {"lr": 0.01, "momentum": 0.9, "weight_decay": 5e-4}
    step = mode(step_of(model, optim.SGD(model.parameters(), **options)))
    sgd = torch.optim.SGD(theirs.parameters(), **options)
    for number in range(10):
        x, labels = normal(8, 1, 12, 12, seed=number), np.random.default_rng(number).integers(0, 10, 8)
        loss = F.cross_entropy(theirs(torch.tensor(x).double()), torch.tensor(labels))
        sgd.zero_grad()
        loss.backward()
        sgd.step()
        assert step(x, labels).item() == pytest.approx(loss.item(), rel=1e-4)
    assert_same_state(model, state_of(theirs), 1e-4)


def test_dlpack_shares_memory_with_pytorch():
    theirs = torch.tensor(normal(2, 3, 4, 5))
    back = torch.from_dlpack(md.from_dlpack(theirs))
    assert back.data_ptr() == theirs.data_ptr()
    assert torch.equal(torch.from_dlpack(md.from_dlpack(theirs) + 1), theirs + 1)
