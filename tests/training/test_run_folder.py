import json
from pathlib import Path

import pytest

from minidl import layers
from minidl.core.errors import FileError
from minidl.training.run_folder import new_run
from minidl.training.trainer import Metrics


def test_a_folder_in_use_is_refused_even_before_its_first_epoch(tmp_path):
    with new_run(tmp_path), pytest.raises(FileError, match="already holds a run"), new_run(tmp_path):
        pass


def test_default_folders_count_on_from_the_highest(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("9", "notes"):
        Path("runs", name).mkdir(parents=True)
    with new_run(None) as first, new_run(None) as second:
        assert (first.path, second.path) == (Path("runs/10"), Path("runs/11"))


def test_a_run_that_recorded_nothing_removes_only_what_it_made(tmp_path):
    for path in (tmp_path, tmp_path / "new"):
        with new_run(path):
            pass
    assert list(tmp_path.iterdir()) == []


def test_a_run_that_fails_keeps_its_finished_epochs(tmp_path):
    with pytest.raises(KeyboardInterrupt), new_run(tmp_path) as run:
        run.record(Metrics(1, 0.5, 0.75, 2.0), layers.ReLU())
        raise KeyboardInterrupt
    assert json.loads(run.metrics.read_text()) == {"epoch": 1, "loss": 0.5, "accuracy": 0.75, "seconds": 2.0}
    assert run.weights.exists()
