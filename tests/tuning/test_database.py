"""What is stored, what it serves, and every way in which the file can let us down."""

import os
import shutil
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path, PureWindowsPath
from urllib.parse import unquote, urlsplit

import pytest

from minidl.ir.dtypes import FLOAT64
from minidl.ops.convolution import Geometry
from minidl.tuning import database
from minidl.tuning.solver import Candidate
from tests.tuning.fakes import MIB, NONE, Fake, FakeDevice, problem

pytestmark = [pytest.mark.usefixtures("cache_folder"), pytest.mark.filterwarnings("error")]
FIXTURES = Path(__file__).parents[1] / "fixtures"
LADDER = Fake(Candidate("large", 8 * MIB, 1.0), Candidate("small", MIB, 1.5), NONE)


def edit(statement):
    with closing(sqlite3.connect(database.users_database().path)) as connection, connection:
        connection.execute(statement)


def test_one_search_serves_every_preference_and_lower_limit_in_another_process():
    FakeDevice(LADDER).tune()
    again = FakeDevice(LADDER)
    choices = [again.pick(), again.tune(), again.tune(8 * MIB - 1), again.pick(prefer="no_workspace")]
    assert [choice.algorithm for choice in choices] == ["large", "large", "small", "none"]
    assert ({choice.source for choice in choices}, again.timings) == ({"database"}, 0)
    assert "large needs 8.0 MiB" in choices[2].passed_over[0]


def test_a_higher_limit_searches_again_only_if_it_admits_a_new_candidate():
    FakeDevice(LADDER).tune(MIB)
    again = FakeDevice(LADDER)
    assert (again.tune(8 * MIB - 1).source, again.timings) == ("database", 0)
    assert (again.tune(8 * MIB).algorithm, again.tune(8 * MIB).source) == ("large", "measured")


@pytest.mark.parametrize(
    ("machine", "change"),
    [
        ({"hardware": "other"}, {}),
        ({"libraries": "newer"}, {}),
        ({}, {"precision": "tf32"}),
        ({}, {"deterministic": True}),
        ({}, {"width": 9}),
        ({}, {"of": problem(filters=2)}),
        ({}, {"of": problem(dtype=FLOAT64)}),
        ({}, {"of": problem(geometry=Geometry(stride=(1, 2)))}),
        ({}, {"of": problem(geometry=Geometry(dilation=(2, 1)))}),
        ({}, {"of": problem(geometry=Geometry(padding=((0, 1), (0, 0))))}),
    ],
)
def test_any_one_field_changed_is_a_miss(machine, change):
    FakeDevice(LADDER).tune()
    assert FakeDevice(LADDER).pick().source == "database"
    assert FakeDevice(LADDER, **machine).pick(**change).source == "heuristic"


def test_a_stored_choice_that_no_longer_builds_is_a_miss_and_is_replaced():
    FakeDevice(LADDER).tune()
    fewer = Fake(*LADDER.offered[1:])
    assert FakeDevice(fewer).pick().source == "heuristic"
    assert FakeDevice(fewer).tune().source == "measured"
    assert FakeDevice(fewer).tune().source == "database"


def test_a_record_cannot_talk_a_candidate_under_the_limit():
    FakeDevice(LADDER).tune()
    edit(f"UPDATE records SET record = replace(CAST(record AS TEXT), '{8 * MIB}', '0')")
    assert FakeDevice(LADDER).pick(prefer="no_workspace").algorithm == "none"


@pytest.mark.exhaustive
def test_eight_processes_each_add_a_record():
    program = "import sys; from tests.tuning.fakes import *; print(flush=True); input(); FakeDevice().tune(width={})"
    commands = [[sys.executable, "-W", "error", "-c", program.format(width)] for width in range(1, 9)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "cwd": FIXTURES.parents[1]}
    processes = [subprocess.Popen(command, **pipes) for command in commands]
    for process in processes:
        process.stdout.readline()
    for process in processes:  # so that they all start together
        process.stdin.write(b"\n")
        process.stdin.flush()
    assert [(process.communicate(), process.returncode)[1] for process in processes] == [0] * 8
    assert len(database.users_database().records()) == 8


@pytest.mark.parametrize("damage", ["cut short", "not a database", "bad row"])
def test_damage_is_one_warning_and_a_miss_and_the_next_search_mends_it(damage):
    FakeDevice(LADDER).tune()
    path = database.users_database().path
    if damage == "bad row":
        edit("UPDATE records SET record = '{\"problem\": 1}'")
    else:
        path.write_bytes(path.read_bytes()[:5000] if damage == "cut short" else b"junk" * 100)
    device = FakeDevice(LADDER)
    with pytest.warns(UserWarning, match="tuning database") as warned:
        assert [device.pick().source, device.pick(9).source, device.tune().source] == [*["heuristic"] * 2, "measured"]
    assert len(warned) == 1
    assert FakeDevice(LADDER).pick().source == "database"


@pytest.mark.parametrize(("pragma", "cause"), [("user_version", "Upgrade"), ("application_id", "another program")])
def test_a_newer_or_foreign_database_is_left_alone(pragma, cause):
    FakeDevice(LADDER).tune()
    edit(f"PRAGMA {pragma} = 99")
    before = database.users_database().path.read_bytes()
    with pytest.warns(UserWarning, match=cause) as warned:
        assert FakeDevice(LADDER).tune().source == "measured"
    assert (len(warned), database.users_database().path.read_bytes()) == (1, before)


def test_a_folder_that_cannot_be_written_is_one_warning_and_the_process_still_remembers(cache_folder):
    cache_folder.write_text("a file is in the way")
    device = FakeDevice(LADDER)
    with pytest.warns(UserWarning, match="MINIDL_CACHE_DIR") as warned:
        assert [device.tune(width=width).source for width in (8, 9)] == ["measured"] * 2
    timings = device.timings
    assert (len(warned), device.tune(MIB).algorithm, device.timings) == (1, "small", timings)


def test_a_shipped_database_is_consulted_and_never_changed(tmp_path, monkeypatch):
    shipped = Path(
        shutil.copy(FIXTURES / "tuning-v1.sqlite", tmp_path / f"shipped {'?' * (os.name != 'nt')}#%é.sqlite")
    )
    monkeypatch.setenv("MINIDL_TUNING_DB", str(shipped))
    device = FakeDevice(LADDER)
    assert [(c.algorithm, c.source) for c in (device.tune(), device.tune(MIB))] == [
        ("large", "database"),
        ("small", "database"),
    ]
    assert device.tune(width=9).source == "measured"
    assert shipped.read_bytes() == (FIXTURES / "tuning-v1.sqlite").read_bytes()


def test_a_path_on_a_windows_share_gives_sqlite_no_hosts_name():
    address = urlsplit(database._uri(PureWindowsPath(r"\\server\share\tuning.sqlite")))
    assert (address.netloc, unquote(address.path)) == ("", r"\\server\share\tuning.sqlite")


def test_a_missing_shipped_database_is_a_warning(tmp_path, monkeypatch):
    monkeypatch.setenv("MINIDL_TUNING_DB", str(tmp_path / "absent"))
    with pytest.warns(UserWarning, match="absent"):
        assert FakeDevice(LADDER).pick().source == "heuristic"


def test_the_first_exported_format_holds_the_same_as_the_first_database():
    records = database.from_json(FIXTURES / "tuning-v1.json")
    assert records == database.Database(FIXTURES / "tuning-v1.sqlite").records()
    assert [len(record.candidates) for record in records] == [3]


def test_the_heuristic_makes_no_file(cache_folder):
    FakeDevice().pick()
    assert not cache_folder.exists()
