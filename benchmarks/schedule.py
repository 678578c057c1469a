"""Running many workers at once on one GPU, so that their compiling overlaps and their measurements do not.

Workers import, trace and compile side by side. One at a time has the turn to run kernels, so that no tuner measures
another's work. While one is timed the others are stopped outright, as a short step depends on the CPU too.
"""

import os
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from multiprocessing import Pipe
from multiprocessing.connection import wait
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parents[1]
LONGEST_TURN = 120  # seconds; a worker that hangs in its turn holds up all the others
ENVIRONMENT = {
    "XLA_PYTHON_CLIENT_PREALLOCATE": "false",
    "TORCHINDUCTOR_COMPILE_THREADS": str(max(os.cpu_count() // 2, 2)),
}


class Job(NamedTuple):
    row: str
    contestant: str
    gib: float  # the GPU memory that it may hold outside its turns
    arguments: tuple[str, ...]  # for Python; the descriptor of a connection goes after the first two


class Worker:
    def __init__(self, job):
        self.job = job
        self.state = "working"  # or "waiting" for the turn, "in turn", or "alone"
        self.busy = self.in_turn = 0.0  # seconds, without those spent waiting or stopped
        self.log = tempfile.TemporaryFile()  # noqa: SIM115 - closed by `end`
        self.connection, theirs = Pipe()
        with theirs:
            self.process = subprocess.Popen(
                [sys.executable, *job.arguments[:2], str(theirs.fileno()), *job.arguments[2:]],
                cwd=ROOT,
                env=ENVIRONMENT | os.environ,
                stdin=subprocess.DEVNULL,
                stdout=self.log,
                stderr=self.log,
                pass_fds=[theirs.fileno()],
                process_group=0,  # so that signals reach its compilers too
            )

    def signal(self, number):
        with suppress(ProcessLookupError):
            os.killpg(self.process.pid, number)

    def grant(self, state):
        self.state = state
        self.tell(None)

    def tell(self, message):
        with suppress(OSError):  # its death is noticed at the next read
            self.connection.send(message)

    def read(self):
        try:
            return self.connection.recv() if self.connection.poll() else None
        except (EOFError, OSError):
            with suppress(subprocess.TimeoutExpired):
                self.process.wait(5)  # for its traceback
            return self.failure()

    def failure(self, reason=None):
        log = os.pread(self.log.fileno(), 4000, max(os.fstat(self.log.fileno()).st_size - 4000, 0))
        return {"error": reason or f"exited with status {self.process.poll()}", "log": log.decode(errors="replace")}

    def end(self):
        self.signal(signal.SIGKILL)
        self.process.wait()
        self.connection.close()
        self.log.close()


def run(jobs, at_once, gib, timeout):
    """Yield each job with its result, or its error. Earlier jobs start first, and go first when several are waiting."""
    pending, workers, last = list(jobs), [], time.monotonic()
    try:
        while pending or workers:
            alone = any(worker.state == "alone" for worker in workers)
            while pending and not alone and len(workers) < at_once:
                if workers and sum(worker.job.gib for worker in workers) + pending[0].gib > gib:
                    break
                workers.append(Worker(pending.pop(0)))
            wait([worker.connection for worker in workers], timeout=0.5)
            elapsed, last = time.monotonic() - last, time.monotonic()
            for worker in list(workers):
                if worker.state == "alone" or not (alone or worker.state == "waiting"):
                    worker.busy += elapsed
                worker.in_turn = worker.in_turn + elapsed if worker.state in ("in turn", "alone") else 0.0
                message = worker.read()
                if message is None and (worker.busy > timeout or worker.in_turn > LONGEST_TURN):
                    message = worker.failure(f"timed out after {worker.busy:.0f} s")
                others = [other for other in workers if other is not worker]
                if message in ("take", "give way"):
                    worker.state = "waiting" if message == "take" else "working"
                elif message == "be alone":
                    for other in others:
                        other.signal(signal.SIGSTOP)
                    worker.grant("alone")
                elif message is not None:
                    for other in others if worker.state == "alone" else ():
                        other.signal(signal.SIGCONT)
                    workers.remove(worker)
                    worker.end()
                    yield worker.job, message
            waiting = [worker for worker in workers if worker.state == "waiting"]
            if waiting and all(worker.state in ("working", "waiting") for worker in workers):
                waiting[0].grant("in turn")
    finally:
        for worker in workers:
            worker.end()
