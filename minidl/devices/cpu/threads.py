"""The thread pool. Its workers never enter Python, so a launch costs no GIL and no lock.

Each thread has a queue holding a run of neighbouring tasks, which keeps a thread on the same part of a tensor from one
kernel to the next. A thread that empties its own takes from the others, so the caller never waits for a worker that
is asleep or has lost its core. A worker spins briefly between launches, then sleeps on a lock of its own.

Any number of Python threads may launch at once. One has the workers, and each of the others runs its own tasks.

Nothing relies on x86's ordering of memory. The leader writes a job and then releases each queue's count, which a thread
acquires as it takes a task. That thread releases the count of unfinished tasks, which the leader acquires.
"""

import contextlib
import ctypes
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence

from minidl.core.relocation import Relocatable, as_words
from minidl.devices.cpu import kernel_cache, native
from minidl.devices.cpu.isa import ISAS, Isa
from minidl.devices.cpu.llvm.builder import Builder, Pointer
from minidl.devices.cpu.llvm.values import I1, I32, I64, Value
from minidl.support.cores import usable_cores
from minidl.support.errors import DeviceError
from minidl.support.forks import Lock, in_forked_child

MOST_THREADS = 1024
SPINS = 1 << 15  # These last about a millisecond, which is longer than Python takes between two plain ops.
SPINS_BETWEEN_YIELDS = 1 << 8

# The shared state, in 64-bit words. What different threads write lies in different cache lines.
_LINE = 16
_THREADS, _SLEEP, _WAKE, _BUSY, _FUNCTION, _ARGUMENTS = 0, 1, 2, _LINE, _LINE + 1, _LINE + 2
_UNFINISHED, _QUEUES = 2 * _LINE, 3 * _LINE
# Within a queue: how many tasks nobody has taken, the task after its last, and what belongs to its worker.
_LEFT, _END, _ASLEEP, _ALARM, _NUMBER = range(5)


@functools.cache
def count() -> int:
    """Return how many threads run a kernel, the caller included. It is fixed when first asked for."""
    text = os.environ.get("MINIDL_THREADS", "").strip()
    if not text:
        return min(usable_cores(), MOST_THREADS)
    if not (text.isascii() and text.isdigit() and len(text) < 5 and 1 <= int(text) <= MOST_THREADS):
        raise DeviceError(f"MINIDL_THREADS is {text!r}. Unset it, or use a whole number from 1 to {MOST_THREADS}.")
    return int(text)


def launch(kernel: kernel_cache.LoadedKernel, arguments: Sequence[int], tasks: int, keep: object = None) -> Relocatable:
    """Return a call of `kernel(arguments, task, thread)` for every task. It keeps `keep`, the buffers, alive."""
    return Relocatable(run, as_words([kernel.address, tasks, *arguments]), (kernel, keep))


def run(job: bytes, keep: object = None) -> None:
    """Run a job, whose words are a kernel's address, the number of tasks, and the kernel's arguments.

    `keep` holds any memory that they point to and that only this call has.
    """
    record = _recorders and _recorders.get(threading.get_ident())
    if not (record and record(job, keep)):
        (_team or _start_team()).lead(job)


Recorder = Callable[[bytes, object], bool]  # It returns whether it has taken a job, which then does not run.
_recorders: dict[int, Recorder] = {}  # By thread.


@contextlib.contextmanager
def recording(record: Recorder) -> Iterator[None]:
    """Offer each of this thread's jobs to `record`. Some may be a signal handler's, which it must not take."""
    outer = _recorders.get(thread := threading.get_ident())
    try:
        _recorders[thread] = record
        yield
    finally:
        if outer is None:
            _recorders.pop(thread, None)
        else:
            _recorders[thread] = outer


def leader() -> tuple[int, int]:
    """Return the address of a function with which a kernel of one task may run a job, and its first argument."""
    team = _team or _start_team()
    return team.leader, team.address


class _Team:
    """The workers and the state that they share. `lead(job)` runs a job on them."""

    def __init__(self) -> None:
        self.state = state = (ctypes.c_int64 * (_QUEUES + count() * _LINE))()
        self.address = ctypes.addressof(state)
        leader, worker = (kernel_cache.kernel(generate, ISAS["generic"]) for generate in (_leader, _worker))
        native.keep_for_ever((self, leader, worker))  # The workers outlive the interpreter.
        self.leader = leader.address
        lead = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_char_p)(leader.address)
        self.lead = functools.partial(lead, ctypes.c_void_p(self.address))
        state[_THREADS] = count()
        state[_SLEEP], state[_WAKE] = native.address_of(native.acquire_lock), native.address_of(native.release_lock)
        for number in range(1, count()):
            queue, alarm = _QUEUES + number * _LINE, native.allocate_lock()
            state[queue + _NUMBER], state[queue + _ALARM] = number, alarm
            native.acquire_lock(alarm, 1)  # The worker sleeps by acquiring it again, until the leader releases it.
            # If the system refuses a thread, the others take its tasks.
            native.start_thread(worker.address, self.address + 8 * queue)


_team: _Team | None = None
_starting = Lock()


def _start_team() -> _Team:
    global _team
    with _starting:
        _team = _team or _Team()
        return _team


@in_forked_child
def _forget_team() -> None:
    """A child has no workers, and starts its own."""
    global _team
    _team = None
    _recorders.clear()


