"""PyTorch's names raise an error that shows the repair."""

import re

import pytest

import minidl as md
from minidl import layers, ops, optim
from minidl.support import torch_names


@pytest.mark.parametrize(
    ("habit", "repair"),
    [
        ("x.backward()", "md.Tape"),
        ("x.grad", "tape.gradients"),
        ("x.requires_grad = False", "trainable"),
        ("x.to('cuda')", "to_device"),
        ("x.size(0)", r"x.shape\[0\]"),
        ("x.sigmoid()", r"ops.sigmoid\(x\)"),
        ("x.sum(dim=0)", "axis"),
        ("x.transpose(1, 2)", "swapaxes"),
        ("layers.Linear(2, 3)", "Dense"),
        ("layers.Dense(2).to('cuda')", "to_device"),
        ("layers.ReLU().modules()", "named_layers"),
        ("optim.SGD([x], 0.1).zero_grad()", "starts from zero"),
        ("optim.SGD([x], 0.1).step()", r"step\(tape.gradients"),
        ("layers.Dense(2).trainable = False", "freeze"),
        ("optim.lr_scheduler", "CosineDecay"),
        ("ops.cat([x, x])", "concatenate"),
        ("md.no_grad()", "Leave it out"),
    ],
)
def test_a_habit_gets_its_repair(habit, repair):
    with pytest.raises(md.MinidlError, match=repair):
        exec(habit, {"md": md, "layers": layers, "ops": ops, "optim": optim, "x": md.Variable([[[1.0]]])})


def test_the_names_still_count_as_absent():
    assert not any([hasattr(md.tensor(1.0), "grad"), hasattr(layers.ReLU(), "to"), hasattr(layers, "Linear")])


def test_every_name_that_a_repair_shows_exists():
    tables = [
        torch_names.TENSOR,
        torch_names.LAYER,
        torch_names.OPTIMIZER,
        torch_names.PACKAGE,
        torch_names.LAYERS,
        torch_names.OPS,
        torch_names.OPTIM,
    ]
    owners = {"md": md, "ops": ops, "layers": layers, "optim": optim, "model": layers.Layer, "x": md.Variable}
    shown = re.findall(
        r"\b(md|ops|layers|optim|model|x)\.(\w+)", " ".join(text for each in tables for text in each.values())
    )
    assert [name for owner, name in shown if not hasattr(owners[owner], name)] == []


def test_a_size_is_an_integer_everywhere():
    x = md.tensor([1.0, 3.0], "reference")
    assert md.compile(lambda x, n: (x.reshape(n) / n).sum())(x, x.size).item() == 2
    assert (x / x.size).dtype == x.dtype
