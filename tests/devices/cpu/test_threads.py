"""The thread pool. What fixes its size for a whole process is tested in processes of their own."""

import os
import signal
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minidl as md
from minidl.devices.cpu import threads

START = "import os, time, numpy as np, minidl as md\n"


def start(script, count):
    environment = os.environ | {"MINIDL_THREADS": str(count)}
    command = [sys.executable, "-c", START + textwrap.dedent(script)]
    return subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, text=True)


def output_of(process):
    try:
        output = process.communicate(timeout=100)[0]
    finally:
        process.kill()
    assert process.returncode == 0
    return output


@pytest.mark.parametrize("text", ["0", "-2", "four", "1.5", "99999"])
def test_a_bad_number_of_threads_is_refused(monkeypatch, text):
    monkeypatch.setenv("MINIDL_THREADS", text)
    with pytest.raises(md.MinidlError, match="MINIDL_THREADS"):
        threads.count.__wrapped__()


def test_every_task_runs_once_and_workers_wake_to_take_part():
    script = """
        from minidl.devices.cpu import isa, kernel_cache, threads
        from minidl.devices.cpu.llvm.builder import Builder
        from minidl.devices.cpu.llvm.values import I64
        b = Builder(isa.chosen())
        for slot, index in enumerate((b.task, b.thread)):
            b.emit(I64, f"atomicrmw add {b.pointer(slot, I64) + index}, i64 1 monotonic")
        kernel, runs, by_thread = kernel_cache.load(b.source(), b.isa), np.zeros(2**18, "i8"), np.zeros(16, "i8")
        for tasks in [*range(1, 200)] * 10 + [2**18] * 20:
            runs[:tasks] = 0
            if tasks == len(runs):
                time.sleep(0.02)
            else:
                by_thread[:] = 0
            threads.launch(kernel, [runs.ctypes.data, by_thread.ctypes.data], tasks)()
            assert (runs[:tasks] == 1).all()
        assert by_thread[1:].sum() > 199
        time.sleep(0.5)
        before = time.process_time()
        time.sleep(0.2)
        assert time.process_time() - before < 0.05, "idle workers do not sleep"
    """
    output_of(start(script, 16))


@pytest.mark.thorough
def test_deterministic_training_repeats_and_sums_do_not_depend_on_the_threads():
    script = """
        import hashlib
        x = np.random.default_rng(0).standard_normal((64, 1, 28, 28), np.float32)
        print(hashlib.sha256(md.ops.var(md.ops.exp(np.tile(x, 9)), (0, 2)).numpy()).hexdigest())
        md.seed(0)
        model = md.models.small_cnn(10)
        model.setup(x.shape[1:])
        sgd = md.optim.SGD(model.parameters(), 0.1)

        @md.compile
        def step(x, labels):
            with md.Tape() as tape:
                loss = md.ops.cross_entropy(model(x), labels)
            sgd.step(tape.gradients(loss))

        with md.settings(deterministic=True):
            for _ in range(5):
                step(x, np.arange(64) % 10)
        print(hashlib.sha256(b"".join(each.tobytes() for each in model.state_dict().values())).hexdigest())
    """
    one, five, again = (output_of(start(script, count)).split() for count in (1, 5, 5))
    assert five == again
    assert one[0] == five[0]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
def test_a_child_forked_in_the_middle_of_a_launch_can_run_kernels():
    script = """
        import threading
        x = md.tensor(np.ones(2**22, np.float32))
        total = md.compile(lambda: (x + 1).sum())
        total(), x * x

        def busy():
            while True:
                x * x

        threading.Thread(target=busy, daemon=True).start()
        for _ in range(5):
            if not (child := os.fork()):
                os._exit(total().item() != 2**23 or (x - 1).max().item() != 0)
            assert os.waitpid(child, 0)[1] == 0
    """
    output_of(start(script, 3))


@pytest.mark.skipif(os.name != "posix", reason="needs signals")
@pytest.mark.thorough
def test_ctrl_c_leaves_all_of_a_compiled_step_or_none_and_the_pool_survives():
    script = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        x = md.tensor(np.ones(2**23, np.float32))
        begun, done = (md.Variable(np.int64(0), trainable=False) for _ in range(2))

        @md.compile
        def long():
            begun.assign(begun + 1)
            y = x.sum()
            for _ in range(40):
                y = md.ops.sin(x + y).sum()
            done.assign(done + (y < np.inf))

        long()
        try:
            print(flush=True)
            long()
        except KeyboardInterrupt:
            print(begun.item() == done.item(), x.sum().item() == 2**23)
    """
    process = start(script, 2)
    process.stdout.readline()
    process.send_signal(signal.SIGINT)
    assert output_of(process).split() == ["True", "True"]


def test_python_threads_can_launch_at_once():
    def totals(number):
        x = md.tensor(np.full(2**19, number, np.float32))
        return {(x + x).sum().item() for _ in range(100)}

    with ThreadPoolExecutor(4) as callers:
        assert list(callers.map(totals, range(4))) == [{number * 2**20} for number in range(4)]
