"""The thread pool. Its workers are Python threads that live in native code, so a launch costs no GIL and no lock.

Each thread has a queue holding a run of neighbouring tasks, which keeps a thread on the same part of a tensor from one
kernel to the next. A thread that empties its own takes from the others, so the caller never waits for a worker that
is asleep or has lost its core. A worker spins briefly between launches, then sleeps in Python.
"""

import contextlib
import ctypes
import functools
import math
import os
import threading
from collections.abc import Iterator, Sequence
from pathlib import Path

from minidl.core.errors import DeviceError
from minidl.core.op import Launch
from minidl.devices.cpu import pool
from minidl.devices.cpu.builder import I32, I64, Builder, Pointer, Value
from minidl.devices.cpu.isa import ISAS, Isa

MOST_THREADS = 1024
SPINS = 1 << 14  # some hundreds of microseconds: longer than Python takes between two eager ops

# The shared state, in 64-bit words. What different threads write lies in different cache lines.
_LINE = 16
_BUSY, _FUNCTION, _ARGUMENTS, _ASLEEP, _UNFINISHED, _QUEUES = 0, 1, 2, _LINE, 2 * _LINE, 3 * _LINE
_LEFT, _END = 0, 1  # within a queue: how many tasks nobody has taken, and the task after its last

_Native = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64)


@functools.cache
def count() -> int:
    """How many threads run a kernel, the caller included. It is fixed when first asked for."""
    text = os.environ.get("MINIDL_THREADS", "").strip()
    if not text:
        return usable_cores()
    if not (text.isascii() and text.isdigit() and len(text) < 5 and 1 <= int(text) <= MOST_THREADS):
        raise DeviceError(f"MINIDL_THREADS is {text!r}. Unset it, or use a whole number from 1 to {MOST_THREADS}.")
    return int(text)


def usable_cores(root: Path = Path("/")) -> int:
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([cores, MOST_THREADS, *map(math.ceil, _quotas(root))]))


def _quotas(root: Path) -> Iterator[float]:
    """The limits, in cores, of the control groups that this process is in, in either version's files."""
    try:
        groups = [line.split(":", 2)[-1] for line in (root / "proc/self/cgroup").read_text().splitlines()]
    except OSError:
        return
    for group in {parent for name in groups for parent in (Path(name.lstrip("/")), *Path(name.lstrip("/")).parents)}:
        for mount, files in (("", ["cpu.max"]), ("cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"])):
            with contextlib.suppress(OSError, ValueError, ZeroDivisionError):  # "max" and -1 both mean no limit
                folder = root / "sys/fs/cgroup" / mount / group
                quota, period = map(int, " ".join((folder / file).read_text() for file in files).split())
                if quota > 0:
                    yield quota / period


def launch(kernel: pool.Kernel, arguments: Sequence[int], tasks: int, keep: object = None) -> Launch:
    """A call of `kernel(arguments, task, thread)` for every task. It keeps `keep`, the buffers, alive."""
    job = (ctypes.c_int64 * (2 + len(arguments)))(kernel.address, tasks, *arguments)

    def run(alive: object = (kernel, keep)) -> None:
        team = _team()
        if tasks > 1 and team.state[_ASLEEP]:
            team.wake()
        team.lead(team.state, job, team.size)

    return run


class _Team:
    def __init__(self) -> None:
        self.size = count()
        self.state = (ctypes.c_int64 * (_QUEUES + self.size * _LINE))()
        kernels = [pool.kernel(generate, ISAS["generic"]) for generate in (_leader, _worker)]
        # Workers may still be spinning while the interpreter shuts down, so none of this is ever freed.
        ctypes.pythonapi.Py_IncRef(ctypes.py_object((self, kernels)))
        for kernel in kernels:
            kernel.library.detach()
        self.lead, self._work = (_Native(kernel.address) for kernel in kernels)
        self._alarms = [threading.Lock() for _ in range(1, self.size)]
        for number in range(1, self.size):
            threading.Thread(target=self._serve, args=(number,), name=f"minidl-{number}", daemon=True).start()

    def wake(self) -> None:
        self.state[_ASLEEP] = 0
        for alarm in self._alarms:
            if alarm.locked():
                with contextlib.suppress(RuntimeError):  # another caller was quicker
                    alarm.release()

    def _serve(self, number: int) -> None:
        while True:
            self.state[_ASLEEP] = 1
            self._alarms[number - 1].acquire()
            self._work(self.state, number, self.size)


