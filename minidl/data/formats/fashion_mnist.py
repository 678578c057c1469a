"""Where Fashion-MNIST's files are: Zalando Research's 70,000 images of clothes, under the MIT licence."""

import gzip
import hashlib
import io
import os
from pathlib import Path
from typing import NamedTuple

from minidl.data.formats.idx import GZIP_ERRORS
from minidl.support.errors import FileError
from minidl.support.files import cache_folder, write_atomically


class Content(NamedTuple):
    """What a file unpacks to. Mirrors and distributions compress again, so the packed bytes prove nothing."""

    nbytes: int
    sha256: str

    def is_packed_in(self, packed: bytes) -> bool:
        try:
            data = gzip.GzipFile(fileobj=io.BytesIO(packed)).read(self.nbytes + 1)
        except GZIP_ERRORS:
            return False
        return hashlib.sha256(data).hexdigest() == self.sha256


TIMEOUT_SECONDS = 30
SLICE_FOLDER = Path(__file__).parents[1] / "fashion_mnist_slice"
DEBIAN_FOLDER = Path("/usr/share/datasets/fashion-mnist")  # The package dataset-fashion-mnist fills it.
URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com"  # It has no TLS, so checksums vouch for the files.
CLASSES = ("T-shirt/top", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot")
FILES = {
    "train-images-idx3-ubyte.gz": Content(
        47_040_016, "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888"
    ),
    "train-labels-idx1-ubyte.gz": Content(60_008, "bad3541b69d912435c50bb6ba87bec294ff4f6a2e1246121d8633921760443d9"),
    "t10k-images-idx3-ubyte.gz": Content(7_840_016, "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b"),
    "t10k-labels-idx1-ubyte.gz": Content(10_008, "0402a96d92fd2663957122ceb108a494c5af83dab82d92729df917d7dec38c34"),
}


def folder() -> Path:
    """Return a folder with the whole set: Debian's copy if there is one, else the cache, filled by download."""
    if all(os.access(DEBIAN_FOLDER / name, os.R_OK) for name in FILES):
        return DEBIAN_FOLDER
    cached = cache_folder() / "datasets" / "fashion-mnist"
    for name, content in FILES.items():
        _fetch(f"{URL}/{name}", cached / name, content)
    return cached


def _fetch(url: str, path: Path, content: Content) -> None:
    """See that `path` has the content, downloading it if it is missing or damaged. Nothing unchecked is written."""
    try:
        if path.is_file() and content.is_packed_in(path.read_bytes()):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        packed = _download(url, path, most=2 * content.nbytes + 2**16)
        if not content.is_packed_in(packed):
            raise FileError(
                f"the {len(packed):,} bytes from {url} do not unpack to the expected checksum, and were discarded. "
                f"Try again, or put the file in {path.parent} yourself."
            )
        write_atomically(path, packed)
    except OSError as error:
        raise FileError(
            f"cannot keep a download in {path.parent}: {error.strerror}. Set MINIDL_CACHE_DIR to a writable folder."
        ) from None


def _download(url: str, path: Path, most: int) -> bytes:
    """Return what a URL holds, stopping soon after `most` bytes."""
    import http.client
    import urllib.request

    from tqdm import tqdm

    data = bytearray()
    try:
        with (
            urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
            tqdm.wrapattr(response, "read", response.length, desc=path.name, leave=False, disable=None) as shown,
        ):
            while len(data) <= most and (chunk := shown.read(2**16)):
                data += chunk
    except (OSError, http.client.HTTPException) as error:
        raise FileError(
            f"cannot download {url} ({error}). Check the connection, or put the file in {path.parent} yourself."
        ) from None
    return bytes(data)
