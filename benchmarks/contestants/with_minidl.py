"""minidl's compiled step, with the default settings but for bf16."""

import minidl as md
from benchmarks import workloads
from benchmarks.contestants import Contestant


def enter(name, row, device, turn):
    device = md.device(device)
    step, inputs = workloads.build(row, device)
    plan = step.explain(*inputs)
    turn.take()
    step(*inputs)
    device.synchronize()
    pool = device.runtime.pool if device.asynchronous else None
    if pool is not None:
        pool.free_all_blocks()  # from here on, what the pool holds is its high-water mark
    details = {"versions": device.describe(), "planned_bytes": plan.peak_bytes, "launches": len(plan.launches)}
    peak_bytes = (lambda: plan.peak_bytes) if pool is None else pool.total_bytes
    return Contestant(lambda: step(*inputs), device.synchronize, peak_bytes, details)
