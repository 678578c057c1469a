"""Each framework's way of doing a row.

A module's `enter(name, row, device, turn)` does what it can on the CPU, calls `turn.take()` before it runs any kernel,
and returns a Contestant that has finished compiling and tuning, with the turn still held.
"""

from collections.abc import Callable
from typing import NamedTuple

MODULES = {
    "minidl": "with_minidl",
    "torch-compile": "with_torch",
    "torch-graph": "with_torch",
    "torch-eager": "with_torch",
    "jax": "with_jax",
}


class Contestant(NamedTuple):
    step: Callable  # launches one step, and gives its loss or logits
    wait: Callable  # until every step so far has run
    peak_bytes: Callable  # of a step with its weights, optimiser state and input; without what tuning tried
    details: dict  # for the record
