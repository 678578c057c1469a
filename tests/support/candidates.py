"""All the ways in which a device can run a problem."""

import itertools

from minidl.tuning.measure import keeps_nan
from minidl.tuning.solver import Binding
from tests.support.watching import is_gpu


def every_binding(device, problem, context):
    """Return all that the selector could choose. On the CPU each costs a compilation, so a solver gives three."""
    bindings = []
    for solver in device.selector.solvers:
        if (
            isinstance(problem.op, solver.ops)
            and solver.suits(problem, context)
            and not solver.refusal(problem, context)
        ):
            candidates = itertools.islice(solver.candidates(problem, context), None if is_gpu(device) else 3)
            bindings += [Binding(solver, candidate, context) for candidate in candidates]
    bindings = [binding for binding in bindings if keeps_nan(device, problem, binding)]
    assert bindings
    return bindings
