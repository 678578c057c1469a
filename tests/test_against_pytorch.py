"""Where the conventions are PyTorch's, so are the numbers. These tests need the `bench` extra."""

import numpy as np
import pytest

import minidl as md
from minidl import models, optim
from minidl.core.spec import FLOAT64, FLOATS
from tests.ops.check import assert_all_match, on_the_reference, seed_for
from tests.ops.table import BY_NAME
from tests.support.arrays import assert_close, assert_same_state, normal
from tests.support.sampling import for_all
from tests.support.training import step_of

torch = pytest.importorskip("torch")
nn, F = torch.nn, torch.nn.functional


def conv2d(x, weight, bias=None, *, stride, padding, dilation, groups):
    edges = []
    for axis in (1, 0):
        if padding == "same":
            size, reach = x.shape[2 + axis], dilation[axis] * (weight.shape[2 + axis] - 1) + 1
            total = max(reach - (size % stride[axis] or stride[axis]), 0)
            edges += [total // 2, (total + 1) // 2]
        else:
            edges += np.broadcast_to(padding[axis], 2).tolist()
    return F.conv2d(F.pad(x, edges), weight, bias, stride, 0, dilation, groups)


def cross_entropy(logits, labels, ignore_index):
    total = F.cross_entropy(logits, labels.long(), ignore_index=ignore_index, reduction="sum")
    return total / max((labels.long() != ignore_index).sum(), 1)  # PyTorch's mean of no labels is NaN


EQUIVALENTS = {
    "conv2d": conv2d,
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


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "weight_decay": 0.1}),
        ("SGD", {"momentum": 0.8, "nesterov": True}),
        ("Adam", {}),
        ("Adam", {"betas": (0.5, 0.9), "eps": 0.01, "weight_decay": 0.1}),
        ("AdamW", {}),
    ],
    ids=str,
)
def test_an_optimiser_under_one_cycle_is_pytorchs(device, mode, name, options):
    w, theirs = md.Variable(normal(2, 3, 2, 2), device=device), torch.tensor(normal(2, 3, 2, 2))
    optimiser = getattr(optim, name)([w], optim.OneCycle(0.1, 10), **options)
    their_optimiser = getattr(torch.optim, name)([theirs], 0.1, **options)
    schedule = torch.optim.lr_scheduler.OneCycleLR(their_optimiser, 0.1, 10, cycle_momentum=False)
    step = mode(lambda gradient: optimiser.step({w: gradient}))
    for number in range(10):
        theirs.grad = torch.tensor(normal(*w.shape, seed=number))
        assert optimiser.lr(number) == pytest.approx(schedule.get_last_lr()[0], rel=1e-9)
        step(theirs.grad.numpy())
        their_optimiser.step()
        schedule.step()
        assert_close(w, theirs.numpy(), 2e-6)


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
