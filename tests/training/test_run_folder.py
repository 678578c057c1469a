from pathlib import Path

import pytest

from minidl.support.errors import FileError
from minidl.training.run_folder import claimed


@pytest.mark.parametrize("resume", [False, True])
def test_a_folder_in_use_is_refused_even_before_its_first_epoch(tmp_path, resume):
    with claimed(tmp_path, False), pytest.raises(FileError, match="still going"), claimed(tmp_path, resume):
        pass


def test_default_folders_count_on_from_the_highest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("9", "notes"):
        Path("runs", name).mkdir(parents=True)
    with claimed(None, False) as first, claimed(None, False) as second:
        assert (first, second) == (Path("runs/10"), Path("runs/11"))


def test_a_run_that_saved_nothing_removes_only_what_it_made(tmp_path):
    (tmp_path / "notes.txt").touch()
    for path in (tmp_path, tmp_path / "new"):
        with claimed(path, False):
            (path / "settings.json").touch()
    assert list(tmp_path.iterdir()) == [tmp_path / "notes.txt"]
