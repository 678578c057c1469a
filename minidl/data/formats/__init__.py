"""The files and folders that hold a data set, with a module for each kind, and the choice among them."""

import itertools
import os
import re
from pathlib import Path

from minidl.data import image_files, table
from minidl.data.dataset import Found, Reading, folded
from minidl.data.formats import archives, cifar, class_folder, idx_folder, mask_folder, npz, table_folder
from minidl.support.errors import FileError
from minidl.support.text import listed

KINDS = (
    "a folder or a zip file with a subfolder of images for each class, or with images and labels.csv or masks, "
    "a folder of IDX or CIFAR-10 files, a table or an NPZ file"
)
_ABOUT_THE_DATA = re.compile(r"(read_?me|licen[cs]e|copying|citation|notes?\b).*|.*\.(md|pdf|html?|docx?|rtf|url|zip)")
_LEGACY_NAMES = "the zip file's names are not UTF-8, so they are read as code page 437; if they are garbled, unpack it"


def read_path(path: Path, reading: Reading) -> Found:
    """Return what a file or a folder holds."""
    try:
        if path.is_dir():
            if found := _read_folder(path if reading.version == 1 else _unwrapped(path, reading), reading):
                return found
        elif path.stat() and path.is_file():
            if table.is_table(path):
                return table.read_table(path, reading)
            if path.suffix.lower() == ".npz":
                return npz.read_npz(path, reading)
            if path.suffix.lower() == ".zip":
                found = read_path(unzipped(path), reading)
                notes = (_LEGACY_NAMES,) * (archives.name_encoding(path) == archives.USUAL_ENCODING)
                return found._replace(origin=archives.as_named(found.origin), notes=notes + found.notes)
        raise FileError(f"{archives.as_named(str(path))} holds no data that minidl can read{_advice(path)}.")
    except OSError as error:
        raise FileError(f"cannot read {error.filename or path}: {error.strerror}. Give {KINDS}.") from None


def unzipped(path: Path) -> Path:
    """Return a zip file's content: its folder or, if it holds just one table, as data.csv.zip does, that table."""
    folder = archives.unpacked(path)
    files = (Path(file) for file in image_files.files_in(folder))
    data = list(itertools.islice((file for file in files if not _ABOUT_THE_DATA.fullmatch(file.name.lower())), 2))
    return data[0] if len(data) == 1 and table.is_table(data[0]) else folder


def _advice(path: Path) -> str:
    """Return the end of the message for a path that holds no data: what it has instead, and what to do."""
    files = list(itertools.islice(image_files.files_in(path), 1000)) if path.is_dir() else [str(path)]
    suffixes = sorted({Path(file).suffix for file in files})
    if any(map(image_files.is_image, files)):
        return ": images need labels. Give a folder with a subfolder for each class, or with labels.csv or masks/"
    if ".npy" in suffixes:
        return ": an .npy file is one array. Save inputs and labels together, with numpy.savez('data.npz', x=x, y=y)"
    if tables := list(filter(table.is_table, files)):
        return f" as a whole. To train on a table, give its file, such as {tables[0]}"
    found = f": its files end in {listed(suffixes)}" if suffixes and path.is_dir() else ""
    return f"{found}. Give {KINDS}, or fashion-mnist"


def _unwrapped(folder: Path, reading: Reading) -> Path:
    """Return the folder that holds the data, where archives and those who unpack them have put others round it."""
    classes = set(map(folded, reading.classes))
    while len(below := image_files.subfolders(folder)) == 1 and not below[0].is_symlink():
        beside = (name.lower() for name in image_files.visible(os.listdir(folder)) if name != below[0].name)
        if folded(below[0].name) in classes or not all(map(_ABOUT_THE_DATA.fullmatch, beside)):
            break
        inside = image_files.visible(os.listdir(below[0]))
        has_labels = image_files.subfolders(below[0]) or any(map(table.is_table, inside))
        if not has_labels and any(map(image_files.is_image, inside)):
            break  # This is the only class.
        folder = below[0]
    return folder


def _read_folder(folder: Path, reading: Reading) -> Found | None:
    return (
        idx_folder.read_folder(folder)
        or cifar.read_folder(folder)
        or mask_folder.read_folder(folder, reading)
        or table_folder.read_folder(folder, reading)
        or class_folder.read_folder(folder, reading)
    )
