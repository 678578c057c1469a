import textwrap
import time

import pytest

from benchmarks import schedule

pytestmark = pytest.mark.thorough

# A worker's script, run as `python -c SCRIPT descriptor`.
START = """
import sys, time
from multiprocessing.connection import Connection
connection = Connection(int(sys.argv[1]))
def ask(request):
    connection.send(request)
    connection.recv()
"""


def job(name, script, gib=1):
    return schedule.Job("row", name, gib, ("-c", START + textwrap.dedent(script)))


def results_of(*jobs, gib=10, timeout=60):
    return {job.contestant: result for job, result in schedule.run(jobs, len(jobs), gib, timeout)}


def span(first=""):
    return f"{first}; start = time.time(); time.sleep(0.3); connection.send({{'span': (start, time.time())}})"


def test_turns_never_overlap():
    results = results_of(*(job(name, span("ask('take')")) for name in "abc"))
    moments = [moment for each in sorted(result["span"] for result in results.values()) for moment in each]
    assert len(moments) == 6
    assert moments == sorted(moments)


def test_jobs_that_do_not_fit_together_run_in_order():
    results = results_of(job("a", span("pass"), gib=20), job("b", span("pass"), gib=6))
    assert results["a"]["span"][1] < results["b"]["span"][0]


def test_the_others_stand_still_during_a_timing_and_go_on_after_it(tmp_path):
    ticks = tmp_path / "ticks"
    ticker = f"""
        while not __import__("os").path.exists("{ticks}.done"):
            print(file=open("{ticks}", "a"))
            time.sleep(0.01)
        connection.send({{"finished": True}})
    """
    timed = f"""
        import os
        while not os.path.exists("{ticks}"):
            time.sleep(0.01)
        ask("take"); ask("be alone")
        time.sleep(0.2); before = os.path.getsize("{ticks}"); time.sleep(0.3)
        open("{ticks}.done", "w")
        connection.send({{"ticks": os.path.getsize("{ticks}") - before}})
    """
    results = results_of(job("ticker", ticker), job("timed", timed))
    assert results == {"ticker": {"finished": True}, "timed": {"ticks": 0}}


def test_a_crash_or_a_hang_during_a_timing_loses_no_other_result():
    alone, start = "ask('take'); ask('be alone'); ", time.monotonic()
    scripts = {"crash": "1 / 0", "hang": "time.sleep(60)", "good": "connection.send({'ms': 1})"}
    results = results_of(*(job(name, alone + script) for name, script in scripts.items()), timeout=3)
    assert "ZeroDivisionError" in results["crash"]["log"]
    assert "timed out" in results["hang"]["error"]
    assert results["good"] == {"ms": 1}
    assert time.monotonic() - start < 30
