"""Functions that are made of others, with their first and second derivatives, in float64 on the reference device."""

import itertools
import math
from functools import partial

import numpy as np
import pytest

import minidl as md
from minidl import layers, ops
from tests.support.arrays import assert_close

torch = pytest.importorskip("torch")
F = torch.nn.functional
RANDOM = np.random.default_rng(0)


def normal(*shape):
    return RANDOM.standard_normal(shape)


def assert_same(ours, theirs, *arrays, orders=2):
    """Compare the result, the gradients of a function of it, and the gradients of a function of those."""
    mine, peers = [md.tensor(x, "reference") for x in arrays], [torch.tensor(x) for x in arrays]
    wrt = [x for x in mine if x.dtype == "float64"]
    leaves = [x.requires_grad_() for x in peers if x.is_floating_point()]
    with md.Tape() as tape:
        for x in wrt:
            tape.watch(x)
        got, right = [ours(*mine)], [theirs(*peers)]
        for order in range(orders + 1):
            for a, b in zip(got, right, strict=True):
                assert_close(a, b.detach().numpy(), 1e-9, f"derivative {order}")
            if order < orders:
                got = list(tape.gradients(sum(ops.sin(y + 1).sum() for y in got), wrt, keep=True).values())
                total = sum(torch.sin(y + 1).sum() for y in right) + 0 * sum(
                    x.nan_to_num(0, 0, 0).sum() for x in leaves
                )
                right = torch.autograd.grad(total, leaves, create_graph=True)


@pytest.mark.parametrize("name", "acos asin asinh atan atanh cosh sinh tan sign ceil round rsqrt acosh".split())  # noqa: SIM905
def test_elementwise_functions(name):
    x = np.array([1.01, 3, 1e9] if name in ("acosh", "rsqrt") else [-0.9, -1e-3, 0, 0.5])
    assert_same(getattr(ops, name), getattr(torch, name), x)


@pytest.mark.parametrize("name", ["hypot", "logaddexp", "copysign"])
def test_functions_of_two_values(name):
    assert_same(getattr(ops, name), getattr(torch, name), np.array([[-2.0], [0.5]]), np.array([0.5, -3, 40]))


WITH_ZEROS = np.array([[2, 0, 3, -1, 0.5], [0, 2, 0, 3, 1], [1.5, 2, 2, -1, 3]])
ALONG_AXES = {
    "prod": (partial(ops.prod, axis=1), lambda x: x[:, 0] * x[:, 1] * x[:, 2] * x[:, 3] * x[:, 4]),
    "cumprod": (partial(ops.cumprod, axis=0), lambda x: torch.stack([x[0], x[0] * x[1], x[0] * x[1] * x[2]])),
    "cummax": (partial(ops.cummax, axis=1), lambda x: x.cummax(1).values),
    "cummin": (partial(ops.cummin, axis=0), lambda x: x.cummin(0).values),
    "sort": (partial(ops.sort, descending=True), lambda x: x.sort(stable=True, descending=True).values),
    "logsumexp": (lambda x: ops.logsumexp(x * 400, 0), lambda x: (x * 400).logsumexp(0)),
    "std": (lambda x: x.std(1, ddof=1), lambda x: x.std(1)),
    "norm": (partial(ops.norm, axis=0), lambda x: x.norm(dim=0)),
    "cubic_norm": (lambda x: ops.norm(x + 9, 3, 1), lambda x: (x + 9).norm(3, 1)),
    "scatter_product": (
        lambda x: x[2, :2].at[np.array([[0, 0, 0, 1, 1], [1, 1, 1, 1, 1]])].multiply(x[:2]),
        lambda x: torch.stack([x[2, 0] * x[0, 0] * x[0, 1] * x[0, 2], math.prod([x[2, 1], *x[0, 3:], *x[1]])]),
    ),
    "scatter_ties": (
        lambda x: x[0].at[[0, 0, 0, 2, 2]].max(x[2]),
        lambda x: x[0].scatter_reduce(0, torch.tensor([0, 0, 0, 2, 2]), x[2], "amax"),
    ),
}