def _leader(isa: Isa) -> str:
    """Return the function of `(state, job)` that deals out a job's tasks, works on them, and waits for the last."""
    b = Builder(isa)
    state, job = b.arguments, b.address(b.task, I64)
    function, tasks, threads, zero = b.load(job), b.load(job + 1), b.load(state + _THREADS), b.constant(I64, 0)
    arguments = (job + 2).as_integer()
    if isa.arm:  # Another Python thread may have written the code.
        _refetch_instructions(b)
    with b.when((tasks > 1) & (threads > 1), [b.constant(I64, 1)]) as busy:
        busy[0] = b.emit(I64, f"atomicrmw xchg {state + _BUSY}, i64 1 acquire")
    # The caller works alone if there is one task, or if another caller has the workers.
    with b.when(busy[0].equals(1)), b.loop("alone", 0, tasks) as task:
        call(b, function, arguments, task.index, zero)
    with b.when(busy[0].equals(0)):
        for word, value in ((_FUNCTION, function), (_ARGUMENTS, arguments), (_UNFINISHED, tasks)):
            _publish(b, state + word, value)
        with b.loop("deal", 0, threads) as thread:
            queue = state + (thread.index * _LINE + _QUEUES)
            start, end = ((tasks * (thread.index + n) + threads - 1) // threads for n in (0, 1))
            _publish(b, queue + _END, end)
            _publish(b, queue + _LEFT, end - start)
            with b.when((end > start) & (_observe(b, queue + _ASLEEP) > 0)):
                _publish(b, queue + _ASLEEP, zero)
                call(b, b.load(state + _WAKE), b.load(queue + _ALARM))
        _drain(b, state, zero, threads)
        with _spinning(b) as (_, again):
            again.append(_observe(b, state + _UNFINISHED) > 0)
        _publish(b, state + _BUSY, zero)
    return b.source()


def _worker(isa: Isa) -> str:
    """Return a worker's function of its queue. One that falls asleep as a job is dealt leaves its share to the rest."""
    b = Builder(isa)
    queue, thread = b.arguments, b.integer(_NUMBER)
    state = queue + (-thread * _LINE - _QUEUES)
    with b.repeat("serve") as ever:
        with _spinning(b) as (spins, again):
            idle = _observe(b, queue + _LEFT) <= 0
            # While a job is running another is likely to follow.
            again.append(idle & (spins < b.select(_observe(b, state + _BUSY) > 0, 8 * SPINS, SPINS)))
        with b.when(idle):
            _publish(b, queue + _ASLEEP, b.constant(I64, 1))
            call(b, b.load(state + _SLEEP), b.load(queue + _ALARM), b.constant(I32, 1))
        _drain(b, state, thread, b.load(state + _THREADS))
        ever.append(b.constant(I1, 1))
    return b.source()


def _drain(b: Builder, state: Pointer, thread: Value, threads: Value) -> None:
    """Run the tasks that are left, first in a thread's own queue and then in the others."""
    with b.loop("queues", 0, threads) as turn:
        queue = state + ((thread + turn.index) % threads * _LINE + _QUEUES)
        with b.when(_observe(b, queue + _LEFT) > 0), b.repeat("take") as again:
            # A job cannot end before a task that was taken does, so what is read after taking one belongs to it.
            left = b.emit(I64, f"atomicrmw sub {queue + _LEFT}, i64 1 acquire")
            with b.when(left > 0):
                task, function = _observe(b, queue + _END) - left, _observe(b, state + _FUNCTION)
                if b.isa.arm:  # Another core wrote the code, and this one may have fetched what lay there before.
                    _refetch_instructions(b)
                call(b, function, _observe(b, state + _ARGUMENTS), task, thread)
                b.emit(I64, f"atomicrmw sub {state + _UNFINISHED}, i64 1 release")
            again.append(left > 1)


def call(b: Builder, function: Value, address: Value, *numbers: Value) -> None:
    """Write a call of a function whose arguments are a pointer and some integers."""
    target, first = (b.address(each, I64).name for each in (function, address))
    b.do(f"call void {target}({', '.join([f'ptr {first}', *map(str, numbers)])})")


def _refetch_instructions(b: Builder) -> None:
    b.call("llvm.aarch64.isb", None, b.constant(I32, 15))


def _observe(b: Builder, word: Pointer) -> Value:
    return b.emit(I64, f"load atomic i64, {word} acquire, align 8")


def _publish(b: Builder, word: Pointer, value: Value) -> None:
    b.do(f"store atomic {value}, {word} release, align 8")


@contextlib.contextmanager
def _spinning(b: Builder) -> Iterator[tuple[Value, list[Value]]]:
    """Write a `repeat` that counts its turns. It yields its core now and then, as the awaited thread may need it."""
    counter = b.spilled(b.constant(I64, 0))
    with b.repeat("spin") as again:
        spins = b.load(counter) + 1
        b.store(counter, spins)
        if b.isa.triple.startswith("x86_64"):
            b.call("llvm.x86.sse2.pause", None)
        elif b.isa.arm:  # Its `yield` does nothing on most cores, and this takes about as long as x86's pause.
            _refetch_instructions(b)
        with b.when((spins % SPINS_BETWEEN_YIELDS).equals(0)):
            b.call("SwitchToThread" if b.isa.system == "windows" else "sched_yield", I32)
        yield spins, again
