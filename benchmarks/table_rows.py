"""How the processor time and the peak memory of `minidl train` and `minidl predict` grow with a table's rows.

Each command runs in a process of its own. The kernels are compiled beforehand, by a run of one epoch.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.houses import write_houses


def cost(*arguments):
    """Return a command's processor time and peak memory, as two cells."""
    with subprocess.Popen([sys.executable, "-m", "minidl", *map(str, arguments)], stdout=subprocess.DEVNULL) as child:
        _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"minidl {arguments[0]} failed")
    return f"{usage.ru_utime + usage.ru_stime:.0f} s | {usage.ru_maxrss / 2**20:.2f} GiB"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("rows", nargs="*", type=int, default=[100_000, 1_000_000])
    parser.add_argument("--columns", type=int, default=16)
    given = parser.parse_args()
    print("| Rows | Train | Memory | Predict | Memory |\n" + "|---" * 5 + "|")
    for rows in given.rows:
        with tempfile.TemporaryDirectory() as name:
            table, run = Path(name, "houses.csv"), Path(name, "run")
            # A child starts with its parent's peak memory, so another process makes the table.
            with multiprocessing.Pool(1) as pool:
                pool.apply(write_houses, (table, rows, given.columns))
            cost("train", table, "--label=price", "--epochs=1", "--out", Path(name, "first"))
            training = cost("train", table, "--label=price", "--out", run)
            predicting = cost("predict", run, table, "--out", Path(name, "out.csv"))
            print(f"| {rows:,} | {training} | {predicting} |", flush=True)


if __name__ == "__main__":
    main()