@pytest.mark.parametrize("name", ALONG_AXES)
def test_functions_along_axes(name):
    assert_same(*ALONG_AXES[name], WITH_ZEROS)


def test_a_corner_or_a_masked_row_has_a_gradient_of_zeros():
    x = md.tensor(np.zeros(3), "reference")
    for function in (ops.norm, ops.std, lambda x: ops.hypot(x, x), lambda x: ops.logsumexp(x - np.inf)):
        with md.Tape() as tape:
            tape.watch(x)
            y = function(x).sum()
        assert tape.gradients(y, [x])[x].tolist() == [0, 0, 0]


@pytest.mark.filterwarnings("ignore:reduction")
@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_losses(reduction):
    def assert_same_loss(name, *arrays, **options):
        assert_same(*(partial(getattr(each, name), reduction=reduction, **options) for each in (ops, F)), *arrays)

    x, soft, weight = normal(2, 3, 4), RANDOM.dirichlet([1] * 3, (2, 4)).transpose(0, 2, 1), np.array([0.5, 2, 1])
    assert_same_loss("cross_entropy", x, soft, label_smoothing=0.1)
    assert_same_loss("cross_entropy", x[0, :, 0], soft[0, :, 0])
    for name in ("cross_entropy", "nll_loss"):
        assert_same_loss(name, x[0, :, 0], np.array(2))
    assert_same_loss("huber_loss", x, soft, delta=0.5)
    assert_same_loss("smooth_l1_loss", x, soft, beta=0.5)
    assert_same_loss("kl_div", x, np.log(soft), log_target=True)
    batchmean = {"reduction": reduction.replace("mean", "batchmean")}
    assert_same(partial(ops.kl_div, **batchmean), partial(F.kl_div, **batchmean), x, soft)
    for name, labels in (("cross_entropy", soft), ("nll_loss", np.array([[0, 2, -100, 1], [1, 1, 2, 0]]))):
        pairs = (ops, weight), (F, torch.tensor(weight))
        assert_same(*(partial(getattr(each, name), weight=w, reduction=reduction) for each, w in pairs), x, labels)


def test_a_class_of_probability_0_may_be_masked():
    logits, targets = md.tensor([[0, 0, -np.inf]], "reference"), np.array([[0.5, 0.5, 0]])
    for loss, right in ((ops.cross_entropy, np.log(2)), (lambda x, p: ops.kl_div(ops.log_softmax(x), p), 0)):
        with md.Tape() as tape:
            tape.watch(logits)
            y = loss(logits, targets)
        assert_close(y, right)
        assert_close(tape.gradients(y, [logits])[logits], [[0, 0, 0]])


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
def test_ctc_loss(reduction):
    def twins(*arguments, **options):
        given = {"reduction": reduction, **options}
        theirs = [torch.tensor(each) for each in arguments]
        return (
            lambda x: ops.ctc_loss(ops.log_softmax(x), *arguments, **given),
            lambda x: F.ctc_loss(x.log_softmax(-1), *theirs, **given),
        )

    targets, x = np.array([[1, 1, 2], [3, 0, 0], [2, 3, 1], [2, 2, 2]]), normal(6, 4, 5)
    assert_same(*twins(targets, [6, 3, 0, 5], [3, 1, 0, 3]), x, orders=1)
    assert_same(*twins([0, 0, 1, 3, 3, 2], [4, 6, 2, 1], [2, 1, 2, 1], blank=4, zero_infinity=True), x, orders=1)
    assert_same(*twins([1, 2], 5, 2), x[:, 0], orders=1)


