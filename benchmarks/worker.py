"""One contestant on one row, in a process of its own. `benchmarks.schedule` starts it and gives it its turns."""

import importlib
import math
import statistics
import sys
import time
from multiprocessing.connection import Connection

from benchmarks import workloads
from benchmarks.contestants import MODULES

ROUNDS, LEAST_STEPS, LEAST_SECONDS = 5, 10, 0.1


class Turn:
    """The right to run kernels, which one process has at a time."""

    def __init__(self, connection):
        self.connection, self.held, self.waited = connection, False, 0.0

    def take(self):
        if not self.held:
            self._ask("take")
            self.held = True

    def give_way(self):
        if self.held:
            self.connection.send("give way")
            self.held = False

    def be_alone(self):
        """Have every other process stopped until this one has reported, so that the CPU is free too."""
        self.take()
        self._ask("be alone")

    def _ask(self, request):
        start = time.perf_counter()
        self.connection.send(request)
        self.connection.recv()
        self.waited += time.perf_counter() - start


def seconds_a_step(contestant, steps):
    contestant.wait()
    start = time.perf_counter()
    for _ in range(steps):
        contestant.step()
    contestant.wait()
    return (time.perf_counter() - start) / steps


def measure(name, row, device, turn, tiny):
    start = time.perf_counter()
    module = importlib.import_module(f"benchmarks.contestants.{MODULES[name.partition('@')[0]]}")
    contestant = module.enter(name, row, device, turn)
    warm_up = time.perf_counter() - start - turn.waited
    turn.be_alone()
    # An untimed round, in which the clocks rise and anything that the stopped processes had queued runs out.
    steps = 1 if tiny else max(LEAST_STEPS, math.ceil(LEAST_SECONDS / seconds_a_step(contestant, LEAST_STEPS)))
    seconds_a_step(contestant, steps)
    rounds = [1e3 * seconds_a_step(contestant, steps) for _ in range(ROUNDS)]
    peak_bytes, output = contestant.peak_bytes(), float(contestant.step().mean())
    if not math.isfinite(output):
        raise ArithmeticError(f"the step's result became {output}")
    measured = {"ms": statistics.median(rounds), "rounds_ms": rounds, "steps": steps, "peak_bytes": peak_bytes}
    return measured | {"warm_up_seconds": warm_up, "mean_output": output} | contestant.details


def main(descriptor, row, name, device, size):
    connection, row, tiny = Connection(int(descriptor)), workloads.ROWS[row], size == "tiny"
    connection.send(measure(name, row.tiny() if tiny else row, device, Turn(connection), tiny))


if __name__ == "__main__":
    main(*sys.argv[1:])
