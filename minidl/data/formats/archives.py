"""A zip file as a folder. It is unpacked once, into the cache."""

import hashlib
import lzma
import re
import shutil
import tempfile
import zipfile
import zlib
from pathlib import Path

from minidl.support.errors import FileError
from minidl.support.files import cache_folder
from minidl.support.sizes import format_bytes
from minidl.support.text import decoded

MOST_FILES = 5_000_000
# Even blank images pack less well than this, and an archive that is small enough may pack as well as it likes.
LARGEST_RATIO, ALWAYS_ALLOWED_BYTES = 200, 2**30
USUAL_ENCODING = "cp437"  # The format prescribes it for names, but Windows writes its own code page.
_STORE = "archives"
_DIGITS = 16  # An archive's folder is named by this many digits of a hash of its listing.
_UTF8_FLAG, _ENCRYPTED_FLAG = 0x800, 0x1


def unpacked(path: Path) -> Path:
    """Return the folder with the archive's content."""
    try:
        with zipfile.ZipFile(path, metadata_encoding=name_encoding(path)) as archive:
            listing = repr([(member.filename, member.CRC, member.file_size) for member in archive.infolist()])
            folder = cache_folder() / _STORE / hashlib.sha256(listing.encode()).hexdigest()[:_DIGITS] / path.name
            try:
                if not folder.is_dir():
                    _unpack(archive, path, folder)
            except OSError as error:
                raise FileError(
                    f"cannot unpack {path} into {cache_folder()}: {error.strerror or error}. Set MINIDL_CACHE_DIR to "
                    "a writable folder, or unpack it and give the folder."
                ) from None
    except (zipfile.BadZipFile, zlib.error, lzma.LZMAError, EOFError, NotImplementedError, UnicodeError) as error:
        raise FileError(f"cannot unpack {path} ({error}). Copy it again, or unpack it and give the folder.") from None
    return folder


def as_named(text: str) -> str:
    """Return a text in which each path to an unpacked file starts at its archive's name, and not at the cache."""
    if _STORE not in text:  # This is called for each of a table's rows.
        return text
    return re.sub(rf"{re.escape(str(cache_folder() / _STORE))}.[0-9a-f]{{{_DIGITS}}}.", "", text)


def name_encoding(path: Path) -> str:
    """Return the encoding of the names that an archive does not mark as UTF-8. Macs write that all the same."""
    with zipfile.ZipFile(path) as archive:
        unmarked = [member.orig_filename for member in archive.infolist() if not member.flag_bits & _UTF8_FLAG]
    found = decoded("/".join(unmarked).encode(USUAL_ENCODING), USUAL_ENCODING)
    return "utf-8" if found and not found.is_assumed else USUAL_ENCODING


def _unpack(archive: zipfile.ZipFile, path: Path, folder: Path) -> None:
    """Unpack an archive that is within the limits. The folder appears only once it is whole."""
    members, instead = archive.infolist(), "Unpack it yourself, and give the folder."
    size = sum(member.file_size for member in members)
    if len(members) > MOST_FILES or size > max(ALWAYS_ALLOWED_BYTES, LARGEST_RATIO * path.stat().st_size):
        raise FileError(f"{path} claims to hold {len(members):,} files of {format_bytes(size)} in all. {instead}")
    if any(member.flag_bits & _ENCRYPTED_FLAG for member in members):
        raise FileError(f"{path} has a password. {instead}")
    folder.parent.mkdir(parents=True, exist_ok=True)
    if size > shutil.disk_usage(folder.parent).free:
        raise FileError(f"{path} holds {format_bytes(size)}, for which {cache_folder()} has no room. {instead}")
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        (partial := Path(scratch, "content")).mkdir()
        written = set[str]()
        for member in members:
            member.filename = member.filename.replace("\\", "/")
            # `extract` keeps every name inside the folder, makes no links, and writes no more than is claimed.
            if (file := archive.extract(member, partial)) in written and not member.is_dir():
                raise FileError(f"{path} holds {member.filename!r} twice. {instead}")
            written.add(file)
        try:
            partial.rename(folder)
        except OSError:
            if not folder.is_dir():  # Otherwise another process has just unpacked the same archive.
                raise