def test_ctc_loss_reads_no_padding_and_checks_the_rest(device):
    @md.compile
    def loss(x, targets, input_lengths, target_lengths):
        with md.Tape() as tape:
            tape.watch(x)
            losses = ops.ctc_loss(x, targets, input_lengths, target_lengths, reduction="none")
        return losses, tape.gradients(losses, [x], np.ones(2, "float32"))[x]

    x = np.log(np.full((3, 2, 2), 0.5, "float32"))
    x[2, 0], lengths = np.nan, np.array([2, 3])
    losses, gradient = loss(md.tensor(x, device), np.array([[1, -7, 9], [1, 1, 1]]), lengths, np.array([1, 3]))
    assert_close(losses, [-np.log(3 / 4), np.inf])  # The first has three alignments, and the second none.
    assert_close(gradient.numpy()[:, 0], [[-1 / 3, -2 / 3], [-1 / 3, -2 / 3], [0, 0]])
    assert not gradient.numpy()[:, 1].any()
    for labels, counts, message in (([1, 0, 1], [2, 2], "never the blank 0"), ([1, 1, 1], [4, 1], "must be 0 to 3")):
        with pytest.raises(md.MinidlError, match=message):
            loss(md.tensor(x, device), np.array([labels] * 2), lengths, np.array(counts))[0].numpy()


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
def test_grid_sample(mode):
    for padding, corners in itertools.product(["zeros", "border", "reflection"], [False, True]):
        options = {"mode": mode, "padding_mode": padding, "align_corners": corners}
        x, grid = normal(2, 2, 1 + 2 * (padding != "border"), 4), normal(2, 3, 2, 2) * 1.5
        assert_same(partial(ops.grid_sample, **options), partial(F.grid_sample, **options), x, grid, orders=1)
    if mode != "bicubic":
        options, volume = {"mode": mode, "align_corners": False}, normal(1, 2, 2, 3, 4)
        grid = normal(1, 2, 1, 5, 3)
        assert_same(partial(ops.grid_sample, **options), partial(F.grid_sample, **options), volume, grid, orders=1)


@pytest.mark.parametrize("corners", [False, True])
def test_affine_grids_and_bicubic_resizing(corners):
    for size in ((2, 1, 3, 4), (1, 1, 2, 3, 2)):
        theta, options = normal(size[0], len(size) - 2, len(size) - 1), {"size": size, "align_corners": corners}
        assert_same(partial(ops.affine_grid, **options), partial(F.affine_grid, **options), theta)
    for how in ({"size": (9, 2)}, {"scale_factor": 1.7}, {"scale_factor": (1.1, 0.7)}, {"size": (1, 5)}):
        options = {"mode": "bicubic", "align_corners": corners, **how}
        assert_same(partial(ops.upsample, **options), partial(F.interpolate, **options), normal(1, 2, 4, 5), orders=1)


def test_layers_without_weights():
    twins = [
        (layers.Identity(), torch.nn.Identity()),
        (layers.PixelShuffle(2), torch.nn.PixelShuffle(2)),
        (layers.PixelUnshuffle(3), torch.nn.PixelUnshuffle(3)),
        (layers.InstanceNorm(), torch.nn.InstanceNorm2d(8)),
        (layers.BatchNorm(affine=False).as_type("float64"), torch.nn.BatchNorm2d(8, affine=False)),
    ]
    for ours, theirs in twins:
        assert_same(ours, theirs.double(), normal(2, 8, 3, 6), orders=1)
        assert list(ours.parameters()) == []
    untracked = {"running_mean": None, "running_var": None, "weight": None, "bias": None, "training": True}
    assert_same(partial(ops.batch_norm, **untracked), partial(F.batch_norm, **untracked), normal(3, 2))
    assert_same(partial(ops.dropout, training=False), partial(F.dropout, training=False), normal(9), orders=0)
    loaded = layers.BatchNorm(affine=False).as_type("float64")
    loaded.load_state_dict({name: x.numpy() for name, x in theirs.state_dict().items()})
    assert_same(loaded.eval().to_device("reference"), theirs.eval(), normal(2, 8, 3, 6), orders=1)


def test_one_hot():
    labels = np.array([[2, 0], [1, 2]])
    np.testing.assert_array_equal(ops.one_hot(labels).numpy(), F.one_hot(torch.tensor(labels)).numpy(), strict=True)
    with pytest.raises(md.MinidlError, match="the label 2, but 2 classes"):
        ops.one_hot(labels, 2)
