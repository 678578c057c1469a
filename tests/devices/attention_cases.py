"""Cases of attention, and comparing each candidate of a solver with the decomposition on them."""

import itertools
from typing import NamedTuple
from unittest import mock

import numpy as np

import minidl as md
from minidl import ops
from minidl.codegen.heads import attention_of
from minidl.core.backprop import Backward
from minidl.ir.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.support.watching import choices_of, poisoned

# As fractions of the largest right value. In 16 bits the weights are rounded too, and so is the result that is saved.
TOLERANCES = {FLOAT64: 1e-12, FLOAT32: 1e-5, FLOAT16: 3e-3, BFLOAT16: 2e-2}


class Case(NamedTuple):
    queries: int
    keys: int
    width: int = 16
    value_width: int = 16
    batch: int = 2
    heads: int = 2
    key_heads: int = 2
    mask: str | None = None
    is_causal: bool = False
    dropout_p: float = 0.0
    filling: float | None = None  # What all the values hold that must not count.
    used: int | None = None  # How many of the queries reach the loss.
    wanted: tuple[int, ...] = (0, 1, 2)  # The operands that need a gradient.


def mask_of(case, random):
    """The last sample's first three keys are padding, under each kind of mask."""
    kept = np.ones((case.batch, 1, 1, case.keys), bool)
    kept[-1, ..., :3] = False
    pairs = kept & (random.random((case.batch, case.heads, case.queries, case.keys)) < 0.7)
    pairs[0, 0, 0] = False
    terms = random.integers(-64, 64, pairs.shape) / 32
    masks = {
        "padding": kept,
        "ragged": pairs[:, :1, :1],
        "bools": pairs,
        "floats": np.where(pairs, terms + 1 / 512, -np.inf).astype(np.float32),
        "large": np.where(pairs, 0, -(2.0**40)).astype(np.float32),
        "float padding": np.where(kept, 0, -np.inf).astype(np.float32),
        "band": abs(np.arange(case.keys) - np.arange(case.queries)[:, None] - 100) < 20,
        "slopes": terms[0].astype(np.float32),
        "huge": np.where(pairs, 0, np.finfo(np.float32).min).astype(np.float32),
    }
    return masks.get(case.mask)


def results(case, device, dtype, mode=lambda function: function):
    """The result and the gradients, for heads that lie as a projection leaves them."""
    random = np.random.default_rng(0)
    sizes = [(case.queries, case.heads, case.width), (case.keys, case.key_heads, case.width)]
    sizes += [(case.keys, case.key_heads, case.value_width), (case.queries, case.heads, case.value_width)]
    q, k, v, dy = (random.integers(-127, 128, (case.batch, *size)) / 64 for size in sizes)
    mask = mask_of(case, random)
    if case.filling is not None:
        if case.mask:
            k[-1, :3] = v[-1, :3] = case.filling
        if case.used:
            q[:, case.used :] = case.filling
        if case.is_causal:
            k[:, case.used or case.queries :] = v[:, case.used or case.queries :] = case.filling

    def step(dy, *parts):
        with md.Tape() as tape:
            sources = [tape.watch(parts[position]) for position in case.wanted]
            heads = [x.transpose(0, 2, 1, 3) for x in parts]
            y = ops.scaled_dot_product_attention(*heads, mask, case.dropout_p, case.is_causal, enable_gqa=True)
            y = y.transpose(0, 2, 1, 3)
            y, dy = (y[:, : case.used], dy[:, : case.used]) if case.used else (y, dy)
            loss = (y * dy).sum()
        return y, *tape.gradients(loss, sources).values()

    md.seed(5)
    return [x.numpy().astype(FLOAT64) for x in mode(step)(*(md.tensor(x, device, dtype) for x in (dy, q, k, v)))]


def assert_matches_decomposition(case, dtype, found):
    # Only float32 loses a score beside a huge mask, as every type but float64 must.
    exact = results(case, "reference", FLOAT32 if case.mask in ("large", "huge") and dtype != FLOAT64 else FLOAT64)
    for number, (got, right) in enumerate(zip(found, exact, strict=True)):
        assert np.isfinite(right).all()
        allowed = TOLERANCES[dtype] * abs(right).max()
        np.testing.assert_allclose(got, right, rtol=0, atol=allowed, err_msg=f"result {number} of {case}")


def assert_candidates_match(device, kind, case, dtype, mode=lambda function: function):
    """Run the case, forward and backward, with each candidate of the device's solver of this kind."""
    solver = next(solver for solver in device.selector.solvers if type(solver) is kind)
    candidates, counts = solver.candidates, []
    for turn in itertools.count():

        def only_one(problem, context, turn=turn):
            offered = list(candidates(problem, context))
            counts.append(len(offered))
            return iter(offered[min(turn, len(offered) - 1) :][:1])

        others = [each for each in device.selector.solvers if "Attention" not in type(each).__name__]
        device.selector.forget()
        with (
            mock.patch.object(device.selector, "solvers", [solver, *others]),
            mock.patch.multiple(solver, candidates=only_one, beats_decomposition=lambda problem: True),
            choices_of(device) as choices,
            poisoned(device),
        ):
            found = results(case, device, dtype, mode)
        device.selector.forget()
        claimed = {choice.problem.op.name for choice in choices if attention_of(choice.problem)}
        assert claimed == {"Attention", "AttentionBackward"} if Backward in kind.ops else "Attention" in claimed
        assert_matches_decomposition(case, dtype, found)
        if turn + 1 >= max(counts):
            return
