import gzip
import hashlib
import http.server
import threading

import numpy as np
import pytest

import minidl as md
from minidl.data.formats import fashion_mnist
from minidl.data.formats.fashion_mnist import Content
from minidl.support.errors import FileError
from tests.data.files import NAMES, write_folder

PACKED = [f"{name}.gz" for name in NAMES]
needs_debians_copy = pytest.mark.skipif(
    not fashion_mnist.DEBIAN_FOLDER.is_dir(), reason="needs the Debian package dataset-fashion-mnist"
)


class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(name := self.path.lstrip("/"))
        body = self.server.files.get(name)
        self.send_response(404 if body is None else 200)
        self.end_headers()
        self.wfile.write(body or b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    """A small data set served on loopback in place of Fashion-MNIST, on a machine with no copy of it."""
    with http.server.HTTPServer(("127.0.0.1", 0), Handler) as server:
        plain = {f"{path.name}.gz": path.read_bytes() for path in write_folder(tmp_path / "served").iterdir()}
        server.files, server.requests = {name: gzip.compress(data) for name, data in plain.items()}, []
        server.cache = tmp_path / "cache" / "datasets" / "fashion-mnist"
        contents = {name: Content(len(plain[name]), hashlib.sha256(plain[name]).hexdigest()) for name in PACKED}
        monkeypatch.setattr(fashion_mnist, "FILES", contents)
        monkeypatch.setattr(fashion_mnist, "URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setattr(fashion_mnist, "DEBIAN_FOLDER", tmp_path / "debian")
        monkeypatch.setenv("MINIDL_CACHE_DIR", str(tmp_path / "cache"))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield server
        server.shutdown()


def test_the_files_are_downloaded_once(server):
    assert [len(md.data.load("fashion-mnist").training) for _ in range(2)] == [48, 48]
    assert server.requests == PACKED


def test_debians_copy_is_used_without_a_download(server):
    write_folder(fashion_mnist.DEBIAN_FOLDER, PACKED, training=30)
    assert len(md.data.load("fashion-mnist").training) == 30
    assert server.requests == []


def test_only_a_damaged_file_is_downloaded_again(server):
    md.data.load("fashion-mnist")
    (server.cache / PACKED[2]).write_bytes(server.files[PACKED[2]][:-5])
    assert len(md.data.load("fashion-mnist").held_out) == 12
    assert server.requests == [*PACKED, PACKED[2]]


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda body: None, "cannot download .*404"),
        (lambda body: body[:100], "checksum"),
        (lambda body: b"<html>Sign in to this network</html>", "checksum"),
        (lambda body: gzip.compress(gzip.decompress(body)[:-1] + b"\xff"), "checksum"),
        (lambda body: body + gzip.compress(bytes(2**20)), "checksum"),
    ],
    ids=["missing", "cut short", "a web page", "one byte changed", "too long"],
)
def test_a_bad_download_is_refused_and_not_kept(server, spoil, message):
    server.files[PACKED[0]] = spoil(server.files[PACKED[0]])
    with pytest.raises(FileError, match=message):
        md.data.load("fashion-mnist")
    assert list(server.cache.iterdir()) == []


def test_a_cache_that_cannot_be_written_is_reported_before_any_download(server, tmp_path):
    (tmp_path / "cache").write_text("a file in the way")
    with pytest.raises(FileError, match="MINIDL_CACHE_DIR"):
        md.data.load("fashion-mnist")
    assert server.requests == []


def test_the_slice_is_balanced_credited_and_under_three_megabytes():
    dataset = md.data.load()
    assert np.bincount(dataset.training.labels).tolist() == [500] * 10
    assert np.bincount(dataset.held_out.labels).tolist() == [100] * 10
    assert sum(path.stat().st_size for path in fashion_mnist.SLICE_FOLDER.iterdir()) < 3_000_000
    assert "Zalando" in (fashion_mnist.SLICE_FOLDER / "LICENSE").read_text()


@needs_debians_copy
@pytest.mark.parametrize("name", PACKED)
def test_the_checksums_are_those_of_the_real_files(name):
    assert fashion_mnist.FILES[name].is_packed_in((fashion_mnist.DEBIAN_FOLDER / name).read_bytes())


@needs_debians_copy
def test_the_slice_is_the_first_images_of_each_class():
    whole, cut = md.data.load(fashion_mnist.DEBIAN_FOLDER), md.data.load()
    for every, some in ((whole.training, cut.training), (whole.held_out, cut.held_out)):
        for label in range(10):
            first = every.images[every.labels == label][: len(some) // 10]
            np.testing.assert_array_equal(some.images[some.labels == label], first)
