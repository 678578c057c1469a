import contextlib
import gzip
import tracemalloc

import numpy as np
import pytest

from minidl.data.formats import idx
from minidl.support.errors import FileError
from tests.data.files import CODES, encode, header, write

packings = pytest.mark.parametrize("pack", [bytes, gzip.compress], ids=["plain", "gzip"])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "array"


@contextlib.contextmanager
def refused_in_little_memory(match):
    tracemalloc.start()
    try:
        with pytest.raises(FileError, match=match):
            yield
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()


@packings
@pytest.mark.parametrize("dtype", CODES)
def test_every_type_is_read_in_native_byte_order_whatever_the_file_is_called(path, pack, dtype):
    array = np.arange(-12, 12).reshape(2, 3, 4).astype(dtype)
    path.write_bytes(pack(encode(array)))
    np.testing.assert_array_equal(idx.read_idx(path), array, strict=True)


@packings
def test_a_file_one_byte_short_is_refused_with_both_sizes(path, pack):
    path.write_bytes(pack(header(10, 28, 28) + bytes(7839)))
    with pytest.raises(FileError, match=r"7,840 bytes, but holds 7,839"):
        idx.read_idx(path)


def test_a_large_file_one_byte_short_is_refused_before_any_allocation(path):
    with path.open("wb") as file:
        file.write(header(2**26))
        file.truncate(8 + 2**26 - 1)
    with refused_in_little_memory(r"67,108,864 bytes, but holds 67,108,863"):
        idx.read_idx(path)


@packings
def test_an_absurd_header_is_refused_with_both_sizes_before_any_allocation(path, pack):
    path.write_bytes(pack(header(2_000_000_000, 1000, 1000) + bytes(100)))
    with refused_in_little_memory(r"2,000,000,000,000,000 bytes, but (holds 100|its \d+ bytes of gzip)"):
        idx.read_idx(path)


def test_a_gzip_bomb_is_unpacked_no_further_than_its_header_claims(path):
    path.write_bytes(gzip.compress(header(10)) + gzip.compress(bytes(2**20)) * 1000)
    with refused_in_little_memory("10 bytes, but holds more"):
        idx.read_idx(path)


@packings
def test_a_true_claim_over_the_limit_is_refused(path, pack, monkeypatch):
    monkeypatch.setattr(idx, "LARGEST_BYTES", 1024)
    path.write_bytes(pack(header(1025) + bytes(1025)))
    with pytest.raises(FileError, match=r"the limit is 1\.0 KiB"):
        idx.read_idx(path)


def test_a_size_of_zero_does_not_excuse_absurd_others(path):
    path.write_bytes(header(0, 2**32 - 1, 2**32 - 1, 2**32 - 1))
    with pytest.raises(FileError, match="the limit is"):
        idx.read_idx(path)


@packings
def test_a_file_cut_anywhere_is_refused_by_name(path, pack):
    whole = pack(encode(np.arange(24, dtype=np.uint8).reshape(2, 3, 4)))
    for length in range(len(whole)):
        path.write_bytes(whole[:length])
        with pytest.raises(FileError, match=path.name):
            idx.read_idx(path)


def test_a_changed_byte_in_a_gzipped_file_is_noticed(tmp_path):
    path = write(tmp_path / "a.gz", np.random.default_rng(0).integers(0, 256, 1000, np.uint8))
    damaged = bytearray(path.read_bytes())
    damaged[500] ^= 1
    path.write_bytes(damaged)
    with pytest.raises(FileError, match="cannot be unpacked"):
        idx.read_idx(path)


def test_a_web_page_a_missing_file_and_a_folder_are_refused(path):
    for unreadable in (path, path.parent):
        with pytest.raises(FileError, match="cannot read"):
            idx.read_idx(unreadable)
    path.write_text("<html>Not found</html>")
    with pytest.raises(FileError, match="starts with b'<htm'"):
        idx.read_idx(path)
