"""Fetching a gzipped file whose unpacked content is known in advance."""

import gzip
import hashlib
import io
from pathlib import Path
from typing import NamedTuple

from minidl.data.formats.idx import GZIP_ERRORS
from minidl.support.errors import FileError
from minidl.support.files import write_atomically

TIMEOUT_SECONDS = 30
_CHUNK_BYTES = 2**16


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


def fetch(url: str, path: Path, content: Content) -> None:
    """See that `path` has the content, downloading it if it is missing or damaged. Nothing unchecked is written."""
    try:
        if path.is_file() and content.is_packed_in(path.read_bytes()):
            return
        path.parent.mkdir(parents=True, exist_ok=True)
        packed = _download(url, path, most=2 * content.nbytes + _CHUNK_BYTES)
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
    # Imported here, to keep `import minidl` quick.
    import http.client
    import urllib.request

    from tqdm import tqdm

    data = bytearray()
    try:
        with (
            urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
            tqdm(desc=path.name, total=response.length, unit="B", unit_scale=True, leave=False, disable=None) as bar,
        ):
            while len(data) <= most and (chunk := response.read(_CHUNK_BYTES)):
                data += chunk
                bar.update(len(chunk))
    except (OSError, http.client.HTTPException) as error:
        raise FileError(
            f"cannot download {url} ({error}). Check the connection, or put the file in {path.parent} yourself."
        ) from None
    return bytes(data)