_team = functools.cache(_Team)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_team.cache_clear)  # a child has no workers, and starts its own


def _leader(isa: Isa) -> str:
    """`(state, job, threads)`: deal out a job's tasks, work on them, and wait for the last."""
    b = Builder(isa)
    state, job = Pointer(b, I64, "%arguments"), Pointer(b, I64, b.emit(I64, f"inttoptr {b.task} to ptr").name)
    function, tasks, threads = b.load(job), b.load(job + 1), b.thread
    arguments = b.emit(I64, f"ptrtoint {job + 2} to i64")
    with b.when((tasks > 1) & (threads > 1), [b.constant(I64, 1)]) as busy:
        busy[0] = b.emit(I64, f"atomicrmw xchg {state + _BUSY}, i64 1 acquire")
    with b.when(busy[0].equals(1)), b.loop("alone", 0, tasks) as task:  # one task, or another caller has the workers
        _call(b, function, arguments, task.index, b.constant(I64, 0))
    with b.when(busy[0].equals(0)):
        for word, value in ((_FUNCTION, function), (_ARGUMENTS, arguments), (_UNFINISHED, tasks)):
            _publish(b, state + word, value)
        with b.loop("deal", 0, threads) as thread:
            queue = state + (thread.index * _LINE + _QUEUES)
            start, end = ((tasks * (thread.index + n) + threads - 1) // threads for n in (0, 1))
            _publish(b, queue + _END, end)
            _publish(b, queue + _LEFT, end - start)
        _drain(b, state, b.constant(I64, 0), threads)
        with b.repeat("wait") as again:
            _pause(b)
            again.append(_observe(b, state + _UNFINISHED) > 0)
        _publish(b, state + _BUSY, b.constant(I64, 0))
    return b.source()


def _worker(isa: Isa) -> str:
    """`(state, thread, threads)`: run tasks until none has come for a while."""
    b = Builder(isa)
    state, thread, idle = Pointer(b, I64, "%arguments"), b.task, b.stack(I64, 1)
    b.store(idle, b.constant(I64, 0))
    with b.repeat("spin") as again:
        with b.when(_observe(b, state + (thread * _LINE + _QUEUES + _LEFT)) > 0):
            _drain(b, state, thread, b.thread)
            b.store(idle, b.constant(I64, 0))
        _pause(b)
        # While a job is running another is likely to follow, so that time does not count.
        b.store(idle, b.select(_observe(b, state + _BUSY) > 0, b.load(idle) + 1, b.load(idle) + 8))
        again.append(b.load(idle) < SPINS * 8)
    return b.source()


def _drain(b: Builder, state: Pointer, thread: Value, threads: Value) -> None:
    with b.loop("queues", 0, threads) as turn:
        queue = state + ((thread + turn.index) % threads * _LINE + _QUEUES)
        with b.when(_observe(b, queue + _LEFT) > 0), b.repeat("take") as again:
            # A job cannot end before a task that was taken does, so what is read after taking one belongs to it.
            left = b.emit(I64, f"atomicrmw sub {queue + _LEFT}, i64 1 acquire")
            with b.when(left > 0):
                task = _observe(b, queue + _END) - left
                _call(b, _observe(b, state + _FUNCTION), _observe(b, state + _ARGUMENTS), task, thread)
                b.emit(I64, f"atomicrmw sub {state + _UNFINISHED}, i64 1 release")
            again.append(left > 1)


def _call(b: Builder, function: Value, arguments: Value, task: Value, thread: Value) -> None:
    target, block = (b.emit(I64, f"inttoptr {address} to ptr").name for address in (function, arguments))
    b.do(f"call void {target}(ptr {block}, {task}, {thread})")


def _observe(b: Builder, word: Pointer) -> Value:
    return b.emit(I64, f"load atomic i64, {word} acquire, align 8")


def _publish(b: Builder, word: Pointer, value: Value) -> None:
    b.do(f"store atomic {value}, {word} release, align 8")


def _pause(b: Builder) -> None:
    if b.isa.triple.startswith("x86_64"):
        b.call("llvm.x86.sse2.pause", None)
    elif b.isa.triple.startswith(("aarch64", "arm64")):
        b.call("llvm.aarch64.isb", None, b.constant(I32, 15))
