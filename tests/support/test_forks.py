"""Forking, and ending the process, while other threads are at work. Each script runs in a process of its own."""

import textwrap

import pytest

from tests.data.files import write_pictures
from tests.support.systems import needs_fork, output_of

IN_CHILD = """
import signal, traceback, warnings
warnings.simplefilter("ignore", DeprecationWarning)

def forked(work):
    if not (child := os.fork()):
        signal.alarm(60)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    return child

def succeed(children):
    assert [os.waitpid(child, 0)[1] for child in children] == [0] * len(children)
"""


def with_children(script, *arguments, **environment):
    return output_of(IN_CHILD + textwrap.dedent(script), *arguments, **environment)


@needs_fork
def test_a_child_finds_a_lock_free_that_another_thread_held():
    with_children(
        """
        import threading
        from minidl.support.forks import Lock

        lock = Lock()
        (holder := threading.Thread(target=lock.acquire)).start()
        holder.join()
        succeed([forked(lambda: os._exit(not lock.acquire(blocking=False)))])
        assert not lock.acquire(blocking=False)
        """
    )


@needs_fork
def test_a_child_draws_a_large_weight_as_its_parent_does():
    with_children(
        """
        import numpy as np
        from minidl.layers import init

        def draw():
            return init.normal_in_blocks((5, init.BLOCK // 2), np.random.default_rng(0), 3.0)

        expected = draw()
        assert np.allclose(expected.std(axis=1), 3, rtol=0.02)
        succeed([forked(lambda: np.testing.assert_array_equal(draw(), expected))])
        """
    )


@needs_fork
def test_children_draw_apart_unless_a_seed_was_chosen():
    script = """
        def draw():
            (layer := md.layers.Dense(1).to_device("reference")).setup((1,))
            os.write(1, f"{md.ops.random_uniform(1, device='reference').item()} {layer.weight.item()}\\n".encode())

        for _ in range(2):
            succeed([forked(draw), forked(draw)])
            draw()
            md.seed(1)
    """
    lines = [line.split() for line in with_children(script).splitlines()]
    assert len({number for line in lines[:3] for number in line}) == 6
    assert lines[3] == lines[4] == lines[5]


@needs_fork
def test_a_child_runs_whenever_it_is_forked_from_threads_that_open_trace_and_compile(cache_folder):
    script = """
        def compute(size):
            f = md.compile(lambda x: (md.ops.tanh(x - 1) + x).sum())
            assert f(md.tensor(np.ones(size, "f4"), "cpu")).item() == size == shared(np.ones(size, "f4")).item()

        def compile_for_ever(size):
            while True:
                compute(size := size + 2)

        shared, children = md.compile(lambda x: (x * x).sum()), []
        for first in (2, 3):
            threading.Thread(target=compile_for_ever, args=[first], daemon=True).start()
        for number in range(12):
            time.sleep(0.003 * number)
            children.append(forked(lambda: compute(1000 + number)))
        succeed(children)
    """
    with_children(script, MINIDL_THREADS="2")


@needs_fork
@pytest.mark.thorough
def test_a_loader_gives_right_batches_in_children_even_from_the_middle_of_an_epoch(tmp_path):
    script = """
        from minidl.data import Loader, loader as module
        from minidl.data.images import decoders

        decoders.FEWEST_FILES, module.BLOCK_BATCHES = 0, 1
        samples = md.data.load(sys.argv[1]).training
        loader, alone = (Loader(samples, 2, device="cpu", seed=0, workers=workers) for workers in (2, 0))
        listed = lambda batches: [[each.numpy().tolist() for each in batch] for batch in batches]
        expected = listed(alone.epoch(1))
        assert listed(loader.epoch(1)) == expected and len(expected) > 2 * module.BLOCKS_AHEAD
        next(begun := loader.epoch(1))

        def check():
            assert listed(begun) == expected[1:] and listed(loader.epoch(1)) == expected

        children = [forked(check), forked(check), forked(begun.close)]
        check()
        succeed(children)
    """
    with_children(script, write_pictures(tmp_path, sizes=((8, 8),) * 12))


@pytest.mark.parametrize(
    "work",
    [
        "md.ops.conv2d(x, w, padding=1)",
        "compiled(x)",
        "md.compile(lambda pair: {'sum': pair[0] + pair[1]})([x.sum(), np.ones(2, 'f4')])",
        "md.ops.tanh(x[0, 0, 0, : 1 + next(sizes) % 90].reshape(-1, 1) * np.ones(next(sizes), 'f4'))",
    ],
    ids=["in a kernel", "in a compiled function", "tracing", "compiling"],
)
@pytest.mark.thorough
def test_a_process_ends_cleanly_while_daemon_threads_are_busy(work):
    script = f"""
        import itertools
        x, w = (md.tensor(np.ones(shape, "f4"), "cpu") for shape in [(1, 64, 40, 90), (128, 64, 7, 7)])
        compiled, sizes, begun = md.compile(lambda x: md.ops.conv2d(x, w) + 1), itertools.count(1), threading.Barrier(3)

        def busy():
            {work}
            begun.wait()
            while True:
                {work}

        for _ in range(2):
            threading.Thread(target=busy, daemon=True).start()
        begun.wait()
        time.sleep(0.02)
        print("ending")
    """
    assert output_of(script, MINIDL_THREADS="3").strip() == "ending"


def test_a_thread_that_outlives_the_main_one_still_loads_and_compiles():
    script = """
        def work():
            threading.main_thread().join()
            total = md.compile(lambda x: (x - x.mean()).max() + x.min() + x.sum())
            print(*(total(x).item() for x in loader))

        loader = md.data.Loader(np.ones((4, 2**16), "f4"), 2, device="cpu")
        threading.Thread(target=work).start()
    """
    assert output_of(script).split() == [str(2.0**17 + 1)] * 2


def test_spawned_children_compute_and_draw_apart(tmp_path):
    (program := tmp_path / "program.py").write_text(
        textwrap.dedent("""
            import multiprocessing, minidl as md

            def draw(_):
                return md.ops.random_uniform(4, device="cpu").sum().item()

            if __name__ == "__main__":
                with multiprocessing.get_context("spawn").Pool(1) as pool:
                    print(len({draw(0), *pool.map(draw, [0])}))
        """)
    )
    assert output_of("import runpy; runpy.run_path(sys.argv[1], run_name='__main__')", program).strip() == "2"
