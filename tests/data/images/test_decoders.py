"""The processes that decode images."""

import sys
from unittest import mock

import numpy as np
import pytest

from minidl.data.images import decoders
from tests.data.files import write_pictures


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for larger pipes")
def test_a_user_whose_allowance_for_pipes_has_run_out_still_gets_the_images(tmp_path):
    paths = sorted(str(path) for path in write_pictures(tmp_path).rglob("*") if path.is_file())
    got, expected = np.zeros((2, len(paths), 200, 200, 3), np.uint8).transpose(0, 1, 4, 2, 3)
    decoders.release()
    with mock.patch("fcntl.fcntl", side_effect=PermissionError) as asked:
        assert not any(decoders.decode_elsewhere(paths, got))
    decoders.release()
    decoders.decode_here(paths, expected)
    assert asked.called and expected.any() and np.array_equal(got, expected)
