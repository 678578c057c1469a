"""What a search finds out, as plain data: the same in memory, in the database and in an exported file."""

from __future__ import annotations

import dataclasses
import json
from typing import Annotated, Any

import msgspec
from msgspec import Meta

from minidl.codegen.contraction import Contraction, standard_epilogue
from minidl.codegen.heads import attention_of
from minidl.core.backprop import Backward
from minidl.ir.operation import Problem
from minidl.ir.spec import Spec
from minidl.ops.convolution import Convolve
from minidl.tuning.planar import planar
from minidl.tuning.solver import Context, plain

# Text holds nothing that could control a terminal.
Text = Annotated[str, Meta(max_length=2000, pattern=r"^[^\x00-\x1f\x7f-\x9f\ud800-\udfff]*\Z")]
Bytes = Annotated[int, Meta(ge=0, le=2**62)]
Amount = Annotated[float, Meta(ge=0, le=1e300)]
_Fields = tuple[str, tuple[Spec, ...], dict[str, Any]]  # An op's name, its operands and its options.


class Trial(msgspec.Struct, forbid_unknown_fields=True):
    """One candidate that was run."""

    solver: Text
    algorithm: Text
    configuration: Any
    workspace_bytes: Bytes
    seconds: Amount
    error: Amount | None = None  # This is a fraction of the largest true value, or None if it was not checked.
    fault: Text | None = None  # This says why it must never be used.

    @property
    def identity(self) -> tuple[str, str, str]:
        return self.solver, self.algorithm, json.dumps(self.configuration)

    @property
    def proven(self) -> bool:
        return self.error is not None and self.fault is None


class Record(msgspec.Struct, forbid_unknown_fields=True):
    """Everything known of one problem in one context."""

    problem: Text
    hardware: Text
    libraries: Text
    precision: Text
    deterministic: bool
    searched: dict[Text, Bytes | None]  # For each solver, the highest limit that needs no more search, or None for any.
    candidates: list[Trial]

    @classmethod
    def empty(cls, problem: Problem, context: Context) -> Record:
        return cls(describe(problem), *context[:4], {}, [])

    @property
    def key(self) -> tuple[str, str, str, str, bool]:
        return self.problem, self.hardware, self.libraries, self.precision, self.deterministic

    def covers(self, solver: str, limit: int | None) -> bool:
        highest = self.searched.get(solver, -1)
        return highest is None or (limit is not None and limit <= highest)

    def merged(self, newer: Record) -> Record:
        """Return both as one. A newer time replaces an older one, but a verdict stays until there is another."""
        trials = {trial.identity: trial for trial in self.candidates}
        for trial in newer.candidates:
            older = trials.get(trial.identity, trial)
            error = older.error if trial.error is None else trial.error
            trials[trial.identity] = msgspec.structs.replace(trial, error=error, fault=trial.fault or older.fault)
        searched = self.searched | {name: n for name, n in newer.searched.items() if not self.covers(name, n)}
        return msgspec.structs.replace(self, searched=searched, candidates=list(trials.values()))


def describe(problem: Problem) -> str:
    """Return every field of a problem that is searched, in a line. This is part of the stored format."""
    name, inputs, options = _contraction_fields(problem) if problem.op.contraction else _attention_fields(problem)
    words = [name]
    for spec in inputs:
        implied = spec.layout == "native" or problem.op.family == "conv"  # A convolution takes only one layout.
        strides = "" if implied else f":{','.join(map(str, spec.strides))}"
        words.append(f"{spec.dtype}[{'x'.join(map(str, spec.shape))}]{strides}")
    for option, value in options.items():
        for name, part in value._asdict().items() if hasattr(value, "_asdict") else [(option, value)]:
            words.append(f"{name}={json.dumps(plain(part), separators=(',', ':'))}")
    return " ".join(words)


def _contraction_fields(problem: Problem) -> _Fields:
    core, form = problem.core, standard_epilogue(problem)
    assert form is not None, "any other epilogue is tuned by its standard part"
    if isinstance(core.op, Convolve) and core.op.geometry.rank == 1:  # A signal is stored as an image of one row.
        core = planar(core)
    inputs = form.attached_to(core, problem.inputs[2].dtype if form.bias else None).inputs
    options = {field.name: getattr(core.op, field.name) for field in dataclasses.fields(core.op) if field.repr}
    if isinstance(problem.op, Contraction) and problem.op.folded:  # Stored records have this name for it.
        return "ConvFused", inputs, options | {"relu": form.relu}
    return core.op.name, inputs, options | ({"epilogue": form} if any(form) else {})


def _attention_fields(problem: Problem) -> _Fields:
    op = attention_of(problem)
    assert op is not None
    options: dict[str, Any] = {"scale": op.scale, "is_causal": op.is_causal}
    if isinstance(problem.op, Backward):
        options |= {"needs_grad": problem.op.needs_grad, "selected": problem.op.selected}
    return problem.op.name, problem.inputs, options
